"""`gnnprune profile`: the counts, energy and time of any network or saved result."""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from energy.counts import METERING_SAMPLES
from energy.hardware_files import find_hardware
from energy.meters import METERS
from gnnprune.commands.terminal import say
from gnnprune.opening.inputs import open_inputs
from gnnprune.opening.networks import (
    check_one_input,
    open_saved,
    open_stock,
    open_without_data,
    saved_example,
    saved_source,
)
from gnnprune.pipeline.measure_stage import typical_signature
from gnnprune.reports.text import describe_sizes_timed
from gnnprune.results.profiling import Profile, count_costs, with_times
from gnnprune.results.saved import RECIPE_FILE, load
from gnnprune.runs.folders import canonical, check_out, new_folder
from gnnprune.settings.common import DEFAULT_SOURCE
from gnnprune.settings.costs import ProfileSettings
from graphs.ir.signature import Signature
from graphs.runtime.timing import Bench
from mlbase.batches import Batch
from mlbase.io.files import read_json, write_json
from mlbase.io.tables import write_table

_FILES = _JSON_FILE, _LAYERS_FILE, _TRACE_FILE = "profile.json", "layers.csv", "trace.json"
_NOISE = "The inputs are noise, so the counts of zeros mean little. --data gives real ones."


def run(given: Mapping[str, Any], out: str | None, resume: bool) -> None:
    given = canonical(given)
    check_one_input(given)
    check_out(out, _FILES)
    only_saved = "model" in given and not given.keys() & {"data", "input_shape"}
    # A stock model's folder holds its config, so then nothing is asked of `--net`.
    stock = only_saved and bool(read_json(Path(given["model"]) / RECIPE_FILE).get("transformers"))
    saved = saved_source(Path(given["model"]), given) if "model" in given and not stock else {}
    settings = ProfileSettings(**{**DEFAULT_SOURCE, **saved, **given})
    if only_saved:
        example = saved_example(Path(given["model"]))
        settings = replace(settings, input_shape=tuple(example.inputs[0].shape[1:]))
    hardware = find_hardware(settings.hardware)
    bench = Bench(settings.runtime or "onnxruntime", settings.latency_batch)
    model, sample, note = (
        (*open_stock(settings, METERING_SAMPLES), _NOISE) if stock else _open(settings)
    )

    costs = count_costs(model, sample, hardware, settings.bits)
    folder = (
        Path(out) if out else new_folder("profile", str(settings.model if stock else settings.net))
    )
    typical = typical_signature(sample)
    profile = with_times(costs, model, typical, bench, folder / _TRACE_FILE)
    sizes = describe_sizes_timed(typical.example, Signature.of(sample).example)
    profile = replace(profile, timing=profile.timing + sizes)
    _write(folder, profile)
    say(f"{profile}\n{note}\nFiles:   {folder}")


def _open(settings: ProfileSettings) -> tuple[nn.Module, list[Batch], str]:
    if settings.input_shape:
        model, sample = open_without_data(settings, METERING_SAMPLES)
        return load(settings.model, model) if settings.model else model, sample, _NOISE
    inputs = open_saved(settings, settings.model) if settings.model else open_inputs(settings)
    note = f"Weights: {inputs.weights or 'random'}\nData:    {inputs.describe_data()}"
    return inputs.model, inputs.sample(), note


def _write(folder: Path, profile: Profile) -> None:
    layers = [
        asdict(layer.counts)
        | {name: layer.meters.get(name) for name in METERS}
        | {"energy_pj": layer.energy_pj, "cpu_ms": layer.cpu_ms, "gpu_ms": layer.gpu_ms}
        for layer in profile.layers
    ]
    totals = {f.name: getattr(profile, f.name) for f in fields(profile) if f.compare}
    content = totals | {"asic": profile.asic, "meters": profile.meters, "layers": layers}
    write_json(folder / _JSON_FILE, content)
    header = [list(layer) for layer in layers[:1]]
    write_table(folder / _LAYERS_FILE, [*header, *(list(layer.values()) for layer in layers)])
