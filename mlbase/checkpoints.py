"""The state of a training run between two epochs."""

from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from mlbase.io.files import read_tensors, reading, write_tensors

History = list[dict[str, float]]


def save_checkpoint(path: Path, module: nn.Module, optimizer: Optimizer, history: History) -> None:
    tensors = {f"module/{name}": tensor for name, tensor in module.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": value for name, value in state.items()}
    write_tensors(path, "checkpoint", tensors, history=history)


def load_checkpoint(path: Path, module: nn.Module, optimizer: Optimizer) -> History:
    """Restore the module and the optimizer. Returns the metrics of each finished epoch."""
    tensors, details = read_tensors(path, "checkpoint")
    weights: dict[str, Tensor] = {}
    states: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        owner, name = key.split("/", 1)
        if owner == "module":
            weights[name] = tensor
        else:
            index, name = name.split("/", 1)
            states.setdefault(int(index), {})[name] = tensor
    with reading(path):
        module.load_state_dict(weights)
        optimizer.load_state_dict({**optimizer.state_dict(), "state": states})
        return details["history"]
