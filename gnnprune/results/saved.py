"""A result's folder: `model.safetensors` and `recipe.json`. `docs/files.md` gives the format."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gnnprune.data import Preprocessing
from gnnprune.zoo import NetworkSpec, build_network
from graphs import Signature, capture
from pruning import put_stubs, replace_tensors, stubs_in
from quant import Plan, QuantizedNetwork, fold
from trainloop import (
    InputError,
    clone,
    count_parameters,
    integer_attributes,
    named_tensors,
    read_json,
    read_tensors,
    reading,
    seeded,
    set_integer_attributes,
    working_copy,
    write_json,
    write_tensors,
)

WEIGHTS_FILE = "model.safetensors"
RECIPE_FILE = "recipe.json"
ONNX_FILE = "model.onnx"


@dataclass(frozen=True)
class Origin:
    """What is known of a network beyond its tensors."""

    network: NetworkSpec | None = None
    classes: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    return model.packed_tensors() if isinstance(model, QuantizedNetwork) else named_tensors(model)


def describe_sizes(model: nn.Module) -> dict[str, Any]:
    """What a cut may have changed: shapes, attributes such as `num_heads`, and whole layers."""
    shapes = {name: list(tensor.shape) for name, tensor in named_tensors(model).items()}
    return {"shapes": shapes, "attributes": integer_attributes(model), "stubs": stubs_in(model)}


def save_model(folder: Path, model: nn.Module, recipe: dict[str, Any]) -> None:
    if isinstance(model, QuantizedNetwork):
        recipe = {**recipe, "quantization": asdict(model.plan)}
    write_tensors(folder / WEIGHTS_FILE, "model", stored_tensors(model))
    write_json(folder / RECIPE_FILE, recipe)


def load(folder: str | Path, model: nn.Module | None = None) -> nn.Module:
    """The saved network, in eval mode.

    `model` is an instance of the original class, with any weights, and is left unchanged. A zoo
    network that the command line saved needs none.
    """
    folder = Path(folder)
    recipe = read_json(folder / RECIPE_FILE)
    tensors, _ = read_tensors(folder / WEIGHTS_FILE, "model")
    with reading(folder / RECIPE_FILE):
        return _rebuild(folder, recipe, tensors, model)


def _rebuild(
    folder: Path, recipe: dict[str, Any], tensors: dict[str, Tensor], model: nn.Module | None
) -> nn.Module:
    if model is not None:
        model = clone(model)
    elif recipe["network"]:
        with seeded(0):
            model = build_network(NetworkSpec(**recipe["network"]))
    else:
        raise InputError(f"{folder} holds your own class. Pass an instance as `model=`.")

    put_stubs(model, recipe.get("stubs", {}))
    shapes, own = recipe["shapes"], named_tensors(model)
    if differing := shapes.keys() ^ own.keys():
        raise InputError(
            f"{type(model).__name__} differs from the saved model at {min(differing)}."
        )
    set_integer_attributes(model, recipe.get("attributes", {}))
    if "quantization" not in recipe:
        if unlike := [n for n in shapes if n not in tensors or list(tensors[n].shape) != shapes[n]]:
            raise InputError(f"{folder}: the two files disagree at {unlike[0]}.")
        replace_tensors(model, tensors)
        return model.eval()

    replace_tensors(
        model, {name: torch.ones(shape, dtype=own[name].dtype) for name, shape in shapes.items()}
    )
    program = fold(capture(working_copy(model), Signature.from_json(recipe["inputs"])))
    plan, params = Plan.from_json(recipe["quantization"]), count_parameters(model)
    return QuantizedNetwork.from_packed(program, plan, tensors, params)
