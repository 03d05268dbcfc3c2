"""Capturing a network, running its operators, coupling its channels, and its PyG graph."""

from graphs.capture import capture
from graphs.coupling import PINNED, Coupling, Pin, Site, couple, spread
from graphs.features import (
    BASIC_FEATURES,
    FEATURES,
    basic_features,
    fisher_per_cost,
    full_features,
    relative_norms,
    standardise,
)
from graphs.graph import build_graph
from graphs.kinds import (
    ACTIVATIONS,
    CONVOLUTIONS,
    COPIES,
    NORMS,
    POOLS,
    REARRANGEMENTS,
    RESHAPES,
    TRANSPOSED_CONVOLUTIONS,
)
from graphs.layers import WeightLayout, batch_norm_scale, weight_layout
from graphs.memory import cacheable, micro_batches
from graphs.onnx_export import export_onnx
from graphs.program import Op, Program, Ref, substitute
from graphs.pyg import Data, SAGEConv
from graphs.runner import Execution, Hook, PreHook, run
from graphs.signature import Signature
from graphs.statistics import ChannelStatistics, measure_channels
from graphs.tracing import explain

__all__ = [
    "ACTIVATIONS",
    "BASIC_FEATURES",
    "CONVOLUTIONS",
    "COPIES",
    "FEATURES",
    "NORMS",
    "PINNED",
    "POOLS",
    "REARRANGEMENTS",
    "RESHAPES",
    "TRANSPOSED_CONVOLUTIONS",
    "ChannelStatistics",
    "Coupling",
    "Data",
    "Execution",
    "Hook",
    "Op",
    "Pin",
    "PreHook",
    "Program",
    "Ref",
    "SAGEConv",
    "Signature",
    "Site",
    "WeightLayout",
    "basic_features",
    "batch_norm_scale",
    "build_graph",
    "cacheable",
    "capture",
    "couple",
    "explain",
    "export_onnx",
    "fisher_per_cost",
    "full_features",
    "measure_channels",
    "micro_batches",
    "relative_norms",
    "run",
    "spread",
    "standardise",
    "substitute",
    "weight_layout",
]
