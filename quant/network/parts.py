"""A user's network in which some submodules are quantized networks."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from quant.network.module import QuantizedNetwork


class Alone(nn.Module):
    """A module under the `name` that it has in a larger network."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        *parents, own = name.split(".")
        holder: nn.Module = self
        for parent in parents:
            holder.add_module(parent, nn.Module())
            holder = holder.get_submodule(parent)
        holder.add_module(own, module)
        self._name = name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.get_submodule(self._name)(*args, **kwargs)


def put_parts(network: nn.Module, parts: Mapping[str, QuantizedNetwork]) -> nn.Module:
    """In place. Each takes over the plain attributes that the code around it may read."""
    for name, part in parts.items():
        plain = vars(network.get_submodule(name)).items()
        vars(part).update({k: x for k, x in plain if k[0] != "_" and not hasattr(part, k)})
        network.set_submodule(name, part)
    return network


def quantized_parts(network: nn.Module) -> dict[str, QuantizedNetwork]:
    """By name. A network that is quantized whole is its own only part, with no name."""
    return {name: x for name, x in network.named_modules() if isinstance(x, QuantizedNetwork)}
