"""What a quantized network's layers got."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from energy.counts import FLOAT_BITS
from energy.products import set_bits
from quant.network.quantizer import QBits


@dataclass(frozen=True)
class LayerBits:
    """`set_bits` is the mean per weight, and None for float weights."""

    layer: str
    elements: int
    bits: QBits
    set_bits: float | None


@dataclass(frozen=True)
class BitReport:
    """What each layer got. `achieved` is a fraction of the fp32 network's `unit`.

    `history` has the meters of each epoch of training. `kept` names the layers that 8 bits
    would harm, and says what each keeps.
    """

    unit: str
    achieved: float
    layers: tuple[LayerBits, ...]
    history: Sequence[Mapping[str, float]] = ()
    kept: Mapping[str, str] = field(default_factory=dict)

    @property
    def note(self) -> str:
        """A sentence on the layers that kept more than 8 bits, if any did."""
        listed = "; ".join(f"{layer} ({what})" for layer, what in self.kept.items())
        return listed and f"Kept more than 8 bits, which would harm them: {listed}."

    @property
    def bits(self) -> dict[str, int]:
        return {layer.layer: layer.bits.weights or FLOAT_BITS for layer in self.layers}

    @property
    def set_bits(self) -> float | None:
        """The mean over all integer weights."""
        counted = [(x.elements, x.set_bits) for x in self.layers if x.set_bits is not None]
        total = sum(elements for elements, _ in counted)
        return sum(elements * mean for elements, mean in counted) / total if total else None


def mean_set_bits(codes: Tensor) -> float:
    counts = codes.cpu().flatten().short().abs().bincount()
    return float(counts @ set_bits(torch.arange(len(counts)))) / codes.numel()
