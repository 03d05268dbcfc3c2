"""What each operator computes and moves, recorded by a forward hook."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from energy.macs import count_macs, mac_terms, samples_in
from energy.products import integer_codes, set_bits, summed_products
from graphs.ir.kinds import (
    ACTIVATIONS,
    COPIES,
    NORMS,
    POOLS,
    REARRANGEMENTS,
    REDUCTIONS,
    RESHAPES,
    SOFTMAXES,
)
from graphs.ir.layers import weight_layout
from graphs.ir.program import Op, Program
from graphs.ir.runner import run
from mlbase.batches import Batch, tensors_in
from mlbase.data.sampling import with_largest_samples

FLOAT_BITS = 32
METERING_SAMPLES = 16
_FREE = {*COPIES, *RESHAPES, *REARRANGEMENTS, "quantize"}
_FUSED = ACTIVATIONS | NORMS


@dataclass(frozen=True)
class LayerCounts:
    """One operator's work for one sample, attributed to the layer that called it.

    `inputs`, `outputs`, `weights` and `parameters` count values, and the last includes biases.
    Each `nonzero_` count is a mean over the samples. `mac` is the products whose weight and input
    are both non-zero, and `sac` weighs those by the weight's set bits. `set_bits` is their mean
    per weight. Both are None for float weights.
    """

    layer: str
    kind: str
    macs: int = 0
    additions: int = 0
    multiplications: int = 0
    inputs: int = 0
    outputs: int = 0
    weights: int = 0
    parameters: int = 0
    nonzero_inputs: float = 0
    nonzero_outputs: float = 0
    nonzero_weights: float = 0
    nonzero_parameters: float = 0
    mac: float = 0
    sac: float | None = None
    set_bits: float | None = None
    input_bits: int = FLOAT_BITS
    output_bits: int = FLOAT_BITS
    weight_bits: float = FLOAT_BITS
    op: str = ""

    @property
    def operations(self) -> int:
        return self.macs + self.additions + self.multiplications

    @property
    def fusable(self) -> bool:
        """Whether a runtime would compute it on the way out of the operator before it."""
        return self.kind in _FUSED

    def at_bits(self, weights: float, inputs: int | None = None) -> "LayerCounts":
        """At other widths. Set bits are estimated as proportional to the magnitude's bits."""
        scale = (weights - 1) / (self.weight_bits - 1)
        sac, ones = (
            None if count is None else count * scale for count in (self.sac, self.set_bits)
        )
        return replace(
            self, weight_bits=weights, input_bits=inputs or self.input_bits, sac=sac, set_bits=ones
        )

    @property
    def input_density(self) -> float:
        return self.nonzero_inputs / self.inputs if self.inputs else 1.0

    @property
    def weight_density(self) -> float:
        return self.nonzero_weights / self.weights if self.weights else 1.0


@dataclass(frozen=True)
class Counts:
    """The counted operators in running order, and the kinds that have no counting rule."""

    layers: tuple[LayerCounts, ...]
    uncounted: tuple[str, ...]

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)


@dataclass(frozen=True)
class Widths:
    """The `bits` of the integer values by name, and the `codes` of the integer weights.

    Any other value has the `default` width. Below 32 it is taken as rounded to that many bits.
    """

    bits: Mapping[str, int] = field(default_factory=dict)
    codes: Mapping[str, Tensor] = field(default_factory=dict)
    default: int = FLOAT_BITS

    def widest(self, names: list[str]) -> int:
        return max((self.bits.get(name, self.default) for name in names), default=self.default)

    def held(self, name: str, value: Tensor) -> Tensor:
        """The value as hardware would hold it, so that one too small for its width is zero."""
        if name in self.codes:
            return self.codes[name]
        rounds = self.default < FLOAT_BITS and name not in self.bits and value.is_floating_point()
        return integer_codes(value, self.default) if rounds else value


def metering_batch(sample: Sequence[Batch]) -> Batch:
    """A few of the largest samples, on which zeros are counted."""
    largest = with_largest_samples(sample)
    return largest.resized(max(2, min(len(largest), METERING_SAMPLES)))


