"""What ONNX Runtime makes of a file."""

from collections import Counter

import onnx
import onnxruntime


def kernels(path):
    """The operators that ONNX Runtime runs, after its own fusions."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("fused.onnx"))
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(path.with_name("fused.onnx")).graph.node)
