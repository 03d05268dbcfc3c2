"""Capturing a network, running its operators, coupling its channels, and its PyG graph."""

from graphs.channels.coupling import PINNED, Coupling, Pin, Site, layer_of, spread, survivors
from graphs.channels.following import couple
from graphs.channels.gating import gate_hook
from graphs.channels.rules import register_rule
from graphs.channels.tracker import NoRule, Tracker
from graphs.export.conversion import OPSET
from graphs.export.onnx_files import export_onnx
from graphs.export.running import run_session
from graphs.importance.features import (
    BASIC_FEATURES,
    FEATURES,
    basic_features,
    floored,
    floored_log,
    full_features,
    per_cost,
    relative_norms,
    standardise,
)
from graphs.importance.knots import KNOT_FEATURES, KNOTS, Knots, knot_features
from graphs.importance.statistics import ChannelStatistics, measure_channels
from graphs.importance.structure import LAYER_FEATURES
from graphs.importance.weight_features import WEIGHT_FEATURES, weight_features
from graphs.ir.branches import (
    BYPASS,
    Branch,
    find_branches,
    following_sum,
    is_residual,
    without_branches,
)
from graphs.ir.contractions import contraction_of
from graphs.ir.kinds import (
    ACTIVATIONS,
    CONVOLUTIONS,
    COPIES,
    MATRIX_PRODUCTS,
    NORMS,
    POOLS,
    REARRANGEMENTS,
    RECURRENCES,
    REDUCTIONS,
    RESHAPES,
    SOFTMAXES,
    TRANSPOSED_CONVOLUTIONS,
)
from graphs.ir.layers import WeightLayout, batch_norm_scale, weight_layout
from graphs.ir.memory import PausedRuns, cacheable, micro_batches, pausable
from graphs.ir.module import ProgramModule
from graphs.ir.padding import (
    find_padding,
    holds_flattened_samples,
    real_positions,
    real_rows,
    with_padding,
)
from graphs.ir.program import Op, Part, Program, Ref, substitute
from graphs.ir.runner import Execution, Hook, Override, run
from graphs.ir.signature import Signature
from graphs.ir.tracing.agreement import difference
from graphs.ir.tracing.capture import NotCapturable, capture, checked_on
from graphs.ir.tracing.free_axes import capture_freely
from graphs.ir.tracing.parts import (
    as_captured,
    calls_of_parts,
    capture_whole_or_parts,
    find_parts,
    parts_inputs,
    task_of_parts,
)
from graphs.pyg.graph import build_graph, build_ported_graph
from graphs.pyg.library import Data, SAGEConv
from graphs.pyg.view import networkx_view
from trainloop import explain

__all__ = [
    "ACTIVATIONS",
    "BASIC_FEATURES",
    "BYPASS",
    "CONVOLUTIONS",
    "COPIES",
    "FEATURES",
    "KNOTS",
    "KNOT_FEATURES",
    "LAYER_FEATURES",
    "MATRIX_PRODUCTS",
    "NORMS",
    "OPSET",
    "PINNED",
    "POOLS",
    "REARRANGEMENTS",
    "RECURRENCES",
    "REDUCTIONS",
    "RESHAPES",
    "SOFTMAXES",
    "TRANSPOSED_CONVOLUTIONS",
    "WEIGHT_FEATURES",
    "Branch",
    "ChannelStatistics",
    "Coupling",
    "Data",
    "Execution",
    "Hook",
    "Knots",
    "NoRule",
    "NotCapturable",
    "Op",
    "Override",
    "Part",
    "PausedRuns",
    "Pin",
    "Program",
    "ProgramModule",
    "Ref",
    "SAGEConv",
    "Signature",
    "Site",
    "Tracker",
    "WeightLayout",
    "as_captured",
    "basic_features",
    "batch_norm_scale",
    "build_graph",
    "build_ported_graph",
    "cacheable",
    "calls_of_parts",
    "capture",
    "capture_freely",
    "capture_whole_or_parts",
    "checked_on",
    "contraction_of",
    "couple",
    "difference",
    "explain",
    "export_onnx",
    "find_branches",
    "find_padding",
    "find_parts",
    "floored",
    "floored_log",
    "following_sum",
    "full_features",
    "gate_hook",
    "holds_flattened_samples",
    "is_residual",
    "knot_features",
    "layer_of",
    "measure_channels",
    "micro_batches",
    "networkx_view",
    "parts_inputs",
    "pausable",
    "per_cost",
    "real_positions",
    "real_rows",
    "register_rule",
    "relative_norms",
    "run",
    "run_session",
    "spread",
    "standardise",
    "substitute",
    "survivors",
    "task_of_parts",
    "weight_features",
    "weight_layout",
    "with_padding",
    "without_branches",
]
