"""Loading a checkpoint into a network, without running any code from it."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from trainloop import InputError

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")


def load_weights(model: nn.Module, path: Path) -> None:
    """Load safetensors, or a bare or wrapped state dict from `torch.save`, in place."""
    state, expected = _read_state(path), model.state_dict()
    if not state.keys() & expected.keys():
        # DataParallel saves every key under this prefix.
        state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    # Older checkpoints lack this counter, which eval mode does not use.
    counters = {name: t for name, t in expected.items() if name.endswith("num_batches_tracked")}
    state = counters | state
    problems = [f"{name} is missing" for name in expected if name not in state]
    problems += [
        f"{name} is {tuple(state[name].shape)} in the file and {tuple(tensor.shape)} in the network"
        for name, tensor in expected.items()
        if name in state and state[name].shape != tensor.shape
    ]
    problems += [f"{name} is not in the network" for name in state if name not in expected]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(
            f"{path} does not fit this {type(model).__name__} and data: "
            f"{'; '.join(problems[:3])}{more}."
        )
    model.load_state_dict(state)


def _read_state(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors. Save it with "
            "torch.save(model.state_dict(), path)."
        ) from error
    if isinstance(content, Mapping):
        wrapped = (content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping))
        state = next(wrapped, content)
        if state and all(isinstance(value, Tensor) for value in state.values()):
            return dict(state)
    raise InputError(f"{path} holds no state dict, bare or under {', '.join(_WRAPPERS)}.")
