"""What a search keeps to, from the options that the API and the command share."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from energy.hardware import HardwareModel
from energy.hardware_files import find_hardware
from gnnprune.pipeline.prune_stage import CutRules, Deployment
from gnnprune.portable.planner import check_portable
from gnnprune.settings.quantization import QuantizationSettings
from graphs.runtime.latency import LatencyTable
from graphs.runtime.timing import Bench
from pruning.methods.channels.protection import Protection


def search_terms(
    model: nn.Module,
    rules: CutRules,
    methods: str | Sequence[str],
    *,
    time_limit: float,
    latency_batch: int,
    latency_table: str | Path | None,
    hardware: str | Path | HardwareModel | None,
    symmetric: bool,
) -> tuple[CutRules, Deployment]:
    # Now, since the search would only note a mistake in these, and go on without cuts.
    Protection.of(model, rules.keep, rules.max_layer_ratio)
    if rules.portable:
        check_portable(model)
    table = LatencyTable.read(latency_table, latency_batch) if latency_table else None
    deployment = Deployment(
        Bench(batch=table.batch if table else latency_batch),
        table,
        find_hardware(hardware),
        QuantizationSettings((8,), symmetric=symmetric),
    )
    return replace(rules.using(methods, "drop", table), seconds=time_limit), deployment
