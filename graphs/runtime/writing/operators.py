"""Calls that the exporter cannot take, or writes badly, as ones that it can."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from graphs.ir.tracing.recurrences import rewritten_sequences
from graphs.ir.tracing.rewrites import rewritten

OPSET = 21
# ONNX's operator, its attributes, and its gates by their places among torch's.
_RECURRENCES: dict[str, tuple[str, dict[str, Any], tuple[int, ...]]] = {
    "lstm": ("LSTM", {}, (0, 3, 1, 2)),
    "gru": ("GRU", {"linear_before_reset": 1}, (1, 0, 2)),
    "rnn_tanh": ("RNN", {}, (0,)),
    "rnn_relu": ("RNN", {}, (0,)),
}
_BAG_MODES = ("sum", "mean", "max")


def exportable(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of the other calls, or None if the function `name` stays."""
    stem = name.partition(".")[0]
    if stem == "scaled_dot_product_attention":
        return _attention_with_four_axes(*args, **kwargs)
    if stem == "embedding_bag":
        # torch's functional form takes the indices first, and ATen's the table.
        return (_aten_bags if args[0].is_floating_point() else _bags)(*args, **kwargs)
    result = rewritten_sequences(stem, args, _recurrence)
    return rewritten(name, args, kwargs) if result is None else result


def _attention_with_four_axes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor | None:
    if query.ndim == key.ndim == value.ndim == 4:
        return None
    leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])

    def with_one_head(x: Tensor) -> Tensor:
        return x.expand(*leading, -1, -1).reshape(-1, 1, *x.shape[-2:])

    mask = None if attn_mask is None else with_one_head(torch.atleast_2d(attn_mask))
    tensors = (with_one_head(query), with_one_head(key), with_one_head(value), mask)
    result = F.scaled_dot_product_attention(*tensors, *args, **kwargs)
    return result.reshape(*leading, *result.shape[-2:])


def _bags(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **_: Any,
) -> Tensor:
    """`F.embedding_bag` as a lookup and a scatter. The exporter's own loops over bags and ids."""
    ids = input.flatten()
    if offsets is None:
        offsets = torch.arange(input.shape[0], device=ids.device) * input.shape[1]
    elif include_last_offset:
        offsets = offsets[:-1]
    rows = F.embedding(ids, weight)
    if max_norm is not None:
        norms = rows.norm(norm_type, 1, keepdim=True)
        rows = rows * torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    starts = offsets.long()
    started = starts.new_zeros(ids.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts))
    bags = started.cumsum(0)[:-1]
    if padding_idx is not None:
        bags = bags.masked_fill(ids == padding_idx % weight.shape[0], 0)
    # Bags count from 1, and the padding goes into one before them.
    shape, places = (offsets.shape[0] + 1, rows.shape[1]), bags[:, None].expand_as(rows)
    counts = rows.new_zeros(shape[0]).scatter_add(0, bags, rows.new_ones(ids.shape[0]))[:, None]
    if mode == "max":
        largest = rows.new_full(shape, -torch.inf).scatter_reduce(0, places, rows, "amax")
        return largest.masked_fill(counts == 0, 0)[1:]
    sums = rows.new_zeros(shape).scatter_add(0, places, rows)
    return (sums / counts.clamp_min(1) if mode == "mean" else sums)[1:]


def _aten_bags(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None, None, None]:
    """Its other results are for the backward pass."""
    bags = _bags(indices, weight, offsets, None, 2, _BAG_MODES[mode], *args, **kwargs)
    return bags, None, None, None


def _recurrence(
    kind: str,
    lengths: Tensor | None,
    x: Tensor,
    states: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """One of ONNX's recurrent operators for each layer."""
    x, finals = x.transpose(0, 1) if batch_first else x, []
    directions, per_layer = 1 + bidirectional, len(params) // num_layers
    count = per_layer // directions
    for layer in range(num_layers):
        own = params[layer * per_layer : (layer + 1) * per_layer]
        stacked = [torch.stack(own[index::count]) for index in range(count)]
        initial = [state[layer * directions : (layer + 1) * directions] for state in states]
        # An LSTM's projection is the odd one among matrices and biases that come in pairs.
        y, *last = (_projected_layer if count % 2 else _layer)(kind, lengths, x, initial, stacked)
        x = y.transpose(1, 2).flatten(2)
        x = F.dropout(x, dropout) if train and dropout and layer < num_layers - 1 else x
        finals.append(last)
    return [x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))]


def _layer(
    kind: str, lengths: Tensor | None, x: Tensor, states: list[Tensor], params: list[Tensor]
) -> list[Tensor]:
    """From x (T, N, C) and states (D, N, H), to the outputs (T, D, N, H) and the last states.
    `params` are w_ih, w_hh and any biases, each stacked over the D directions."""
    operator, attributes, gates = _RECURRENCES[kind]
    directions, _, hidden = states[0].shape
    attributes = attributes | {
        "hidden_size": int(hidden),
        "direction": "bidirectional" if directions == 2 else "forward",
    }
    if kind == "rnn_relu":
        attributes["activations"] = ["Relu"] * directions
    w_ih, w_hh, *biases = (
        torch.cat([param.narrow(1, gate * hidden, hidden) for gate in gates], 1) for param in params
    )
    bias = torch.cat(biases, 1) if biases else None
    inputs = [x, w_ih, w_hh, bias, None if lengths is None else lengths.int(), *states]
    shape = (directions, x.shape[1], hidden)
    shapes = [(x.shape[0], *shape), *[shape] * len(states)]
    return list(
        torch.onnx.ops.symbolic_multi_out(
            operator,
            inputs,
            attributes,
            dtypes=[x.dtype] * len(shapes),
            shapes=shapes,
            version=OPSET,
        )
    )


def _projected_layer(
    kind: str, lengths: Tensor | None, x: Tensor, states: list[Tensor], params: list[Tensor]
) -> list[Tensor]:
    """ONNX's LSTM has no projection, so that joins the matrix that reads the state. The first
    state is projected already: it enters as more input, at each direction's first step."""
    (hidden, cell), (w_ih, w_hh, *biases, projection) = states, params
    steps = torch.arange(x.shape[0], device=x.device)[:, None, None]
    firsts = (0, (x.shape[0] if lengths is None else lengths[:, None]) - 1)
    x = torch.cat([x, *(h * (steps == first) for h, first in zip(hidden, firsts, strict=False))], 2)
    own = torch.eye(hidden.shape[0], device=x.device)[:, None, :, None]
    w_ih = torch.cat([w_ih, (w_hh[:, :, None] * own).flatten(2)], 2)
    plain = [w_ih, w_hh @ projection, *biases]
    y, hidden, cell = _layer(kind, lengths, x, [torch.zeros_like(cell), cell], plain)
    return [y @ projection.mT, hidden @ projection.mT, cell]
