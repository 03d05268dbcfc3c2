"""Batches, the one training loop, metrics, checkpoints and devices."""

from trainloop.batches import Batch, Batches, Unpack, tensors_in, unpack_for
from trainloop.devices import pick_device, seeded
from trainloop.errors import InputError
from trainloop.files import atomic, read_json, read_tensors, write_json, write_tensors, write_text
from trainloop.loop import EpochBatches, EpochObserver, Objective, Step, fit
from trainloop.metrics import (
    DISTILLATION_TEMPERATURE,
    Loss,
    Metric,
    Quality,
    class_logits,
    distillation_loss,
    float_outputs,
    label_loss,
    measure_metric,
    measure_quality,
    user_loss,
)
from trainloop.modules import (
    clone,
    device_of,
    dtype_of,
    in_mode,
    integer_attributes,
    match_state,
    named_tensors,
    prefer_channels_last,
    set_integer_attributes,
    working_copy,
)
from trainloop.progress import show_progress, track
from trainloop.sampling import RandomBatches, draw_sample, first_samples, split
from trainloop.schedule import Schedule
from trainloop.tables import Row, read_table, write_table
from trainloop.text import read_text

__all__ = [
    "DISTILLATION_TEMPERATURE",
    "Batch",
    "Batches",
    "EpochBatches",
    "EpochObserver",
    "InputError",
    "Loss",
    "Metric",
    "Objective",
    "Quality",
    "RandomBatches",
    "Row",
    "Schedule",
    "Step",
    "Unpack",
    "atomic",
    "class_logits",
    "clone",
    "device_of",
    "distillation_loss",
    "draw_sample",
    "dtype_of",
    "first_samples",
    "fit",
    "float_outputs",
    "in_mode",
    "integer_attributes",
    "label_loss",
    "match_state",
    "measure_metric",
    "measure_quality",
    "named_tensors",
    "pick_device",
    "prefer_channels_last",
    "read_json",
    "read_table",
    "read_tensors",
    "read_text",
    "seeded",
    "set_integer_attributes",
    "show_progress",
    "split",
    "tensors_in",
    "track",
    "unpack_for",
    "user_loss",
    "working_copy",
    "write_json",
    "write_table",
    "write_tensors",
    "write_text",
]
