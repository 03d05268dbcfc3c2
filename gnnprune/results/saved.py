"""A result's folder: `model.safetensors` and `recipe.json`. `docs/files.md` gives the format."""

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gnnprune.data.images import Preprocessing
from gnnprune.portable.blueprint import Blueprint
from gnnprune.portable.generate import with_generate
from gnnprune.portable.stock import states_sizes
from gnnprune.results.attributes import attribute_tensors, describe_attributes, restore_attributes
from gnnprune.results.programs import NotStorable, describe_program, rebuild_program
from gnnprune.zoo.catalog import NetworkSpec, build_network
from gnnprune.zoo.companions import Companions
from graphs.ir.signature import Signature
from graphs.ir.tracing.agreement import lifelike
from graphs.ir.tracing.capture import capture
from graphs.ir.tracing.limits.state import find_records
from mlbase.devices import plain_torch, seeded
from mlbase.errors import InputError
from mlbase.io.files import read_json, read_tensors, reading, write_json, write_tensors
from mlbase.modules import (
    clone,
    count_parameters,
    device_of,
    integer_attributes,
    named_tensors,
    set_integer_attributes,
    unwrapped,
    working_copy,
)
from pruning.core.surgery import replace_tensors
from pruning.methods.catalog import describe_structure, put_structure
from quant.network.folding import fold, fold_affine
from quant.network.module import QuantizedNetwork
from quant.network.parts import Alone, put_parts, quantized_parts
from quant.network.placement import Plan

WEIGHTS_FILE = "model.safetensors"
RECIPE_FILE = "recipe.json"
ONNX_FILE = "model.onnx"
_WRAPPERS = re.compile(r"^(?:(?:module|_orig_mod)\.)*")


@dataclass(frozen=True)
class Origin:
    """What is known of a network beyond its tensors."""

    network: NetworkSpec | None = None
    classes: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None
    companions: Companions | None = None

    def to_json(self) -> dict[str, Any]:
        companions = self.companions and self.companions.to_json()
        return asdict(replace(self, companions=None)) | {"companions": companions}

    @classmethod
    def from_json(cls, recipe: dict[str, Any]) -> "Origin":
        def rebuilt(kind: type, content: dict[str, Any] | None) -> Any:
            if not content:
                return None
            return kind(**{k: tuple(x) if isinstance(x, list) else x for k, x in content.items()})

        return cls(
            rebuilt(NetworkSpec, recipe["network"]),
            tuple(recipe["classes"]) if recipe["classes"] else None,
            rebuilt(Preprocessing, recipe["preprocessing"]),
            Companions.from_json(recipe["companions"]) if recipe.get("companions") else None,
        )


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """A quantized part's are named `part/tensor`."""
    if isinstance(model, QuantizedNetwork):
        return model.packed_tensors()
    parts = quantized_parts(model)
    inside = tuple(f"{name}." for name in parts)
    tensors = {n: x for n, x in named_tensors(model).items() if not n.startswith(inside)}
    for name, part in parts.items():
        tensors |= {f"{name}/{n}": x for n, x in part.packed_tensors().items()}
    return tensors


def describe_sizes(model: nn.Module) -> dict[str, Any]:
    """What a cut may have changed: shapes, attributes such as `num_heads`, and whole layers.
    For a stock `transformers` model, also how to build it."""
    blueprint = Blueprint.of(model)
    return {
        **_describe_modules(model),
        **describe_structure(model),
        "transformers": blueprint.to_json() if blueprint else None,
        "portable": blueprint is not None and states_sizes(blueprint, model),
    }


def _describe_modules(model: nn.Module) -> dict[str, Any]:
    return {
        "shapes": {name: list(tensor.shape) for name, tensor in named_tensors(model).items()},
        "attributes": integer_attributes(model),
        "held": describe_attributes(model),
    }


@plain_torch()
def save_model(folder: Path, model: nn.Module, recipe: dict[str, Any]) -> None:
    tensors = stored_tensors(model)
    if isinstance(model, QuantizedNetwork):
        recipe = recipe | _describe_quantized(model)
    elif parts := quantized_parts(model):
        described = {name: _describe_quantized(part) for name, part in parts.items()}
        recipe = {**_as_it_is_now(recipe, model, parts), "parts": described}
    if not isinstance(model, QuantizedNetwork) and attribute_tensors(model):
        network = working_copy(model)
        records = find_records(
            network, lifelike(network, Signature.from_json(recipe["inputs"]).example)
        )
        tensors |= attribute_tensors(model, skipped=records)
    write_tensors(folder / WEIGHTS_FILE, "model", tensors)
    write_json(folder / RECIPE_FILE, recipe)


def _describe_quantized(network: QuantizedNetwork) -> dict[str, Any]:
    try:
        program, why_traced = describe_program(network.folded), None
    except NotStorable as reason:
        program, why_traced = None, str(reason)
    return {
        "inputs": network.folded.signature.to_json(),
        "quantization": asdict(network.plan),
        "float_params": network.float_params,
        "program": program,
        "why_traced": why_traced,
    }