@torch.no_grad()
def count_operations(program: Program, batch: Batch, widths: Widths | None = None) -> Counts:
    """Run one batch. Reshapes, copies and other rearrangements are free."""
    layers: list[LayerCounts] = []
    uncounted: set[str] = set()

    def record(op: Op, args: tuple[Any, ...], output: Any) -> None:
        matters = op.name in program.activations or mac_terms(op, program)
        if op.kind in _FREE or not matters or not tensors_in(output):
            return
        names = [name for name in op.reads if tensors_in(program.examples[name])]
        if not (operands := list(zip(names, tensors_in(args), strict=False))):
            return
        samples = samples_in(op, program, len(batch))
        counts = _count(op, program, operands, tensors_in(output), samples, widths or Widths())
        if counts.operations:
            layers.append(counts)
        else:
            uncounted.add(op.kind)

    run(program, batch, hook=record)
    return Counts(tuple(layers), tuple(sorted(uncounted)))


def _count(
    op: Op,
    program: Program,
    operands: list[tuple[str, Tensor]],
    results: list[Tensor],
    samples: int,
    widths: Widths,
) -> LayerCounts:
    held = {name: widths.held(name, value) for name, value in operands}
    inputs = [name for name in held if name in program.activations]
    parameters = [name for name in held if name not in inputs]
    weights = [name for name in parameters if held[name].ndim > 1]

    def total(names: list[str]) -> int:
        return sum(held[name].numel() for name in names)

    def nonzero(names: list[str]) -> int:
        return sum(int(held[name].count_nonzero()) for name in names)

    shapes = {name: value.shape for name, value in (*operands, (op.name, results[0]))}
    macs = count_macs(op, program, shapes.__getitem__)
    written = sum(result.numel() for result in results)
    additions, multiplications = (0, 0) if macs else _elementwise(op, total(inputs), written)

    integer = weights and not any(held[name].is_floating_point() for name in weights)
    ones = sum(int(set_bits(held[n]).sum()) for n in weights) / total(weights) if integer else None
    if weight_layout(op, program):
        x, weight = (held[operand.name] for operand in op.args[:2])
        mac = summed_products(op, program, x != 0, weight != 0)
        sac = summed_products(op, program, x != 0, set_bits(weight)) if integer else None
    else:
        # Attention and recurrences hide their operands, so zeros are taken as independent.
        active = macs * nonzero(inputs) / max(total(inputs), 1)
        mac = active * (nonzero(weights) / total(weights) if weights else 1)
        sac = None if ones is None else active * ones
    # Each matrix of a recurrence has a width of its own.
    bits = sum(widths.widest([name]) * total([name]) for name in weights)
    return LayerCounts(
        op.layer,
        op.kind,
        macs=macs // samples,
        additions=additions // samples,
        multiplications=multiplications // samples,
        inputs=total(inputs) // samples,
        outputs=written // samples,
        weights=total(weights),
        parameters=total(parameters),
        nonzero_inputs=nonzero(inputs) / samples,
        nonzero_outputs=sum(int(widths.held(op.name, y).count_nonzero()) for y in results)
        / samples,
        nonzero_weights=nonzero(weights),
        nonzero_parameters=nonzero(parameters),
        mac=mac / samples,
        sac=None if sac is None else sac / samples,
        set_bits=ones,
        input_bits=widths.widest(inputs),
        output_bits=widths.widest([op.name]),
        weight_bits=bits / total(weights) if len(weights) > 1 else widths.widest(weights or inputs),
        op=op.name,
    )


def _elementwise(op: Op, read: int, written: int) -> tuple[int, int]:
    """Additions and multiplications. A comparison or a table look-up counts as an addition."""
    if op.kind in ("add", "sub") or op.kind in ACTIVATIONS:
        return written, 0
    if op.kind in ("mul", "div"):
        return 0, written
    if op.kind in NORMS | SOFTMAXES:
        return written, written
    return (read, 0) if op.kind in POOLS | REDUCTIONS else (0, 0)
