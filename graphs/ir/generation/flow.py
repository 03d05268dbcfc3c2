"""What each value of a generating program depends on, and which of its axes count tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from graphs.ir.program import Op, Program
from graphs.ir.runner import run
from graphs.ir.tracing.resizing import with_size
from mlbase.batches import Batch
from mlbase.errors import InputError, explain

BATCH, TOKENS = (1, 2), (3, 5)
"""Those sizes in each of two trial runs. A size is known by its pair of values."""

Size = tuple[int, int]


class NoCache(InputError):
    """The model generates in a way that a cache of keys and values cannot express."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"This model cannot generate with a cache of keys and values: {reason}.")


@dataclass(frozen=True, eq=False)
class Flow:
    """`inputs` gives the program's name for each keyword. The `stream` follows from the tokens that
    the decoder reads, and the `source` from what an encoder reads. Any other activation follows
    from sizes and masks alone, as positions and attention's biases do."""

    program: Program
    inputs: Mapping[str, str]

    @property
    def has_encoder(self) -> bool:
        return "decoder_input_ids" in self.inputs

    def decoders(self, keyword: str) -> str | None:
        """The decoder's input of this kind, if the program has it."""
        return self.inputs.get(f"decoder_{keyword}" if self.has_encoder else keyword)

    @cached_property
    def stream(self) -> set[str]:
        return self.program.following([self.decoders("input_ids")])

    @cached_property
    def source(self) -> set[str]:
        read = {x for key, x in self.inputs.items() if self.is_source(key) and "mask" not in key}
        return self.program.following(read) - self.stream

    def is_source(self, keyword: str) -> bool:
        return self.has_encoder and not keyword.startswith("decoder_")

    def is_positional(self, name: str) -> bool:
        is_content = name in self.stream or name in self.source
        return name in self.program.activations and not is_content

    def is_size(self, name: str) -> bool:
        return self.is_positional(name) and name in self.numbers

    def token_axes(self, name: str) -> list[int]:
        return [axis for axis, size in enumerate(self.shapes.get(name, ())) if size == TOKENS]

    @cached_property
    def shapes(self) -> dict[str, list[Size]]:
        one, other = self._trials
        tensors = (name for name, x in one.items() if isinstance(x, torch.Size))
        return {name: list(zip(one[name], other[name], strict=True)) for name in tensors}

    @cached_property
    def numbers(self) -> dict[str, tuple[Any, Any]]:
        one, other = self._trials
        return {name: (x, other[name]) for name, x in one.items() if isinstance(x, int | float)}

    def resized(self, samples: int, tokens: int, source_cut: int = 0) -> Batch:
        """The example with so many of the decoder's tokens, and a source shorter by the cut."""
        signature = self.program.signature
        batch, keywords = signature.example.resized(samples), list(self.inputs)
        own = [(i, 1) for i, keyword in enumerate(keywords) if not self.is_source(keyword)]
        if not set(own) <= set(signature.other_free_axes):
            raise NoCache("its forward holds for only one number of tokens")
        batch = with_size(batch, own, tokens)
        lengths = [x for x in signature.other_free_axes if self.is_source(keywords[x[0]])]
        if source_cut and (lengths := [(i, axis) for i, axis in lengths if axis == 1]):
            batch = with_size(batch, lengths, batch.inputs[lengths[0][0]].shape[1] - source_cut)
        return batch

    @cached_property
    def _trials(self) -> list[dict[str, Any]]:
        sizes = enumerate(zip(BATCH, TOKENS, strict=True))
        return [self._trial(self.resized(samples, tokens, cut)) for cut, (samples, tokens) in sizes]

    @torch.no_grad()
    def _trial(self, batch: Batch) -> dict[str, Any]:
        stored = dict(zip(self.program.inputs, batch.inputs, strict=True))
        seen: dict[str, Any] = {n: x.shape for n, x in {**stored, **self.program.tensors}.items()}

        def note(op: Op, _: Any, result: Any) -> None:
            seen[op.name] = result.shape if isinstance(result, Tensor) else result

        try:
            run(self.program, batch, hook=note)
        except (RuntimeError, IndexError) as error:
            raise NoCache(f"it fails on a few tokens, with {explain(error)}") from error
        return seen
