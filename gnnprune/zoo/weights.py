"""Checkpoints as people save them, read without running any code from them."""

import pickle
import re
import warnings
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load as load_safetensors
from torch import Tensor, nn

from mlbase.errors import InputError, explain

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "network", "weights", "module")
_WRAPPING_LEVELS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_REFUSED_GLOBAL = re.compile(r"GLOBAL (\S+) was not an allowed global")
_FRAME_OPCODE = re.compile(f"Unsupported operand {pickle.FRAME[0]}")
_MOST_UNKNOWN_CLASSES = 200
_NEEDS_PICKLE = "If you trust the file, --allow-pickle loads it, which runs code from it."

State = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    """Every state dict in a file, the likeliest first."""

    path: Path
    states: tuple[State, ...]

    @classmethod
    def read(cls, path: Path, *, allow_pickle: bool = False) -> "Checkpoint":
        if not path.is_file():
            raise InputError(f"The weights file {path} does not exist.")
        content = _content(path, allow_pickle)
        if states := tuple(_states_in(content)):
            return cls(path, states)
        parts = content.values() if isinstance(content, Mapping) else [content]
        if any(isinstance(part, _Inert) and part.is_module for part in parts):
            raise InputError(f"{path} holds a whole pickled model. {_NEEDS_PICKLE}")
        raise InputError(f"{path} holds no state dict.")

    def state_for(self, model: nn.Module) -> State:
        """The state dict that has most of the model's names, under those names."""
        names = list(model.state_dict())
        renamed = (_renamed(state, names) for state in self.states)
        return max(renamed, key=lambda state: len(state.keys() & names))

    def load_into(self, model: nn.Module) -> None:
        expected = model.state_dict()
        # Older checkpoints lack this counter, which eval mode does not use.
        counters = {name: t for name, t in expected.items() if name.endswith("num_batches_tracked")}
        state = counters | self.state_for(model)
        problems = [
            f"{name} is {tuple(state[name].shape)} in the file and "
            f"{tuple(tensor.shape)} in the network"
            for name, tensor in expected.items()
            if name in state and state[name].shape != tensor.shape
        ]
        # safetensors keeps only one name of a tied tensor.
        present = {tensor.data_ptr() for name, tensor in expected.items() if name in state}
        problems += [
            f"{name} is missing"
            for name, tensor in expected.items()
            if name not in state and tensor.data_ptr() not in present
        ]
        problems += [f"{name} is not in the network" for name in state if name not in expected]
        if problems:
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            listed = "; ".join(problems[:3])
            raise InputError(
                f"{self.path} does not fit this {type(model).__name__}: {listed}{more}."
            )
        if broken := [name for name, tensor in state.items() if tensor.isnan().any()]:
            raise InputError(f"{self.path} holds NaN in {broken[0]}.")
        model.load_state_dict(state, strict=False)


def load_weights(model: nn.Module, path: Path, *, allow_pickle: bool = False) -> None:
    Checkpoint.read(path, allow_pickle=allow_pickle).load_into(model)


class _Inert:
    """Stands in for any class or function that a checkpoint names, and does nothing."""

    is_module = False

    def __new__(cls, *_: Any) -> "_Inert":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.is_module = isinstance(state, dict) and "_modules" in state


def _content(path: Path, allow_pickle: bool) -> Any:
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"version h"):
        raise InputError(f"{path} is a Git LFS pointer, and not the weights. Run git lfs pull.")
    try:
        with warnings.catch_warnings():
            # Of the pickle's protocol and of old storage classes, which users cannot act on.
            warnings.simplefilter("ignore")
            if start.endswith(b"{"):
                return load_safetensors(path.read_bytes())
            if allow_pickle:
                return torch.load(path, map_location="cpu", weights_only=False)
            with _no_registered_classes():
                return _load_tensors_only(path)
    except InputError:
        raise
    except Exception as error:  # Unpickling a damaged file may raise anything.
        hint = "" if allow_pickle or isinstance(error, SafetensorError) else _hint(error)
        raise InputError(f"{path} cannot be read as weights: {hint or explain(error)}") from error


def _hint(error: Exception) -> str:
    if re.search("GLOBAL|Can only|TorchScript|unrecognized function", str(error)):
        return f"it holds more than tensors. {_NEEDS_PICKLE}"
    if _FRAME_OPCODE.search(str(error)):
        return (
            "it was saved with pickle_protocol 4 or 5, which torch cannot read safely. Save it "
            f"with the default protocol. {_NEEDS_PICKLE}"
        )
    return "it is damaged, cut short, or not from torch.save."


@contextmanager
def _no_registered_classes() -> Iterator[None]:
    """torch registers `defaultdict` as safe, and then refuses to fill one."""
    registered = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        yield
    finally:
        torch.serialization.add_safe_globals(registered)


def _load_tensors_only(path: Path) -> Any:
    """Settings, NumPy values and the like lie beside the weights. Each becomes an `_Inert`."""
    stand_ins: list[Any] = []
    while True:
        try:
            with torch.serialization.safe_globals(stand_ins):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            refused = _REFUSED_GLOBAL.search(str(error))
            if refused is None or len(stand_ins) > _MOST_UNKNOWN_CLASSES:
                raise
            name = refused[1]
            stand_in = _empty_dict if name.endswith("defaultdict") else _Inert
            stand_ins.append((OrderedDict if name.endswith("Dict") else stand_in, name))
            # torch writes a builtin's name without its module.
            stand_ins.append((stand_in, f"builtins.{name}"))


def _empty_dict(*_: Any) -> dict[Any, Any]:
    return {}


def _states_in(content: Any, depth: int = 3) -> Iterator[State]:
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if isinstance(content, tuple | list):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping):
        return
    tensors = {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}
    if tensors:
        yield tensors
    usual_first = sorted(content, key=lambda key: str(key).lower() not in _WRAPPERS)
    for key in usual_first if depth else ():
        yield from _states_in(content[key], depth - 1)


def _renamed(state: State, names: list[str]) -> State:
    """Undo DataParallel, `torch.compile`, and a wrapper's prefix such as Lightning's `model.`."""
    own = {_WRAPPING_LEVELS.sub("", name): name for name in names}
    state = {_WRAPPING_LEVELS.sub("", name): tensor for name, tensor in state.items()}
    prefixes = Counter(
        name[:start]
        for name in state
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[start:] in own
    )
    prefix = max(prefixes, key=lambda p: (prefixes[p], not p), default="")
    # What lies outside the prefix belongs to the wrapper, such as a loss's class weights.
    inner = {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}
    return {own.get(name, name): tensor for name, tensor in inner.items()}
