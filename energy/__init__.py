"""What a network costs: operation counts, hardware models and timing."""

from energy.counts import (
    FLOAT_BITS,
    METERING_SAMPLES,
    Counts,
    LayerCounts,
    Widths,
    count_operations,
    metering_batch,
)
from energy.hardware import ASICModel, BitAwareModel, HardwareModel, ShiftAddModel
from energy.hardware_files import find_hardware
from energy.macs import (
    count_macs,
    example_macs,
    mac_terms,
    samples_in,
    unpriced_products,
    with_loads,
)
from energy.meters import METERS, read_meters
from energy.products import set_bits
from energy.real_macs import NoFastPaths, real_macs
from energy.timers.kit import Stopwatch, Timing, describe_processor, time_interleaved
from energy.timers.latency import KIT_FILES, LatencyTable, measure_table, write_kit
from energy.timers.layer_times import time_operators
from energy.timers.probes import Probe, natural_step
from energy.timers.timing import Bench, Runtime, onnx_stopwatch, torch_stopwatch

__all__ = [
    "FLOAT_BITS",
    "KIT_FILES",
    "METERING_SAMPLES",
    "METERS",
    "ASICModel",
    "Bench",
    "BitAwareModel",
    "Counts",
    "HardwareModel",
    "LatencyTable",
    "LayerCounts",
    "NoFastPaths",
    "Probe",
    "Runtime",
    "ShiftAddModel",
    "Stopwatch",
    "Timing",
    "Widths",
    "count_macs",
    "count_operations",
    "describe_processor",
    "example_macs",
    "find_hardware",
    "mac_terms",
    "measure_table",
    "metering_batch",
    "natural_step",
    "onnx_stopwatch",
    "read_meters",
    "real_macs",
    "samples_in",
    "set_bits",
    "time_interleaved",
    "time_operators",
    "torch_stopwatch",
    "unpriced_products",
    "with_loads",
    "write_kit",
]
