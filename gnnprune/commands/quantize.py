"""`gnnprune quantize`: one network, pruned or not, at one compression or a sweep of them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gnnprune.commands.policies import feasible_targets, sweep_policies
from gnnprune.commands.runs import canonical, check_unused, run_to_resume, start_run
from gnnprune.commands.subject import Subject, open_subject
from gnnprune.commands.terminal import say
from gnnprune.quantizing import QuantizationJob, quantizer_of
from gnnprune.reports.policies import POLICIES_FILE, PolicyRow, policies_table, write_policies
from gnnprune.saved import ONNX_FILE, RECIPE_FILE, load
from gnnprune.settings import DEFAULT_DATA, DEFAULT_NET, QuantizeSettings
from graphs import run as run_program
from quant import Outcome, expected_outcome, judge, write_sensitivities
from trainloop import Batch, InputError, device_of, read_json, track


def run(given: Mapping[str, Any], out: str | None, resume: bool) -> None:
    given = canonical(given)
    earlier = run_to_resume("quantize", given, out) if resume else None
    if earlier and earlier.finished:
        say(f"{earlier.folder} has finished already.")
        return
    if not earlier:
        check_unused(out)
    defaults = earlier.settings if earlier else {"net": DEFAULT_NET, "data": DEFAULT_DATA}
    if "model" in given and not earlier:
        defaults = {**defaults, **_saved_source(Path(given["model"]), given)}
    settings = QuantizeSettings(**{**defaults, **given})
    quantizer, subject = (
        quantizer_of(settings),
        open_subject(settings, random_weights=bool(settings.model)),
    )
    if settings.model:
        subject = replace(
            subject, model=load(settings.model, subject.model), weights=settings.model
        )
    if subject.weights is None:
        raise InputError(
            f"There are no weights for {settings.net} on {settings.data}. Give --weights."
        )
    job = QuantizationJob.start(
        subject.model,
        subject.sample(),
        settings,
        quantizer=quantizer,
        origin=subject.origin,
        seed=settings.seed,
    )
    targets = feasible_targets(settings, job.quantizing.check_budget)

    this = earlier or start_run("quantize", settings, out)
    say(f"{settings.net} on {subject.describe_data()}\nWriting to {this.folder}")
    found = job.quantizing.sensitivities
    write_sensitivities(this.folder, found)
    test = _Test(subject, job)
    say(f"original: {test.outcome(None).accuracy:.2f}%")
    rows: list[PolicyRow] = []
    for target, number, policy in sweep_policies(
        job.quantizing.problem, targets, settings, settings.seed
    ):
        name = f"compression-{target}-{number}" if target else "quantized"
        batches = subject.train.for_training(settings.batch_size)
        result = replace(job.build(policy, batches, this.checkpoint(name)), asked=target)
        result.save(this.folder / name)
        result.export_onnx(this.folder / name / ONNX_FILE)
        report, measured = result.quantization, test.outcome(result.model)
        expected = expected_outcome(found, policy) if len(found.precisions) > 1 else None
        path = str(this.folder / name)
        rows.append(
            PolicyRow(target, number, report.achieved, report.bits, expected, measured, path)
        )
        write_policies(this.folder, rows)
        say(f"{name}: {measured.accuracy:.2f}%, {report.set_bits or 0:.3f} set bits per weight")
    this.finish()
    say(f"\n{policies_table(rows)}\nEach layer's bits: {this.folder / POLICIES_FILE}")


def _saved_source(folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The network and the preprocessing that a saved model was made with."""
    recipe = read_json(folder / RECIPE_FILE)
    if not recipe.get("network") and "net" not in given:
        raise InputError(f"{folder} holds your own class. Name it with --net path/file.py:Class.")
    source = {"net": recipe["network"]["name"]} if recipe.get("network") else {}
    if images := recipe.get("preprocessing"):
        source |= {"mean": images["mean"], "std": images["std"], "image_size": images["crop"]}
    return source


class _Test:
    """Scores networks on the test split, with the loss that the sensitivities use."""

    @torch.no_grad()
    def __init__(self, subject: Subject, job: QuantizationJob) -> None:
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
