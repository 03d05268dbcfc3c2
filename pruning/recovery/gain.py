"""Restoring the size of a network's outputs after its images have shrunk.

A mean over fewer cells changes the pooled features by about one factor: at 192 pixels, the logits
of a ResNet-50 are a quarter larger. So each head's output y becomes a (y - mean y) + mean y0, for
the original's y0 and the least-squares gain a. One factor needs few samples, unlike a matrix.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from graphs.ir.layers import weight_layout
from graphs.ir.program import Program
from mlbase.batches import Batch
from mlbase.data.sampling import both_ends
from mlbase.modules import feed_copy, in_mode
from pruning.core.calibration import Calibration
from pruning.core.surgery import replace_tensors

_SAMPLES, _FEWEST_SAMPLES = 32, 8
_LAYERS = nn.Linear, nn.Conv2d


class Gain:
    """The original's heads, with their outputs on a few samples. All of its cuts share them."""

    @torch.no_grad()
    def __init__(self, original: nn.Module, calibration: Calibration) -> None:
        self._sample = both_ends(calibration.sample, _SAMPLES)[0]
        has_enough = sum(map(len, self._sample)) >= _FEWEST_SAMPLES
        self._heads = list(_heads(original, calibration.program)) if has_enough else []
        self._wanted = _outputs(original, self._heads, self._sample)

    @torch.no_grad()
    def restore(self, model: nn.Module) -> None:
        """In place, by replacing tensors."""
        for head, actual in _outputs(model, self._heads, self._sample).items():
            if actual.shape == self._wanted[head].shape:
                _rescale(model, head, actual, self._wanted[head])


def _rescale(model: nn.Module, head: str, actual: Tensor, wanted: Tensor) -> None:
    # If the head was factored, its last factor has the bias.
    parts = model.get_submodule(head).named_modules(prefix=head)
    name, layer = [(name, x) for name, x in parts if isinstance(x, _LAYERS)][-1]
    goal, mean = (x.mean(0) * (layer.bias is not None) for x in (wanted, actual))
    y = actual - mean
    gain = (y * (wanted - goal)).sum() / y.square().sum()
    if gain > 0 and gain.isfinite():
        tensors = {f"{name}.weight": gain * layer.weight}
        if layer.bias is not None:
            tensors[f"{name}.bias"] = gain * (layer.bias - mean) + goal
        replace_tensors(model, tensors)


def _heads(model: nn.Module, program: Program) -> Iterator[str]:
    """The modules that give one row for each sample, which no other layer reads."""
    layers = [op for op in program.ops if weight_layout(op, program)]
    for op in layers:
        is_plain = op.layer and isinstance(model.get_submodule(op.layer), _LAYERS)
        if not (is_plain and all(program.owns(op, x) for x in op.args[1:3] if x)):
            continue
        rows = program.examples[op.name].numel() // len(program.tensors[op.args[1].name])
        if rows == len(program.signature.example):
            later = program.following([op.name]) - {op.name}
            yield from [op.layer] if later.isdisjoint(x.name for x in layers) else []


def _outputs(model: nn.Module, heads: Sequence[str], sample: Sequence[Batch]) -> dict[str, Tensor]:
    """(N, k) for each head."""
    seen = defaultdict[str, list[Tensor]](list)
    with ExitStack() as hooks, in_mode(model, training=False):
        for head in heads:

            def note(_: nn.Module, __: Any, output: Tensor, head: str = head) -> None:
                seen[head].append(output.flatten(1).clone())

            hooks.enter_context(model.get_submodule(head).register_forward_hook(note))
        for batch in sample if heads else ():
            feed_copy(model, batch)
    return {head: torch.cat(rows) for head, rows in seen.items()}
