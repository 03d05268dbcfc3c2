"""Opening a network that may be a saved result, or may come without weights or data."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gnnprune.commands.inputs import NetworkAndData, open_inputs
from gnnprune.results.saved import RECIPE_FILE, load
from gnnprune.settings import Common, InspectSettings
from gnnprune.zoo import NetworkSpec, find_architecture, load_weights
from trainloop import Batch, InputError, pick_device, read_json, seeded

_CLASSES = 10


def saved_source(folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The network and the preprocessing that a saved model was made with."""
    recipe = read_json(folder / RECIPE_FILE)
    if not recipe.get("network") and "net" not in given:
        raise InputError(f"{folder} holds your own class. Name it with --net path/file.py:Class.")
    source = {"net": recipe["network"]["name"]} if recipe.get("network") else {}
    if images := recipe.get("preprocessing"):
        source |= {"mean": images["mean"], "std": images["std"], "image_size": images["crop"]}
    return source


def open_saved(settings: Common, folder: str) -> NetworkAndData:
    inputs = open_inputs(settings, random_weights=True)
    model = load(folder, inputs.model)
    return replace(inputs, model=model, weights=folder).labelled_by(model)


def open_without_data(settings: InspectSettings, samples: int) -> tuple[nn.Module, list[Batch]]:
    """The network with `--weights` or random ones, and noise of `--input-shape`."""
    architecture, shape = find_architecture(str(settings.net)), settings.input_shape
    classes = architecture.published.classes if architecture.published else _CLASSES
    channels, height, width = (*shape, 1, 1)[:3]
    with seeded(settings.seed):
        model = architecture.build(
            NetworkSpec(architecture.name, classes, (channels, height, width))
        )
        sample = [Batch((torch.randn(samples, *shape),))]
    if settings.weights:
        load_weights(model, Path(settings.weights), allow_pickle=settings.allow_pickle)
    return model.to(pick_device(settings.device)), sample


def check_one_input(given: Mapping[str, Any]) -> None:
    if "input_shape" in given and "data" in given:
        raise InputError("Give --input-shape or --data, and not both.")
