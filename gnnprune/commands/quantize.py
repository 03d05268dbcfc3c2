"""`gnnprune quantize`: one network, pruned or not, at one compression or a sweep of them."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gnnprune.commands.policies import feasible_targets, sweep_policies
from gnnprune.commands.quantized_training import quantized_training
from gnnprune.commands.terminal import say
from gnnprune.opening.inputs import NetworkAndData, open_inputs
from gnnprune.opening.networks import open_saved, saved_source
from gnnprune.pipeline.driver import Driver
from gnnprune.pipeline.quantize_stage import QuantizeStage, quantizer_of
from gnnprune.reports.curves import CURVES_FILE
from gnnprune.reports.policies import POLICIES_FILE, PolicyRow, policies_table, write_policies
from gnnprune.reports.text import describe_quality
from gnnprune.results.networks import RESULT_FILES
from gnnprune.results.saved import ONNX_FILE
from gnnprune.runs.folders import Run, canonical, find_earlier, hold_run
from gnnprune.settings.common import DEFAULT_SOURCE
from gnnprune.settings.quantization import QuantizeSettings
from graphs.ir.runner import run as run_program
from mlbase.batches import Batch
from mlbase.io.files import read_json, write_json
from mlbase.modules import feed_copy
from mlbase.progress import track
from mlbase.quality.meter import Validation
from mlbase.tasks.measurement import Measurement
from quant.bits.objective import expected_outcome
from quant.bits.sensitivity import Outcome, outcome_of
from quant.bits.sensitivity_files import read_sensitivities, sensitivity_file, write_sensitivities

_SHOWN_AS_ACCURACY = ("accuracy", "top-1 agreement")


def run(given: Mapping[str, Any], out: str | None, resume: bool) -> None:
    given = canonical(given)
    earlier = find_earlier("quantize", given, out, resume)
    if earlier and earlier.finished:
        say(f"{earlier.folder} has finished already.")
        return
    defaults = earlier.settings if earlier else DEFAULT_SOURCE
    if "model" in given and not earlier:
        defaults = {**defaults, **saved_source(Path(given["model"]), given)}
    settings = QuantizeSettings(**{**defaults, **given})
    quantizer = quantizer_of(settings)
    inputs = (
        open_saved(settings, settings.model)
        if settings.model
        else open_inputs(settings).check_trained()
    )
    driver = Driver(
        inputs.model, inputs.calibration(), Validation(inputs.test, "test"), origin=inputs.origin
    )
    stage = driver.rounding(settings=settings, quantizer=quantizer)
    targets = feasible_targets(settings, stage.planner.sizes.room)

    with hold_run("quantize", settings, out, earlier, _outputs(settings, targets)) as this:
        say(f"{settings.net} on {inputs.describe_data()}\nWriting to {this.folder}")
        rows = _sweep(driver, stage, inputs, settings, targets, this)
        this.finish()
    say(f"\n{policies_table(rows)}\nEach layer's bits: {this.folder / POLICIES_FILE}")


def _name(target: float | None, number: int) -> str:
    return f"compression-{target}-{number}" if target else "quantized"


def _outputs(settings: QuantizeSettings, targets: list[float | None]) -> list[str]:
    files = [*RESULT_FILES, *[CURVES_FILE] * bool(settings.training_epochs)]
    names = (_name(target, number) for target in targets for number in range(settings.num_exp))
    return [POLICIES_FILE, *(f"{name}/{file}" for name in names for file in files)]


def _sweep(
    driver: Driver,
    stage: QuantizeStage,
    inputs: NetworkAndData,
    settings: QuantizeSettings,
    targets: list[float | None],
    this: Run,
) -> list[PolicyRow]:
    """Sensitivities and results that the folder holds already are not measured again."""
    files = [this.folder / sensitivity_file(bits) for bits in settings.precisions[1:]]
    if files and all(file.exists() for file in files):
        stage.planner.sensitivities = read_sensitivities(files)
    else:
        write_sensitivities(this.folder, stage.planner.sensitivities)
    found, rows = stage.planner.sensitivities, []
    say(f"original: {describe_quality(_test(None, inputs, stage)[1])}")
    for target, number, policy in sweep_policies(
        stage.planner.problem, targets, settings, settings.seed
    ):
        name = _name(target, number)
        folder, figures = this.folder / name, this.checkpoint(name).with_suffix(".json")
        if not figures.exists():
            training = quantized_training(settings, inputs, this, name)
            result = replace(driver.quantize(stage, policy, training), asked=target)
            result.save(folder)
            result.export_onnx(folder / ONNX_FILE)
            report, (measured, quality) = result.quantization, _test(result.model, inputs, stage)
            others = {} if quality.name in _SHOWN_AS_ACCURACY else {quality.name: quality.value}
            write_json(
                figures, {"bits": report.bits, "measured": asdict(measured), "others": others}
            )
            ones = f"{report.set_bits or 0:.3f} set bits per weight"
            say(f"{name}: {describe_quality(quality)}, {ones}")
            if report.note:
                say(report.note)
        stored, achieved = read_json(figures), stage.planner.problem.compression(policy)
        expected = expected_outcome(found, policy) if len(found.precisions) > 1 else None
        measured = Outcome(**stored["measured"])
        row = PolicyRow(target, number, achieved, stored["bits"], expected, measured, str(folder))
        rows.append(replace(row, others=stored.get("others", {})))
        write_policies(this.folder, rows)
    return rows


@torch.no_grad()
def _test(
    model: nn.Module | None, inputs: NetworkAndData, stage: QuantizeStage
) -> tuple[Outcome, Measurement]:
    """On the test split, with the loss that the sensitivities use. None stands for the float
    network. Its outputs are computed again each time, since all of them may not fit in memory."""
    task, observations = stage.planner.task, []

    def compared(batch: Batch) -> tuple[Any, Any, Batch]:
        reference = run_program(stage.planner.program, batch)
        output = reference if model is None else feed_copy(model, batch)
        observations.append(task.observe(output, reference, batch))
        return output, reference, batch

    outcome = outcome_of(task, map(compared, track(inputs.test, "testing")))
    return outcome, task.summarise(observations)
