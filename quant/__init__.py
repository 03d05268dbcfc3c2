"""The quantizer, per-layer sensitivities and the integer program that gives each layer its bits."""

from quant.allocation import Option, Problem, allocate, distinct_policies
from quant.energy_limit import EnergyLimit
from quant.folding import fold
from quant.meters import PHASES
from quant.network import QuantizedNetwork
from quant.objective import Objective, expected_outcome
from quant.overrides import read_overrides
from quant.pipeline import Quantization, Quantizing
from quant.placement import Plan
from quant.quantizer import LayerQuantizer, QBits, Quantizer
from quant.rounding import ACTIVATION_BITS
from quant.sensitivity import Outcome, Sensitivities, judge
from quant.sensitivity_files import read_sensitivities, sensitivity_file, write_sensitivities
from quant.training import Training

__all__ = [
    "ACTIVATION_BITS",
    "PHASES",
    "EnergyLimit",
    "LayerQuantizer",
    "Objective",
    "Option",
    "Outcome",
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
    "read_overrides",
    "read_sensitivities",
    "sensitivity_file",
    "write_sensitivities",
]
