"""`gnnprune inspect`: what can be pruned, with random weights unless others are given."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from gnnprune.commands.runs import canonical, new_folder
from gnnprune.commands.subject import open_subject
from gnnprune.commands.terminal import say
from gnnprune.inspection import Inspection
from gnnprune.settings import DEFAULT_DATA, DEFAULT_NET, InspectSettings
from gnnprune.zoo import NetworkSpec, find_architecture, load_weights
from pruning import analyse
from trainloop import Batch, InputError, draw_sample, seeded

_FILES = ("graph.png", "graph.graphml")
_CLASSES = 10


def run(given: Mapping[str, Any], out: str | None, resume: bool) -> None:
    settings = InspectSettings(**{"net": DEFAULT_NET, "data": DEFAULT_DATA, **canonical(given)})
    if settings.input_shape and "data" in given:
        raise InputError("Give --input-shape or --data, and not both.")
    if taken := [name for name in _FILES if out and (Path(out) / name).exists()]:
        raise InputError(f"{out} already holds {taken[0]}. Choose another --out.")
    if shape := settings.input_shape:
        architecture = find_architecture(str(settings.net))
        classes = architecture.published.classes if architecture.published else _CLASSES
        channels, height, width = (*shape, 1, 1)[:3]
        with seeded(settings.seed):
            model = architecture.build(
                NetworkSpec(architecture.name, classes, (channels, height, width))
            )
            sample = [Batch((torch.randn(2, *shape),))]
        if settings.weights:
            load_weights(model, Path(settings.weights), allow_pickle=settings.allow_pickle)
    else:
        subject = open_subject(settings, random_weights=not settings.weights)
        model, sample = subject.model, draw_sample(subject.train.sample(2, settings.seed), 2)

    found = Inspection.of(analyse(model, sample, keep=settings.keep))
    folder = Path(out) if out else new_folder("inspect", str(settings.net))
    picture, graphml = (folder / name for name in _FILES)
    found.draw(picture)
    found.write_graphml(graphml)
    say(f"{found}\n\nThe graph: {picture}, {graphml}")
