"""The user's limits on a cut: layers that stay whole, and caps on what a layer may lose."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from graphs.channels.coupling import PINNED, Coupling
from graphs.ir.program import Program
from mlbase.errors import InputError

LayerRatios = float | Mapping[str, float] | None
"""The most that any layer may lose, or that by regex, where the first match wins."""


@dataclass(frozen=True)
class Protection:
    """The layers that each `keep` pattern names, and each capped layer's ratio."""

    kept: Mapping[str, set[str]]
    caps: Mapping[str, float]

    @classmethod
    def of(cls, model: nn.Module, keep: Sequence[str], ratios: LayerRatios) -> "Protection":
        patterns = [keep] if isinstance(keep, str) else keep
        if not isinstance(ratios, Mapping):
            ratios = {} if ratios is None else {".*": ratios}
        caps: dict[str, float] = {}
        for pattern, ratio in ratios.items():
            if not isinstance(ratio, int | float) or not 0 <= ratio <= 1:
                raise InputError(f"max_layer_ratio is a fraction from 0 to 1, not {ratio!r}.")
            layers = _layers_matching(model, pattern, "max_layer_ratio")
            caps = dict.fromkeys(layers, ratio) | caps
        return cls(
            {pattern: _layers_matching(model, pattern, "keep") for pattern in patterns}, caps
        )

    @property
    def layers(self) -> frozenset[str]:
        """Those that must keep some of their channels."""
        capped = (layer for layer, ratio in self.caps.items() if ratio < 1)
        return frozenset(capped).union(*self.kept.values())

    def apply(self, program: Program, coupling: Coupling) -> Coupling:
        for pattern, layers in self.kept.items():
            protected = torch.zeros(coupling.count, dtype=torch.bool)
            axes = [site.sets for site in coupling.writers if site.layer in layers]
            for op in program.ops:
                if op.layer in layers and op.name in program.activations:
                    axes += coupling.axes.get(op.name, {}).values()
            for sets in axes:
                protected[sets[sets != PINNED]] = True
            coupling = coupling.pin(protected, f"keep='{pattern}' protects them")
        floors = tuple(
            (site.sets, math.ceil(round((1 - ratio) * len(site.sets), 6)))
            for site in coupling.writers
            if (ratio := self.caps.get(site.layer)) is not None
        )
        return replace(coupling, floors=floors)


def _layers_matching(model: nn.Module, pattern: str, option: str) -> set[str]:
    """The modules whose whole name matches, and everything inside them."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f"{option}='{pattern}' is not a regular expression: {error}") from error
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {
        inner
        for name, module in modules.items()
        if regex.fullmatch(name)
        for inner, _ in module.named_modules(prefix=name, remove_duplicate=False)
    }
    if not layers:
        some = ", ".join(list(modules)[1:6])
        raise InputError(f"{option}='{pattern}' matches no layer's whole name. Names begin: {some}")
    return layers
