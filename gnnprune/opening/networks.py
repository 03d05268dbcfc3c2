"""Opening a network that may be a saved result, or may come without weights or data."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gnnprune.data.images import image_batch
from gnnprune.opening.inputs import NetworkAndData, open_inputs
from gnnprune.results.saved import RECIPE_FILE, load
from gnnprune.settings.common import Common, InspectSettings
from gnnprune.settings.costs import ProfileSettings
from gnnprune.zoo.catalog import NetworkSpec, find_architecture
from gnnprune.zoo.text_models import random_text
from gnnprune.zoo.weights import load_weights
from graphs.ir.signature import Signature
from mlbase.batches import Batch
from mlbase.devices import pick_device, seeded
from mlbase.errors import InputError
from mlbase.io.files import read_json, reading

_CLASSES = 10


def saved_source(folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The network and the preprocessing that a saved model was made with."""
    recipe = read_json(folder / RECIPE_FILE)
    if not (network := recipe.get("network") or {}) and "net" not in given:
        if recipe.get("transformers"):
            raise InputError(
                f"{folder} holds no tokenizer or image processor. Name the model that it was made "
                "from, with --net hf:ID_OR_FOLDER."
            )
        raise InputError(f"{folder} holds your own class. Name it with --net path/file.py:Class.")
    source = {"net": network["name"]} if network else {}
    if len(shape := network.get("input_shape", ())) == 1:
        source["max_length"] = shape[0]
    if images := recipe.get("preprocessing"):
        source |= {"mean": images["mean"], "std": images["std"], "image_size": images["crop"]}
    return source


def open_saved(settings: Common, folder: str) -> NetworkAndData:
    inputs = open_inputs(settings, random_weights=True)
    model = load(folder, inputs.model)
    return replace(inputs, model=model, weights=folder).labelled_by(model)


def saved_example(folder: Path) -> Batch:
    """Zeros, in the form of the inputs that a saved model was made with."""
    with reading(recipe := folder / RECIPE_FILE):
        return Signature.from_json(read_json(recipe)["inputs"]).example


def open_stock(settings: ProfileSettings, samples: int) -> tuple[nn.Module, list[Batch]]:
    """The saved `transformers` model, and noise. Without a tokenizer, all tokens are the first."""
    folder = Path(str(settings.model))
    with seeded(settings.seed):
        example = saved_example(folder).resized(samples)
        noise = example.map(lambda x: torch.randn_like(x) if x.is_floating_point() else x)
    masks = {name: torch.ones_like(x) for name, x in noise.kwargs.items() if name.endswith("_mask")}
    model = load(folder).to(pick_device(settings.device))
    return model, [replace(noise, kwargs=noise.kwargs | masks)]


def open_without_data(settings: InspectSettings, samples: int) -> tuple[nn.Module, list[Batch]]:
    """The network with `--weights` or random ones, and noise of `--input-shape`."""
    architecture, shape = find_architecture(str(settings.net)), settings.input_shape
    spec = NetworkSpec(architecture.name, architecture.classes(_CLASSES), (*shape, 1, 1)[:3])
    with seeded(settings.seed):
        model = architecture.build(spec)
        if (hub := architecture.hub) and hub.reads_text:
            sample = [random_text(hub, model, samples, shape)]
        else:
            sample = [image_batch(torch.randn(samples, *shape), architecture.keyword)]
    if settings.weights:
        load_weights(model, Path(settings.weights), allow_pickle=settings.allow_pickle)
    return model.to(pick_device(settings.device)), sample


def check_one_input(given: Mapping[str, Any]) -> None:
    if "input_shape" in given and "data" in given:
        raise InputError("Give --input-shape or --data, and not both.")
