"""The quantizer, per-layer sensitivities and the integer program that gives each layer its bits."""

from quant.allocation import Sensitivity, allocate
from quant.folding import fold
from quant.network import QuantizedNetwork
from quant.pipeline import Quantization, quantize_network
from quant.placement import Plan

__all__ = [
    "Plan",
    "Quantization",
    "QuantizedNetwork",
    "Sensitivity",
    "allocate",
    "fold",
    "quantize_network",
]
