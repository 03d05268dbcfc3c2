"""Families of operators, by their ATen names."""

CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
TRANSPOSED_CONVOLUTIONS = {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
# With a stored matrix, as (out, in) or as (in, out).
MATRIX_PRODUCTS = {"linear", "linear_t"}
ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "celu", "selu", "gelu", "silu", "mish"),
    *("sigmoid", "log_sigmoid", "tanh", "softplus", "hardtanh", "hardsigmoid", "hardswish"),
}
NORMS = {"batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm"}
SOFTMAXES = {"softmax", "log_softmax", "_softmax", "_log_softmax"}
POOLS = {
    f"{adaptive}{reduction}_pool{rank}d"
    for adaptive in ("", "adaptive_")
    for reduction in ("max", "avg")
    for rank in (1, 2, 3)
}
RECURRENCES = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
REDUCTIONS = {
    *("mean", "sum", "amax", "amin", "max", "min", "logsumexp", "norm", "linalg_vector_norm"),
    *("var", "std", "var_mean", "std_mean"),
}
RESHAPES = {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
COPIES = {"clone", "alias", "detach", "to", "type_as", "_to_copy", "lift_fresh_copy"}
REARRANGEMENTS = {
    *("permute", "transpose", "t", "expand", "slice", "select", "cat", "pad", "constant_pad_nd"),
    *("split", "split_with_sizes", "chunk", "unbind", "getitem", "stack", "repeat", "roll"),
    *("slice_scatter", "select_scatter", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}
RESIZES = {
    *(
        f"{mode}{rank}d"
        for mode in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in "123"
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
}
# torch does not tag these as pointwise.
UNTAGGED_POINTWISE = {
    *("where", "masked_fill", "copy", "fill", "zero", "floor_divide", "threshold", "square"),
    *("hardshrink", "softshrink", "rsub", "clip", "__and__", "__or__", "isclose"),
    *("dropout", "feature_dropout", "true_divide", "multiply", "divide", "subtract"),
    *("negative", "absolute", "special_expit", "expand_as", "nan_to_num"),
}
