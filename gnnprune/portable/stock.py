"""A cut as a stock model, whose config states its sizes, and the folder that holds one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gnnprune.portable.blueprint import Blueprint, RejectedConfig, shapes_of
from mlbase.errors import InputError
from mlbase.io.ownership import check_writable
from mlbase.io.writing import staged
from mlbase.modules import clone
from pruning.methods.catalog import describe_structure

PRETRAINED_FILES = ("config.json", "model.safetensors")
_OTHER_WEIGHTS = (
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.safetensors.index.json",
)


def renamed(name: str, renames: Mapping[str, str]) -> str:
    """The name of a module or a tensor, once the layer that holds it has its other name."""
    for old, new in renames.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


def restated(source: nn.Module, blueprint: Blueprint, sources: Mapping[str, str]) -> nn.Module:
    """The blueprint's model, which shares the tensors of `source`. `sources` gives the name that
    each renumbered layer has there. Raises `RejectedConfig` if a tensor does not fit."""
    model = blueprint.skeleton()
    for path, module in model.named_modules():
        plain = {name: x for name, x in vars(module).items() if isinstance(x, Tensor)}
        for name, empty in {**module._parameters, **module._buffers, **plain}.items():
            if empty is None:
                continue
            tensor: Any = source
            for step in renamed(f"{path}.{name}".lstrip("."), sources).split("."):
                tensor = getattr(tensor, step, None)
            if not isinstance(tensor, Tensor) or tensor.shape != empty.shape:
                raise RejectedConfig(f"The config and the cut disagree at {path}.{name}.")
            setattr(module, name, tensor)
    return model


def states_sizes(blueprint: Blueprint, model: nn.Module) -> bool:
    is_stock = not any(describe_structure(model).values())
    return is_stock and shapes_of(blueprint.skeleton()) == shapes_of(model)


def check_hides_nothing(folder: Path) -> None:
    """`from_pretrained` takes `model.safetensors` before a model's weights in any other form."""
    hidden = [folder / name for name in _OTHER_WEIGHTS if (folder / name).exists()]
    if hidden and not (folder / "model.safetensors").exists():
        raise InputError(
            f"{hidden[0]} would no longer open with from_pretrained, beside a model.safetensors. "
            "Write to another folder."
        )


def save_pretrained(model: nn.Module, folder: Path) -> None:
    if (blueprint := Blueprint.of(model)) is None:
        raise InputError(
            "save_pretrained is for a float model that transformers builds from its config, and "
            f"this {type(model).__name__} is not one. Use save(folder) or export_onnx(path)."
        )
    if not states_sizes(blueprint, model):
        raise InputError(
            "The config cannot state this cut, so from_pretrained could not open it. Prune with "
            "portable=True, or use save(folder) and gnnprune.load(folder)."
        )
    check_writable(folder, PRETRAINED_FILES)
    check_hides_nothing(folder)
    # The library writes to the config as it saves.
    stand_in: Any = clone(model, share_tensors=True)
    with staged(folder, PRETRAINED_FILES[0]) as scratch:
        stand_in.save_pretrained(scratch)
