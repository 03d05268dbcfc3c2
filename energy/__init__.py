"""What a network costs: operation counts, hardware models and timing."""

from energy.counts import FLOAT_BITS, Counts, LayerCounts, count_operations
from energy.hardware import BitAwareModel, HardwareModel
from energy.macs import count_macs, mac_terms, samples_in
from energy.timing import Stopwatch, onnx_stopwatch, time_interleaved, torch_stopwatch

__all__ = [
    "FLOAT_BITS",
    "BitAwareModel",
    "Counts",
    "HardwareModel",
    "LayerCounts",
    "Stopwatch",
    "count_macs",
    "count_operations",
    "mac_terms",
    "onnx_stopwatch",
    "samples_in",
    "time_interleaved",
    "torch_stopwatch",
]