def _as_it_is_now(
    recipe: dict[str, Any], model: nn.Module, parts: Collection[str]
) -> dict[str, Any]:
    """The recipe describes the float network. Around the quantized parts, forward may have changed
    it since."""
    inside, now = tuple(f"{name}." for name in parts), _describe_modules(model)
    return recipe | {
        key: {
            n: x
            for n, x in recipe.get(key, {}).items()
            if f"{n}.".startswith(inside) or n in now[key]
        }
        | {n: x for n, x in now[key].items() if not f"{n}.".startswith(inside)}
        for key in now
    }


@plain_torch()
def load(folder: str | Path, model: nn.Module | None = None) -> nn.Module:
    """The saved network, in eval mode.

    `model` is an instance of the original class, with any weights, and is left unchanged. A stock
    `transformers` model needs none, nor does a zoo network that the command line saved, nor a
    quantized network that holds its program. The result is on the instance's device.
    """
    if not isinstance(model, nn.Module | None):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    folder = Path(folder)
    recipe = read_json(folder / RECIPE_FILE)
    tensors, _ = read_tensors(folder / WEIGHTS_FILE, "model")
    with reading(folder / RECIPE_FILE):
        return _rebuild(folder, recipe, tensors, model)


def _instance(folder: Path, recipe: dict[str, Any], model: nn.Module | None) -> nn.Module:
    """A module of the saved class that is ours to change."""
    stock = recipe.get("transformers") or {}
    if model is not None:
        given = Blueprint.of(model) if stock and recipe.get("portable") else None
        if given is None or given.architecture != stock["architecture"]:
            return clone(model)
        # A portable cut has a config of its own, and perhaps fewer layers than the instance.
        saved = Blueprint.from_json({**stock, "implementations": {}})
        return replace(saved, implementations=given.implementations).build().to(device_of(model))
    if stock:
        return Blueprint.from_json(stock).build()
    if recipe["network"]:
        with seeded(0):
            return build_network(NetworkSpec(**recipe["network"]))
    raise InputError(
        f"{folder} holds your own class, or a model that its config does not describe. "
        + (f"It has to be traced, since {why}. " if (why := recipe.get("why_traced")) else "")
        + "Pass an instance as `model=`."
    )


def _rebuild(
    folder: Path, recipe: dict[str, Any], tensors: dict[str, Tensor], model: nn.Module | None
) -> nn.Module:
    shapes, parts = recipe["shapes"], recipe.get("parts", {})
    if recipe.get("program"):
        return _quantized(model, recipe, tensors)
    given = _instance(folder, recipe, model)
    model = _wrapped_like(given, next(iter(shapes), ""))
    put_structure(model, recipe)
    if "held" in recipe:
        restore_attributes(model, recipe["held"], tensors)
    own = named_tensors(model)
    if differing := shapes.keys() ^ own.keys():
        raise InputError(
            f"{type(given).__name__} differs from the saved model at {min(differing)}."
        )
    set_integer_attributes(model, recipe.get("attributes", {}))
    inside = ("",) if "quantization" in recipe else tuple(f"{name}." for name in parts)
    in_float = [name for name in shapes if not name.startswith(inside)]
    if unlike := [n for n in in_float if n not in tensors or list(tensors[n].shape) != shapes[n]]:
        raise InputError(f"{folder}: the two files disagree at {unlike[0]}.")
    blank = {n: torch.ones(shapes[n], dtype=own[n].dtype) for n in shapes if n.startswith(inside)}
    replace_tensors(model, blank | {name: tensors[name] for name in in_float})
    if "quantization" in recipe:
        return _quantized(model, recipe, tensors)
    rebuilt = {}
    for name, described in parts.items():
        packed = {
            n.removeprefix(f"{name}/"): tensors[n] for n in tensors if n.startswith(f"{name}/")
        }
        rebuilt[name] = _quantized(Alone(model.get_submodule(name), name), described, packed)
    put_parts(model, rebuilt)
    return given.eval()


def _quantized(
    model: nn.Module | None, recipe: dict[str, Any], packed: dict[str, Tensor]
) -> QuantizedNetwork:
    """A recipe with no program, as of formats 1 and 2, names the operators of a trace."""
    plan, signature = Plan.from_json(recipe["quantization"]), Signature.from_json(recipe["inputs"])
    if recipe.get("program"):
        program, params = rebuild_program(recipe["program"], signature), recipe["float_params"]
    else:
        assert model is not None
        program = fold(capture(working_copy(model), signature, rewrites=plan.rewrites))
        program, params = fold_affine(program) if plan.affine else program, count_parameters(model)
    network = QuantizedNetwork.from_packed(program, plan, packed, params)
    with_generate(network, recipe.get("transformers"))
    return network if model is None else network.to(device_of(model))


def _wrapped_like(model: nn.Module, saved_name: str) -> nn.Module:
    """The module under the names that it was saved with. `DataParallel` and `torch.compile` each
    add a level to them, and either side may have those."""
    saved, own = (
        _WRAPPERS.findall(name)[0] for name in (saved_name, next(iter(named_tensors(model)), ""))
    )
    if saved == own:
        return model
    model = unwrapped(model)
    own = _WRAPPERS.findall(next(iter(named_tensors(model)), ""))[0]
    levels = saved.removesuffix(own).rstrip(".")
    return Alone(model, levels) if levels else model
