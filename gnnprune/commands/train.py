"""`train.py`: train the scorer, and before it the original if there are no weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gnnprune.commands.terminal import say
from gnnprune.data.images import ImageBatches
from gnnprune.opening.inputs import NetworkAndData, open_inputs
from gnnprune.pipeline.original import train_original
from gnnprune.pipeline.scoring import fit_scorer, starting_scorer
from gnnprune.reports.curves import CURVES_FILE, Curves
from gnnprune.runs.folders import (
    ORIGINAL_FILE,
    SCORER_FILE,
    Run,
    canonical,
    find_earlier,
    hold_run,
)
from gnnprune.settings.common import DEFAULT_SOURCE, is_user_code
from gnnprune.settings.training import DEFAULT_ORIGINAL_EPOCHS, TrainSettings
from mlbase.errors import InputError
from mlbase.io.files import write_tensors
from pruning.methods.channels.analysis import Analysis


def run(given: Mapping[str, Any], out: str | None, resume: bool) -> None:
    given = canonical(given)
    earlier = find_earlier("train", given, out, resume)
    if earlier and earlier.finished:
        say(f"{earlier.folder} has finished already.")
        return
    defaults = earlier.settings if earlier else DEFAULT_SOURCE
    settings = TrainSettings(**{**defaults, **given})
    if earlier and not (settings.features or settings.init):
        # Only runs of format 2 leave both open, and their checkpoints are of the curves.
        settings = replace(settings, features="curves")
    starting_scorer(settings, settings.seed)
    if not settings.init:
        settings = replace(settings, features=settings.features or "full")
    inputs = open_inputs(settings, random_weights=bool(settings.train_original))
    if inputs.weights is None and not isinstance(inputs.train, ImageBatches):
        raise InputError("--train-original trains networks of images, and not models of text.")
    if inputs.weights is None and inputs.train.labels is None:
        raise InputError(
            f"{settings.data} has no labels to train the original on, for the task "
            f"'{inputs.task.name}'. Give --weights."
        )
    # With random weights too, so that a network that cannot be pruned is refused before training.
    analysis = inputs.analyse()
    others = [_analyse_other(settings, other) for other in settings.others]

    outputs = [SCORER_FILE, CURVES_FILE, *[ORIGINAL_FILE] * (inputs.weights is None)]
    with hold_run("train", settings, out, earlier, outputs) as this:
        say(f"{settings.net} on {inputs.describe_data()}\nWriting to {this.folder}")
        curves = Curves(this.folder)
        if inputs.weights is None:
            _train_original(inputs, settings, this, curves)
            analysis = inputs.analyse()
        _train_scorer([analysis, *others], settings, this, curves)
        this.finish()
    net = f" --net {settings.net}" if is_user_code(str(settings.net)) else ""
    say(f"Done. Next: python evaluate.py --run {this.folder}{net} --prune 0.5")


def _analyse_other(settings: TrainSettings, other: Mapping[str, Any]) -> Analysis:
    inputs = open_inputs(replace(settings, **other))
    if inputs.weights is None:
        raise InputError(f"There are no weights for {other['net']} on {inputs.settings.data}.")
    return inputs.analyse()


def _train_original(
    inputs: NetworkAndData, settings: TrainSettings, this: Run, curves: Curves
) -> None:
    epochs = settings.train_original or DEFAULT_ORIGINAL_EPOCHS
    why = "" if settings.train_original else "There are no weights for this network and data. "
    say(f"{why}Training the original first, for {epochs} epochs (--train-original).")

    def report(epoch: int, means: Mapping[str, float]) -> None:
        curves.add("Original training loss", epoch, {"original": means["loss"]})
        curves.add("Original training accuracy", epoch, {"original": means["accuracy"]})
        say(
            f"original epoch {epoch + 1}/{epochs}: loss {means['loss']:.4f}, "
            f"training accuracy {means['accuracy']:.2f}%"
        )

    train_original(
        inputs.model,
        inputs.train,
        epochs,
        seed=settings.seed,
        checkpoint=this.checkpoint("original"),
        on_epoch=report,
    )
    write_tensors(this.folder / ORIGINAL_FILE, "weights", inputs.model.state_dict())


def _train_scorer(
    analyses: list[Analysis], settings: TrainSettings, this: Run, curves: Curves
) -> None:
    say(f"Training the scorer on {sum(a.coupling.count for a in analyses):,} prunable channels.")

    def report(epoch: int, means: Mapping[str, float]) -> None:
        lines = {
            "loss data term": means["data"],
            "loss sparsity term": means["sparsity"],
            "training loss": means["loss"],
        }
        curves.add("Learning curve", epoch, lines)
        if "distance" in means:
            lines["distance after a cut"] = means["distance"]
        figures = ", ".join(f"{name} {value:.4f}" for name, value in lines.items())
        say(f"epoch {epoch + 1}/{settings.epochs}: {figures}")

    scorer = fit_scorer(analyses, settings, this.checkpoint("scorer"), report)
    scorer.save(this.folder / SCORER_FILE)
    if learnt := scorer.learnt:
        say(str(learnt))
        for epoch, distance in enumerate(learnt.distances):
            lines = {"closed form": learnt.prior_distance}
            curves.add(
                "Distance after a cut",
                epoch,
                lines | ({} if distance is None else {"trained": distance}),
            )
        for number, (old, new) in enumerate(learnt.widths.values()):
            curves.add("Channels by layer", number, {"closed form": old, "trained": new})
