"""`gnnprune quantize`: one network, pruned or not, at one compression or a sweep of them."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gnnprune.commands.inputs import NetworkAndData, open_inputs
from gnnprune.commands.networks import open_saved, saved_source
from gnnprune.commands.policies import feasible_targets, sweep_policies
from gnnprune.commands.quantized_training import build_quantized
from gnnprune.commands.terminal import say
from gnnprune.pipeline.quantize_stage import QuantizeStage, quantizer_of
from gnnprune.reports.policies import POLICIES_FILE, PolicyRow, policies_table, write_policies
from gnnprune.results.saved import ONNX_FILE
from gnnprune.runs.folders import Run, canonical, find_earlier, hold_run
from gnnprune.settings import DEFAULT_SOURCE, QuantizeSettings
from graphs import run as run_program
from quant import (
    Outcome,
    expected_outcome,
    judge,
    read_sensitivities,
    sensitivity_file,
    write_sensitivities,
)
from trainloop import Batch, device_of, read_json, track, write_json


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
    subject = (
        open_saved(settings, settings.model)
        if settings.model
        else open_inputs(settings).check_trained()
    )
    job = QuantizeStage.start(
        subject.model,
        subject.sample(),
        settings,
        quantizer=quantizer,
        origin=subject.origin,
        seed=settings.seed,
    )
    targets = feasible_targets(settings, job.quantizing.sizes.room)

    with hold_run("quantize", settings, out, earlier) as this:
        say(f"{settings.net} on {subject.describe_data()}\nWriting to {this.folder}")
        rows = _sweep(job, subject, settings, targets, this)
        this.finish()
    say(f"\n{policies_table(rows)}\nEach layer's bits: {this.folder / POLICIES_FILE}")


def _sweep(
    job: QuantizeStage,
    subject: NetworkAndData,
    settings: QuantizeSettings,
    targets: list[float | None],
    this: Run,
) -> list[PolicyRow]:
    """Sensitivities and results that the folder holds already are not measured again."""
    files = [this.folder / sensitivity_file(bits) for bits in settings.precisions[1:]]
    if files and all(file.exists() for file in files):
        job.quantizing.sensitivities = read_sensitivities(files)
    found = job.quantizing.sensitivities
    write_sensitivities(this.folder, found)
    test, rows = _Test(subject, job), []
    say(f"original: {test.outcome(None).accuracy:.2f}%")
    for target, number, policy in sweep_policies(
        job.quantizing.problem, targets, settings, settings.seed
    ):
        name = f"compression-{target}-{number}" if target else "quantized"
        folder, figures = this.folder / name, this.checkpoint(name).with_suffix(".json")
        if not figures.exists():
            result = replace(build_quantized(job, policy, subject, this, name), asked=target)
            result.save(folder)
            result.export_onnx(folder / ONNX_FILE)
            report, measured = result.quantization, test.outcome(result.model)
            write_json(figures, {"bits": report.bits, "measured": asdict(measured)})
            say(f"{name}: {measured.accuracy:.2f}%, {report.set_bits or 0:.3f} set bits per weight")
        stored, achieved = read_json(figures), job.quantizing.problem.compression(policy)
        expected = expected_outcome(found, policy) if len(found.precisions) > 1 else None
        measured = Outcome(**stored["measured"])
        rows.append(
            PolicyRow(target, number, achieved, stored["bits"], expected, measured, str(folder))
        )
        write_policies(this.folder, rows)
    return rows


class _Test:
    """Scores networks on the test split, with the loss that the sensitivities use."""

    @torch.no_grad()
    def __init__(self, subject: NetworkAndData, job: QuantizeStage) -> None:
        self.subject, self.labels, self.references = subject, [], []
        for batch in track(subject.test, "testing the original"):
            self.references.append(run_program(job.quantizing.program, batch))
            self.labels.append(Batch((batch.target,), target=batch.target))

    @torch.no_grad()
    def outcome(self, model: nn.Module | None) -> Outcome:
        """None stands for the float network."""
        outputs = self.references
        if model is not None:
            batches = track(self.subject.test, "testing")
            outputs = [batch.to(device_of(model)).feed(model) for batch in batches]
        return judge(outputs, self.references, self.labels)
