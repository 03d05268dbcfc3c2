"""Attention, rotary positions and RMS norms, as a model's own code spells them."""

import math
from dataclasses import dataclass
from typing import Any

from graphs.ir.generation.flow import TOKENS, Flow, NoCache
from graphs.ir.kinds import COPIES, RESHAPES, SOFTMAXES
from graphs.ir.program import Op, Ref


@dataclass(frozen=True)
class Attention:
    """softmax(scale query key^T + biases) value, over (N, heads, T, d). A bias may be a mask."""

    query: Ref
    key: Ref
    value: Ref
    biases: tuple[Ref, ...]
    scale: float


def _maker(flow: Flow, value: Any, *kinds: str) -> Op | None:
    """The operator that made it, less those that change nothing, if it is of these kinds."""
    op = flow.program.producer(_plain(flow, value).name) if isinstance(value, Ref) else None
    return op if op and op.kind in kinds else None


def _plain(flow: Flow, value: Ref) -> Ref:
    """Before any copies, slices of all of it, and joins with an empty cache."""
    while op := flow.program.producer(value.name):
        same = [x for x in op.reads if flow.shapes.get(x) == flow.shapes.get(op.name, ())]
        if not same or op.kind not in {*COPIES, "slice", "cat", "dropout"}:
            break
        value = Ref(same[0])
    return value


def attention_at(flow: Flow, op: Op) -> Attention | None:
    """The one whose result this operator gives."""
    if op.kind == "scaled_dot_product_attention":
        query, key, value, mask = op.args[:4]
        scale = op.argument("scale") or flow.shapes[query.name][-1][0] ** -0.5
        found = Attention(query, key, value, (mask,) if mask else (), scale)
    elif op.kind == "matmul" and (softmax := _maker(flow, op.args[0], *SOFTMAXES)):
        if TOKENS not in flow.shapes[softmax.name]:
            return None
        found = _written_out(flow, softmax, op.args[1])
    else:
        return None
    if any(len(flow.shapes[x.name]) != 4 for x in (found.query, found.key, found.value)):
        raise NoCache(f"the {op} is not over (samples, heads, tokens, channels)")
    return found


def _written_out(flow: Flow, softmax: Op, value: Ref) -> Attention:
    scores, scale, biases = softmax.args[0], 1.0, list[Ref]()
    while op := _maker(flow, scores, "add", "mul", "div", "where"):
        scores, other = op.args[1::-1] if op.kind == "where" else op.args[:2]
        if op.kind in ("add", "where") and scale == 1 and flow.is_positional(other.name):
            biases.append(other)
        elif op.kind in ("mul", "div") and (number := _number(flow, other)):
            scale *= number if op.kind == "mul" else 1 / number
        else:
            break
    product = None if op else _maker(flow, scores, "matmul")
    if not (product and (keys := _maker(flow, product.args[1], "transpose"))):
        raise NoCache(f"the {softmax} takes more than scaled products of queries and keys")
    return Attention(product.args[0], keys.args[0], value, tuple(biases), scale)


def _number(flow: Flow, value: Any) -> float | None:
    if full := _maker(flow, value, "full"):
        value = full.args[1]
    elif isinstance(value, Ref):
        stored = flow.program.tensors.get(_plain(flow, value).name)
        return float(stored) if stored is not None and stored.numel() == 1 else None
    return value if isinstance(value, int | float) else None


def unrepeated(flow: Flow, heads: Ref) -> Ref:
    """Keys or values, before each head was repeated for its group of queries."""
    merged = _maker(flow, heads, *RESHAPES)
    expanded = merged and _maker(flow, merged.args[0], "expand")
    if expanded and (spread := _maker(flow, expanded.args[0], "unsqueeze")) and spread.args[1] == 2:
        return _plain(flow, spread.args[0])
    return _plain(flow, heads)


def rotary_at(flow: Flow, op: Op) -> tuple[Ref, Ref, Ref] | None:
    """x, cos and sin, if it gives x cos + cat(-x[d / 2:], x[:d / 2]) sin."""
    terms = [_maker(flow, x, "mul") for x in op.args[:2]] if op.kind == "add" else [None]
    if not (terms[0] and terms[1] and (swapped := _maker(flow, terms[1].args[0], "cat"))):
        return None
    (x, cos), sin = terms[0].args, terms[1].args[1]
    if len(shape := flow.shapes[op.name]) != 4 or not _maker(flow, swapped.args[0][0], "neg"):
        return None
    halves = [flow.program.producer(half.name) for half in swapped.args[0]]
    low = halves[-1]
    is_split = low and low.kind == "slice" and low.args[0] == x and low.args[4] == 1
    tables_fit = all(_repeats_its_half(flow, table, shape[3]) for table in (cos, sin))
    return (x, cos, sin) if len(halves) == 2 and is_split and tables_fit else None


def _repeats_its_half(flow: Flow, table: Any, width: tuple[int, int]) -> bool:
    if not isinstance(table, Ref) or flow.shapes.get(table.name) != [(1, 1), (1, 1), TOKENS, width]:
        return False
    while op := _maker(flow, table, "unsqueeze", "mul", "cos", "sin"):
        table = op.args[0]
    return bool((joined := _maker(flow, table, "cat")) and len(set(joined.args[0])) == 1)


def norm_at(flow: Flow, op: Op) -> tuple[Ref, float] | None:
    """x and epsilon, if it gives x / sqrt(mean(x^2) + epsilon) over the last axis."""
    root = _maker(flow, op.args[1], "rsqrt") if op.kind == "mul" else None
    shifted = root and _maker(flow, root.args[0], "add")
    mean = shifted and _maker(flow, shifted.args[0], "mean")
    square = mean and _maker(flow, mean.args[0], "pow")
    if not (shifted and mean and square and isinstance(op.args[0], Ref)):
        return None
    rank, epsilon = len(flow.shapes[op.name]), shifted.args[1]
    is_same = _plain(flow, square.args[0]) == _plain(flow, op.args[0]) and square.args[1] == 2
    is_last = mean.reduced_axes(rank) == (rank - 1,)
    is_number = isinstance(epsilon, float) and math.isfinite(epsilon)
    return (op.args[0], epsilon) if is_same and is_last and is_number else None
