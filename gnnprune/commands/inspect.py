"""`gnnprune inspect`: what can be pruned, with random weights unless others are given."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gnnprune.commands.terminal import say
from gnnprune.opening.inputs import open_inputs
from gnnprune.opening.networks import check_one_input, open_without_data
from gnnprune.pipeline.prune_stage import CutRules
from gnnprune.pipeline.sample import INSPECTED_SAMPLES, Sample
from gnnprune.results.inspection import Inspection
from gnnprune.runs.folders import canonical, check_out, new_folder
from gnnprune.settings.common import DEFAULT_SOURCE, InspectSettings
from gnnprune.settings.evaluation import ALL_METHODS

_FILES = ("graph.png", "graph.graphml")


def run(given: Mapping[str, Any], out: str | None, resume: bool) -> None:
    settings = InspectSettings(**{**DEFAULT_SOURCE, **canonical(given)})
    check_one_input(given)
    check_out(out, _FILES)
    if settings.input_shape:
        model, sample = open_without_data(settings, 2)
        calibration = Sample.draw(model, sample, 2, task=settings.task)
    else:
        inputs = open_inputs(settings, random_weights=not settings.weights)
        model, calibration = inputs.model, inputs.calibration(INSPECTED_SAMPLES)

    rules = CutRules(keep=settings.keep).using(ALL_METHODS, "macs")
    found = Inspection.of(rules.analyse(model, calibration))
    folder = Path(out) if out else new_folder("inspect", str(settings.net))
    picture, graphml = (folder / name for name in _FILES)
    found.draw(picture)
    found.write_graphml(graphml)
    say(f"{found}\n\nThe graph: {picture}, {graphml}")
