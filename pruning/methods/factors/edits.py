"""The edit of this method: one layer becomes its factors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphs.ir.program import Op, Program, Ref
from graphs.runtime.probes import Probe, natural_step
from pruning.core.costs import Cost, Term
from pruning.core.edits import Edit, Masks
from pruning.methods.factors.modules import put_factors

_MOST_RANKS, _PRICED_RANKS = 64, 3


@dataclass(frozen=True, eq=False)
class Factorable:
    """A layer `op` of this `shape`, whose channels belong to the sets `inputs` and `outputs`."""

    op: Op
    shape: Probe
    inputs: Tensor
    outputs: Tensor

    @property
    def has_taps(self) -> bool:
        return math.prod(self.shape.kernel) > 1

    @property
    def channel_axis(self) -> int:
        return -1 - len(self.shape.kernel)

    def stages(self, rank: int) -> list[Probe]:
        own, axes = self.shape, len(self.shape.kernel)
        ones, zeros = (1,) * axes, (0,) * axes
        point = replace(own, kernel=ones, stride=ones, padding=zeros, dilation=ones)
        last = replace(point, inputs=rank, places=own.written)
        if not self.has_taps:
            return [replace(own, outputs=rank), last]
        depthwise = replace(own, inputs=rank, outputs=rank, groups=rank)
        return [replace(point, outputs=rank), depthwise, last]

    @cached_property
    def ranks(self) -> np.ndarray:
        """Those that run well, and have fewer weights than the layer."""
        most = (self.shape.weights - 1) // sum(stage.weights for stage in self.stages(1))
        step = natural_step(most // 2)
        step *= math.ceil(max(1, most) / step / _MOST_RANKS)
        return np.arange(step, most + 1, step)

    @cached_property
    def priced_stages(self) -> dict[int, list[Probe]]:
        """At a few ranks. Prices lie on lines between those."""
        places = np.linspace(0, len(self.ranks) - 1, _PRICED_RANKS).round().astype(int)
        return {rank: self.stages(rank) for rank in self.ranks[places].tolist()}

    def prices(self, cost: Cost, ranks: Sequence[int] | np.ndarray) -> np.ndarray:
        """(stages, ranks)."""
        known = np.transpose([cost.of_layers(stages) for stages in self.priced_stages.values()])
        lines = [np.interp(ranks, list(self.priced_stages), stage) for stage in known]
        return np.stack(lines) * cost.scales.get(self.op.name, 1)

    @property
    def owners(self) -> tuple[str, str]:
        """Of the terms that its factors replace."""
        return self.op.name, self.op.args[1].name


@dataclass(frozen=True, eq=False)
class Factor(Edit):
    """The `layer` keeps the channels in the masks `inputs` and `outputs`. `fit` gives the factors
    for those: (k, r), (d, r) and (K, r)."""

    layer: Factorable
    rank: int
    inputs: Tensor
    outputs: Tensor
    fit: Callable[[], list[Tensor]]

    kind, method = "factor", "factors"

    def simulate(self, program: Program) -> Program:
        op, stages = self.layer.op, self.layer.stages(self.rank)
        tensors, examples, ops, source = self._tensors(program), {}, [], op.args[0]
        for index, stage in enumerate(stages):
            is_last, module = index == len(stages) - 1, f"{op.layer}.{index}"
            name = op.name if is_last else f"{module}:{op.kind}:0"
            bias = Ref(f"{module}.bias") if is_last and op.args[2] else None
            geometry = self._geometry(stage, has_kernel=index == len(stages) - 2)
            args = (source, Ref(f"{module}.weight"), bias, *geometry)
            ops.append(replace(op, name=name, args=args))
            leading = program.examples[op.name].shape[: self.layer.channel_axis]
            examples[name] = torch.empty(*leading, stage.outputs, *stage.written, device="meta")
            source = Ref(name)
        at = program.position[op.name]
        examples |= {name: x.to("meta") for name, x in tensors.items()}
        return replace(
            program,
            ops=(*program.ops[:at], *ops, *program.ops[at + 1 :]),
            tensors={**program.tensors, **tensors},
            examples={**program.examples, **examples},
        )

    def apply(self, model: nn.Module) -> None:
        put_factors(model, [(self.layer.op.layer, self.rank)])

    def price(self, cost: Cost) -> Cost:
        layer, name = self.layer, self.layer.op.name
        first, *middle, last = layer.prices(cost, [self.rank])[:, 0].tolist()
        parts = [(first, [layer.inputs]), (sum(middle), list[Tensor]()), (last, [layer.outputs])]
        others = [term for term in cost.terms if term.owner not in layer.owners]
        return replace(cost, terms=others + [Term.product(name, *part) for part in parts])

    def to_json(self) -> dict[str, Any]:
        return {"module": self.layer.op.layer, "rank": self.rank}

    @property
    def masks(self) -> Masks:
        first, last = f"{self.layer.op.layer}.0", self._last
        return {
            (f"{first}.weight", 1): self.inputs,
            (f"{last}.weight", 0): self.outputs,
            (f"{last}.bias", 0): self.outputs,
        }

    @property
    def replaces(self) -> frozenset[str]:
        return frozenset([self.layer.op.name])

    @property
    def notes(self) -> dict[str, str]:
        return {self.layer.op.layer: f"rank {self.rank}"}

    @property
    def _last(self) -> str:
        return f"{self.layer.op.layer}.{1 + self.layer.has_taps}"

    def _geometry(self, stage: Probe, *, has_kernel: bool) -> tuple[Any, ...]:
        if not stage.kernel:
            return ()
        stride, padding, dilation = self.layer.op.args[3:6]
        if not has_kernel:
            stride, dilation = stage.stride, stage.dilation
            padding = "valid" if isinstance(padding, str) else stage.padding
        return stride, padding, dilation, stage.groups

    def _tensors(self, program: Program) -> dict[str, Tensor]:
        """At the layer's full widths. A removed input is not read, and a removed output repeats a
        kept one, as in the gated network."""
        (a, b, c), op, kernel = self.fit(), self.layer.op, self.layer.shape.kernel
        point, first = (1,) * len(kernel), b.new_zeros(self.rank, len(self.inputs))
        first[:, self.inputs.to(b.device)] = b.T
        last = a[((self.outputs.cumsum(0) - 1) % len(a)).to(a.device)]
        if self.layer.has_taps:
            weights = [first, c.T.reshape(self.rank, 1, *kernel), last]
        else:
            weights = [first, last * c]
        tensors = {
            f"{op.layer}.{index}.weight": x.reshape(*x.shape, *point[x.ndim - 2 :]).contiguous()
            for index, x in enumerate(weights)
        }
        bias = {f"{self._last}.bias": program.tensors[op.args[2].name]} if op.args[2] else {}
        return tensors | bias
