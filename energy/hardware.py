"""Hardware models: from counts to an estimate of energy."""

from dataclasses import dataclass, replace
from typing import Protocol

from energy.counts import FLOAT_BITS, LayerCounts


class HardwareModel(Protocol):
    @property
    def name(self) -> str: ...

    def energy_pj(self, counts: LayerCounts) -> float: ...


@dataclass(frozen=True)
class ASICModel:
    """Every parameter, input and output passes through memory once, whatever its width.

    Costs are in pJ. The switches save by each layer's own fractions of zeros.
    """

    name: str = "asic"
    memory: float = 1950.0
    operation: float = 3.7
    compress_zero_weights: bool = True
    compress_zero_activations: bool = True
    skip_zero_weights: bool = True
    skip_zero_activations: bool = True

    def energy_pj(self, counts: LayerCounts) -> float:
        stored = counts.nonzero_parameters if self.compress_zero_weights else counts.parameters
        moved = (
            counts.nonzero_inputs + counts.nonzero_outputs
            if self.compress_zero_activations
            else counts.inputs + counts.outputs
        )
        operations = (
            counts.operations
            * (counts.weight_density if self.skip_zero_weights else 1)
            * (counts.input_density if self.skip_zero_activations else 1)
        )
        return (stored + moved) * self.memory + operations * self.operation

    def switched(self, on: bool) -> "ASICModel":
        """With all four switches on, or off."""
        return replace(
            self,
            compress_zero_weights=on,
            compress_zero_activations=on,
            skip_zero_weights=on,
            skip_zero_activations=on,
        )


@dataclass(frozen=True)
class BitAwareModel:
    """An accelerator whose costs follow the operands' widths. The defaults, in pJ, are the 45 nm
    figures of Horowitz (ISSCC 2014).

    Each weight is read from DRAM once per sample. An operator's inputs and outputs pass through
    SRAM, and what does not fit there goes to DRAM. An integer multiplication costs the 8-bit
    figure times (a b / 64) for widths a and b, which is an interpolation. Integer sums are 32
    bits wide. Norms and activation functions are fused, and free.
    """

    name: str = "bit-aware 45 nm"
    float_add: float = 0.9
    float_multiply: float = 3.7
    int32_add: float = 0.1
    int8_multiply: float = 0.2
    sram_per_bit: float = 100 / 64
    dram_per_bit: float = 1950 / 64
    sram_bits: int = 8 * 2**20

    def energy_pj(self, counts: LayerCounts) -> float:
        return 0.0 if counts.fusable else self._arithmetic(counts) + self._memory(counts)

    def _arithmetic(self, counts: LayerCounts) -> float:
        if max(counts.input_bits, counts.weight_bits) >= FLOAT_BITS:
            add, multiply = self.float_add, self.float_multiply
        else:
            add = self.int32_add
            multiply = self.int8_multiply * counts.input_bits * counts.weight_bits / 64
        additions = counts.macs + counts.additions
        return additions * add + (counts.macs + counts.multiplications) * multiply

    def _memory(self, counts: LayerCounts) -> float:
        activations = counts.inputs * counts.input_bits + counts.outputs * counts.output_bits
        in_sram = min(activations, self.sram_bits)
        in_dram = activations - in_sram + counts.weights * counts.weight_bits
        return in_sram * self.sram_per_bit + in_dram * self.dram_per_bit


@dataclass(frozen=True)
class ShiftAddModel(BitAwareModel):
    """Has no multiplier for integer weights. Each set bit costs one addition for each input that
    is not zero, and shifts are free."""

    name: str = "shift-and-add 45 nm"

    def _arithmetic(self, counts: LayerCounts) -> float:
        if counts.sac is None or not counts.macs or counts.input_bits >= FLOAT_BITS:
            return super()._arithmetic(counts)
        return counts.sac * self.int32_add
