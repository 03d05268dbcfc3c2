"""Running an exported file on a module's batches."""

import json
from typing import Any

import torch
from torch import Tensor

from graphs.runtime.writing.conversion import HANDED_BACK, input_names
from mlbase.batches import Batch


def run_session(session: Any, batch: Batch) -> list[Tensor]:
    """ONNX Runtime's outputs, in the order of the module's `tensors_in`."""
    given = dict(zip(input_names(batch), batch.inputs, strict=True))
    feed = {x.name: given[x.name].cpu().numpy() for x in session.get_inputs()}
    outputs = [torch.as_tensor(values) for values in session.run(None, feed)]
    for place, name in _handed_back(session).items():
        outputs.insert(int(place), given[name].cpu())
    return outputs


def output_names(session: Any) -> list[str]:
    """Of what `run_session` returns."""
    names = [output.name for output in session.get_outputs()]
    for place, name in _handed_back(session).items():
        names.insert(int(place), name)
    return names


def _handed_back(session: Any) -> dict[str, str]:
    return json.loads(session.get_modelmeta().custom_metadata_map.get(HANDED_BACK, "{}"))
