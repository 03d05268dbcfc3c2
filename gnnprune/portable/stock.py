"""A cut as a stock model, whose config states its sizes, and the folder that holds one."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gnnprune.portable.blueprint import Blueprint, RejectedConfig, shapes_of
from pruning.stubs import stubs_in
from trainloop.errors import InputError
from trainloop.io.files import TEMPORARY_PREFIX, atomic
from trainloop.modules import clone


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
    return not stubs_in(model) and shapes_of(blueprint.skeleton()) == shapes_of(model)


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
    # The library writes to the config as it saves, and leaves half a file if it is stopped.
    stand_in: Any = clone(model, share_tensors=True)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=folder) as scratch:
        stand_in.save_pretrained(scratch)
        for file in sorted(Path(scratch).iterdir()):
            with atomic(folder / file.name) as temporary:
                shutil.move(file, temporary)
