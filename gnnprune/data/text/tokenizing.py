"""From texts to a model's inputs: a sequence for each text, or windows of running text."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gnnprune.data.text.batches import NO_TAG, Sequences
from gnnprune.data.text.examples import Examples
from mlbase.errors import InputError
from mlbase.progress import track

_TEXTS_AT_ONCE = 1000


@dataclass(frozen=True)
class Tokenizing:
    """A stock `tokenizer`, for a model of this `vocabulary` that reads at most `length` tokens.
    `padding` names the model's inputs, and the value that pads each."""

    tokenizer: Any
    padding: Mapping[str, int]
    vocabulary: int
    length: float

    def texts(
        self, examples: Examples, where: str, *, tagged: bool = False
    ) -> tuple[Sequences, Tensor | None]:
        """The sequences, and their labels: one for each text, or if `tagged` for each token."""
        pair = len(examples.texts) > 1
        if self.length <= self.tokenizer.num_special_tokens_to_add(pair) + pair:
            raise InputError(f"--max-length {self.length} leaves no room for the text.")
        parts: dict[str, list[Tensor]] = defaultdict(list)
        lengths: list[int] = []
        tags: list[Tensor] = []
        cut, count = 0, len(examples.texts[0])
        for start in track(range(0, count, _TEXTS_AT_ONCE), "tokenizing"):
            some = slice(start, start + _TEXTS_AT_ONCE)
            texts = [column[some] for column in examples.texts]
            encoded = self.tokenizer(*texts, verbose=False)
            if too_long := sum(len(ids) > self.length for ids in encoded["input_ids"]):
                encoded = self.tokenizer(*texts, truncation=True, max_length=self.length)
            cut += too_long
            lengths += map(len, encoded["input_ids"])
            for name in self.padding:
                parts[name].append(_end_to_end(encoded[name]))
            if tagged and examples.labels:
                tags.append(_end_to_end(_token_tags(encoded, texts[0], examples.labels[some])))
        if 0 in lengths:
            text = examples.texts[0][lengths.index(0)]
            raise InputError(f"{where}: the text {text[:40]!r} is empty once it is tokenized.")
        if cut:
            warnings.warn(
                f"{cut:,} of the {count:,} texts of {where} are cut to {self.length} tokens.",
                stacklevel=2,
            )
        inputs = {name: torch.cat(values) for name, values in parts.items()}
        left = self.tokenizer.padding_side == "left"
        sequences = self._checked(Sequences(inputs, torch.tensor(lengths), self.padding, left))
        if examples.labels is None:
            return sequences, None
        return sequences, torch.cat(tags) if tagged else torch.tensor(examples.labels)[:, 0]

    def targets(self, texts: Sequence[str]) -> Sequences:
        """As an encoder-decoder is to write them."""
        limit = {"truncation": True, "max_length": self.length} if self.length < math.inf else {}
        ids = self.tokenizer(text_target=list(texts), **limit)["input_ids"]
        return self.of_ids(_end_to_end(ids), torch.tensor(list(map(len, ids))))

    def windows(self, lines: Sequence[str], where: str) -> Sequences:
        """Windows of `length` tokens that do not overlap. The last may be shorter. Each starts
        with the token that starts a text, if the tokenizer adds one."""
        parts = []
        for start in track(range(0, len(lines), _TEXTS_AT_ONCE), "tokenizing"):
            text = "".join(lines[start : start + _TEXTS_AT_ONCE])
            encoded = self.tokenizer([text], add_special_tokens=False, verbose=False)
            parts.append(_end_to_end(encoded["input_ids"]))
        added = self.tokenizer("a")["input_ids"][:1]
        first = _end_to_end([added if added == [self.tokenizer.bos_token_id] else []])
        cut = torch.cat(parts).split(int(self.length) - len(first)) if parts else ()
        # A window of one token has nothing to predict.
        windows = [torch.cat([first, ids]) for ids in cut if len(first) + len(ids) > 1]
        if not windows or not any(map(str.strip, lines)):
            raise InputError(f"{where} holds no text.")
        return self.of_ids(torch.cat(windows), torch.tensor([len(ids) for ids in windows]))

    def of_ids(self, ids: Tensor, lengths: Tensor) -> Sequences:
        """Sequences of these tokens, which lie end to end. All are attended to."""
        inputs = {name: torch.full_like(ids, name == "attention_mask") for name in self.padding}
        return self._checked(Sequences({**inputs, "input_ids": ids}, lengths, self.padding))

    def _checked(self, sequences: Sequences) -> Sequences:
        if (largest := int(sequences.inputs["input_ids"].max())) >= self.vocabulary:
            raise InputError(
                f"The tokenizer gives the id {largest} for "
                f"'{self.tokenizer.convert_ids_to_tokens(largest)}', and the model knows only "
                f"{self.vocabulary:,} tokens. They do not belong together."
            )
        return sequences


def _end_to_end(sequences: Sequence[Sequence[int]]) -> Tensor:
    return torch.tensor(list(chain.from_iterable(sequences)), dtype=torch.int32)


def _token_tags(encoded: Any, texts: Sequence[str], tags: Sequence[list[int]]) -> list[list[int]]:
    """A word's tag goes to its first token, as when taggers are trained."""
    if not encoded.is_fast:
        raise InputError("This tokenizer does not say where its tokens lie. Give --no-labels.")
    found = [[NO_TAG] * len(ids) for ids in encoded["input_ids"]]
    for row, (text, own) in enumerate(zip(texts, tags, strict=True)):
        for word, tag in zip(re.finditer(r"[^ ]+", text), own, strict=True):
            places = (encoded.char_to_token(row, index) for index in range(*word.span()))
            if tag >= 0 and (first := next((x for x in places if x is not None), None)) is not None:
                found[row][first] = tag
    return found
