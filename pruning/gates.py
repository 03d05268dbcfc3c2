"""The gated network: channels are scaled where they are read, and no tensor changes size."""

from typing import Any

from torch import Tensor

from graphs import PINNED, Coupling, Op, PreHook, spread


def gate_hook(coupling: Coupling, gates: Tensor) -> PreHook:
    """A hook that applies `gates` (S,). Gates of 0 and 1 give the cut network's outputs."""
    sites = {site.op.name: site for site in coupling.readers if (site.sets != PINNED).any()}

    def apply_gates(op: Op, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if op.name not in sites:
            return args
        x, site = args[0], sites[op.name]
        per_index = spread(gates, site.sets, 1).to(x)
        return (x * per_index.view(-1, *[1] * (x.ndim - 1 - site.axis)), *args[1:])

    return apply_gates
