"""How a network's activations are rounded, and the choice among the ways by measuring them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from graphs.ir.program import Program
from mlbase.batches import Batch
from mlbase.data.sampling import both_ends
from mlbase.devices import seeded
from pruning.core.evaluator import Evaluator
from quant.network.grids import ACTIVATION_BITS
from quant.network.layers import Layer
from quant.network.placement import PER_ROW, STATIC, Kept, Plan, make_plan, place_quantizers
from quant.network.quantizer import QBits
from quant.rounding.outliers import centre_tied, tame_outliers
from quant.rounding.ranges import ActivationRange, calibrate

_SAMPLES, _MOST_BATCHES = 96, 8
# Static scales throughout are the simplest to deploy, so another scheme must be clearly better.
_CLEARLY_BETTER = 0.7


@dataclass(frozen=True)
class Grids:
    """`activations` says when matrices get their inputs' scales: from calibration, or for each row
    at run time. `auto` takes the first, which is faster, wherever it does no harm.
    `symmetric` grids are int8 with zero point 0, and static. `block_size` weights of a narrow
    matrix share a scale, or with None a whole row."""

    activations: Literal["auto", "static", "run-time"] = "auto"
    symmetric: bool = False
    block_size: int | None = None

    @property
    def are_static(self) -> bool:
        """Whether no scale may be found at run time."""
        return self.symmetric or self.activations == "static"


@dataclass(frozen=True, eq=False)
class Scheme:
    """A float `program` and its `layers`, ready to be rounded. `matrix_inputs` and `additions` are
    as in `make_plan`. Static ranges come from the `sample`."""

    program: Program
    layers: Sequence[Layer]
    sample: Sequence[Batch]
    additions: bool
    symmetric: bool
    seed: int
    matrix_inputs: str | None = None
    smoothed: tuple[str, ...] = ()
    fused: bool = False
    centred: tuple[str, ...] = ()

    @cached_property
    def ranges(self) -> dict[str, ActivationRange]:
        """For every value that any policy may round with a static scale."""
        widest = self._plan(dict.fromkeys((layer.name for layer in self.layers), QBits()), True, {})
        names = [*widest.activations, *self._static_inputs(widest).values()]
        with seeded(self.seed):
            return calibrate(self.program, dict.fromkeys(names), self.sample)

    def staged(self, bits: Mapping[str, QBits], kept: Kept) -> tuple[Plan, Program]:
        """The plan, less any value that holds a mask, and the program with its activations rounded
        and its weights still in float."""
        plan, ranges = self._plan(bits, self.additions, kept), self.ranges
        sources = {name: name for name in plan.activations if name in ranges}
        plan = replace(plan, activations=tuple(sources), smoothed=self.smoothed)
        plan = replace(plan, fused=self.fused, symmetric=self.symmetric, centred=self.centred)
        own_inputs, input_bits = dict(plan.own_inputs), dict(plan.input_bits)
        for name, source in self._static_inputs(plan).items():
            if source in ranges:
                sources[f"{source}:{STATIC}"] = source
            else:
                del own_inputs[name]
        grids = {
            name: ranges[x].grid(ACTIVATION_BITS, self.symmetric) for name, x in sources.items()
        }
        for name, width in plan.input_bits.items():
            if (source := self.program.op(name).args[0].name) not in plan.activations:
                input_bits[name] = None
            elif width:
                grids[f"{name}:input"] = ranges[source].grid(width, self.symmetric)
        tensors: dict[str, Tensor] = {}
        for name, (scale, zero_point) in grids.items():
            tensors |= {f"{name}:scale": scale, f"{name}:zero_point": zero_point}
        plan = replace(plan, own_inputs=own_inputs, input_bits=input_bits)
        staged = place_quantizers(self.program, replace(plan, weight_bits={}))
        return plan, staged.with_tensors(tensors)

    def for_matrices(self, grids: Grids, sample: Sequence[Batch], *, smooth: bool) -> "Scheme":
        """Matrices round only their own inputs."""
        scales = PER_ROW if grids.activations == "run-time" else STATIC
        scheme = replace(self, matrix_inputs=scales, fused=not grids.are_static)
        rounded = [x for x in self.layers if x.is_matrix and x.quantizer.bits.activations]
        plain = [x for x in rounded if smooth and not x.needs_blocks]
        program, smoothed, noisy = tame_outliers(self.program, plain, sample)
        program, centred = centre_tied(program, rounded if scheme.fused else (), sample)
        noisy |= {x.name for x in rounded if any(op.name in centred for op in x.calls)}
        layers = [
            replace(
                layer,
                calls=tuple(program.op(op.name) for op in layer.calls),
                needs_blocks=layer.needs_blocks or (scheme.fused and layer.name in noisy),
            )
            for layer in self.layers
        ]
        return replace(scheme, program=program, layers=layers, smoothed=smoothed, centred=centred)

    def _plan(self, bits: Mapping[str, QBits], additions: bool, kept: Kept) -> Plan:
        return make_plan(
            self.program,
            self.layers,
            bits,
            additions=additions,
            matrix_inputs=self.matrix_inputs,
            kept=kept,
        )

    def _static_inputs(self, plan: Plan) -> dict[str, str]:
        names = (name for name, scales in plan.own_inputs.items() if scales == STATIC)
        return {name: self.program.op(name).args[0].name for name in names}


@torch.no_grad()
def choose_scheme(
    throughout: Scheme, grids: Grids, bits: Mapping[str, QBits], evaluator: Evaluator
) -> Scheme:
    """From static scales `throughout` to the scheme that suits the network at its widest `bits`.

    Only matrices have fast kernels for the others, so a network of convolutions keeps it.
    """
    layers = throughout.layers
    matrices = [x for x in layers if x.is_matrix and bits[x.name].activations]
    is_asked = grids.activations == "run-time"
    if not is_asked and 2 * sum(x.macs for x in matrices) <= sum(x.macs for x in layers if x.calls):
        return throughout
    fitted = both_ends(throughout.sample, _SAMPLES)[0][:_MOST_BATCHES]
    # Blocks have scales of their own, which leave smoothing nothing to mend.
    smooth = not all(x.block_at(bits[x.name].weights) for x in matrices)
    other = throughout.for_matrices(grids, fitted, smooth=smooth)
    if is_asked or not smooth:
        return other
    static, own = (
        evaluator.distance(replace(x, sample=fitted).staged(bits, {})[1])
        for x in (throughout, other)
    )
    return other if own < _CLEARLY_BETTER * static else throughout
