"""All that is known of a network before a budget is chosen."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from graphs import (
    PINNED,
    ChannelStatistics,
    Coupling,
    Program,
    Signature,
    capture,
    couple,
    measure_channels,
    micro_batches,
)
from pruning.budget import Cost, Kind
from pruning.verification import pin_what_breaks
from trainloop import Batch, InputError, seeded, working_copy


@dataclass(frozen=True, eq=False)
class Analysis:
    """An fp32 copy of a network, its program and coupling, and a calibration sample."""

    model: nn.Module
    program: Program
    coupling: Coupling
    sample: Sequence[Batch]
    seed: int
    _costs: dict[Kind, Cost] = field(default_factory=dict)

    @cached_property
    def statistics(self) -> ChannelStatistics:
        with seeded(self.seed):
            return measure_channels(self.program, self.coupling, self.sample)

    def cost(self, kind: Kind) -> Cost:
        if kind not in self._costs:
            self._costs[kind] = Cost.of(kind, self.model, self.program, self.coupling)
        return self._costs[kind]

    def price(self, kind: Kind) -> Tensor:
        """(S,): what a scorer weighs each set against. Users of a ratio want fewer MACs too."""
        return self.cost("params" if kind == "params" else "macs").per_set


def analyse(
    model: nn.Module, sample: Sequence[Batch], *, keep: Sequence[str] = (), seed: int = 0
) -> Analysis:
    """Capture and couple a copy of `model`. Layers that match `keep` keep their output channels."""
    model, keep = working_copy(model), [keep] if isinstance(keep, str) else keep
    patterns = {pattern: _layers_matching(model, pattern) for pattern in keep}
    program = capture(model, Signature.of(sample))
    coupling = couple(program)
    for pattern, layers in patterns.items():
        protected = torch.zeros(coupling.count, dtype=torch.bool)
        for op in program.ops:
            if op.layer in layers:
                for sets in coupling.axes.get(op.name, {}).values():
                    protected[sets[sets != PINNED]] = True
        coupling = coupling.pin(protected, f"keep='{pattern}' protects them")
    coupling = pin_what_breaks(model, program, coupling, sample[0])
    if not coupling.count:
        reasons = "".join(f"\n  {pin}" for pin in coupling.pins[:8])
        raise InputError(f"{type(model).__name__} has no channel that can be removed.{reasons}")
    return Analysis(model, program, coupling, micro_batches(program, sample), seed)


def _layers_matching(model: nn.Module, pattern: str) -> set[str]:
    """The modules whose whole name matches, and everything inside them."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f"keep='{pattern}' is not a regular expression: {error}") from error
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {
        inner
        for name, module in modules.items()
        if regex.fullmatch(name)
        for inner, _ in module.named_modules(prefix=name, remove_duplicate=False)
    }
    if not layers:
        some = ", ".join(list(modules)[1:6])
        raise InputError(f"keep='{pattern}' matches no layer's whole name. Names begin: {some}")
    return layers
