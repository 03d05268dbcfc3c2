"""Finding a transformer's blocks, and whether its tokens may fold. The graph gives the candidates,
and runs of the real module show how they treat their tokens."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from graphs.ir.kinds import SOFTMAXES
from graphs.ir.program import Op, Program
from graphs.ir.tracing.agreement import are_alike, output_in_place
from mlbase.batches import Batch, float_outputs
from mlbase.devices import seeded
from mlbase.modules import clone, lineage
from pruning.core.methods import Inapplicable

_FEWEST_BLOCKS, _FEWEST_TOKENS = 2, 8


@dataclass(frozen=True)
class BlockStack:
    """`blocks` that each hand `tokens` of this `width` to the next, along `axis`. The first `fixed`
    tokens are stored ones, such as a class token. It is `pooled` if the others are read too."""

    blocks: tuple[str, ...]
    tokens: int
    width: int
    axis: int
    fixed: int
    pooled: bool


def find_stack(model: nn.Module, program: Program) -> BlockStack:
    """Raises `Inapplicable`."""
    blocks, tokens = _blocks(program)
    if program.padding or program.signature.other_free_axes or len(program.inputs) > 1:
        raise Inapplicable(
            "its inputs have a mask or vary in length, and a fold's counts are fixed"
        )
    if any("forward" in vars(model.get_submodule(name)) for name in blocks):
        raise Inapplicable("its blocks' forward has been replaced already")
    batch = program.signature.example.resized(2)
    with seeded(0):
        # In real images, some patches are the same in every sample.
        batch = batch.map(lambda x: x + torch.randn_like(x) if x.is_floating_point() else x)
        entering = _chained(model, blocks, batch)
        if entering.ndim != 3 or tokens not in entering.shape[:2]:
            raise Inapplicable(
                "its attention works within windows or on a map, not on a list of tokens"
            )
        axis = entering.shape.index(tokens)
        first, second = entering.movedim(axis, 1)[:2]
        fixed = int(torch.isclose(first, second).all(-1).long().cumprod(0).sum())
        if tokens - fixed < _FEWEST_TOKENS:
            raise Inapplicable(f"it has fewer than {_FEWEST_TOKENS} tokens")
        order = torch.cat([torch.arange(fixed), fixed + torch.randperm(tokens - fixed)])

    def picking(indices: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda x: x.index_select(axis, indices.to(x.device))

    expected = _output(model, batch)
    if not are_alike(_output(model, batch, blocks[-1], picking(order)), expected):
        raise Inapplicable("its output has an axis of tokens, or depends on their places")
    if not are_alike(_output(model, batch, blocks[0], picking(order)), expected):
        raise Inapplicable("its blocks depend on each token's place")
    without = _output(model, batch, blocks[-1], picking(torch.arange(tokens).clamp(max=fixed)))
    pairs = zip(float_outputs(without), float_outputs(expected), strict=False)
    pooled = without is None or not all(torch.equal(*pair) for pair in pairs)
    return BlockStack(blocks, tokens, entering.shape[-1], axis, fixed, pooled)


def attended_tokens(op: Op, program: Program) -> int:
    """Their number if it is self-attention, and else 0."""
    if op.kind == "scaled_dot_product_attention":
        queries, keys = (x.shape[-2] for x in program.example(op.args[:2]))
    elif op.kind in SOFTMAXES and (scores := program.examples[op.name]).ndim > 2:
        queries, keys = scores.shape[-2:]
    else:
        return 0
    return keys if queries == keys else 0


def _blocks(program: Program) -> tuple[tuple[str, ...], int]:
    """A block is the outermost module around one self-attention alone."""
    attending = {op: count for op in program.ops if (count := attended_tokens(op, program))}
    if len(attending) < _FEWEST_BLOCKS:
        raise Inapplicable("it has no stack of blocks with self-attention")
    held = Counter(name for op in attending for name in lineage(op.layer))
    blocks = tuple(next((x for x in lineage(op.layer) if held[x] == 1), "") for op in attending)
    if not all(blocks):
        raise Inapplicable("its blocks are not each a module with one self-attention")
    if len(counts := set(attending.values())) > 1:
        raise Inapplicable("its blocks have different numbers of tokens")
    return blocks, counts.pop()


def _chained(model: nn.Module, blocks: tuple[str, ...], batch: Batch) -> Tensor:
    """What enters the first block, if each takes what the one before gave."""
    model, calls = clone(model, share_tensors=True), list[tuple[Any, Any]]()

    def record(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        calls.append((args[0] if args else None, _first(output)))

    for name in blocks:
        model.get_submodule(name).register_forward_hook(record)
    output_in_place(model, batch)
    keep_shape = all(
        isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape == y.shape for x, y in calls
    )
    is_chain = len(calls) == len(blocks) and all(a[1] is b[0] for a, b in pairwise(calls))
    if not (keep_shape and is_chain):
        raise Inapplicable("its blocks do not hand their tokens straight to one another")
    return calls[0][0]


def _output(
    model: nn.Module,
    batch: Batch,
    block: str = "",
    change: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """With a `change` to what this block gives."""
    model = clone(model, share_tensors=True)
    if change:
        model.get_submodule(block).register_forward_hook(partial(_changed, change))
    return output_in_place(model, batch)


def _changed(change: Callable[[Tensor], Tensor], _: nn.Module, __: Any, output: Any) -> Any:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) and output else output
