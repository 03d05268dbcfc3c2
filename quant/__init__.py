"""The quantizer, per-layer sensitivities and the integer program that gives each layer its bits."""

from quant.bits.allocation import Option, Problem, allocate, distinct_policies
from quant.bits.energy_limit import EnergyLimit
from quant.bits.objective import Objective, expected_outcome
from quant.bits.sensitivity import Outcome, Sensitivities, judge
from quant.bits.sensitivity_files import read_sensitivities, sensitivity_file, write_sensitivities
from quant.network.folding import fold
from quant.network.grids import ACTIVATION_BITS
from quant.network.meters import PHASES
from quant.network.module import QuantizedNetwork
from quant.network.overrides import read_overrides
from quant.network.parts import Alone, put_parts, quantized_parts
from quant.network.placement import Plan
from quant.network.quantizer import LayerQuantizer, QBits, Quantizer
from quant.part_planning import PartsPlanner
from quant.planning import BitPlanner, BitReport
from quant.rounding.schemes import Grids
from quant.rounding.training import Training

# `gnnprune/former_names.py` lists these.
Quantization, Quantizing = BitReport, BitPlanner

__all__ = [
    "ACTIVATION_BITS",
    "PHASES",
    "Alone",
    "BitPlanner",
    "BitReport",
    "EnergyLimit",
    "Grids",
    "LayerQuantizer",
    "Objective",
    "Option",
    "Outcome",
    "PartsPlanner",
    "Plan",
    "Problem",
    "QBits",
    "Quantization",
    "QuantizedNetwork",
    "Quantizer",
    "Quantizing",
    "Sensitivities",
    "Training",
    "allocate",
    "distinct_policies",
    "expected_outcome",
    "fold",
    "judge",
    "put_parts",
    "quantized_parts",
    "read_overrides",
    "read_sensitivities",
    "sensitivity_file",
    "write_sensitivities",
]
