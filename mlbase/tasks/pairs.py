"""Two texts in one row of token ids, such as a question and a passage."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlbase.batches import Batch
from mlbase.tasks.evidence import Evidence, InputPlace, Padding


@dataclass(frozen=True)
class Pairs:
    """The second text starts where the `types` leave 0, or else after the first `separator`."""

    ids: InputPlace
    padding: Padding | None
    types: InputPlace | None
    separator: int | None

    @classmethod
    def find(cls, evidence: Evidence) -> "Pairs | None":
        """None unless every sample holds two texts. The separator is the token that ends them."""
        types = evidence.argument_called("type_ids") or evidence.argument_called("segment")
        words = [x for x in evidence.lookups if x.place != types]
        if not words or evidence.has_time_first:
            return None
        ids = max(words, key=lambda x: x.vocabulary).place
        if types and not all(types.of(batch).any() for batch in evidence.sample):
            types = None
        pairs, ends = cls(ids, evidence.find_padding(), types, None), set()
        for batch in evidence.sample:
            last = pairs._real(batch).cumsum(1).argmax(1, keepdim=True)
            ends |= set(ids.of(batch).gather(1, last).flatten().tolist())
        pairs = cls(ids, pairs.padding, types, ends.pop() if len(ends) == 1 else None)
        seconds = torch.cat([pairs.texts(batch)[1].any(1).cpu() for batch in evidence.sample])
        # An empty passage here and there does not make them single texts.
        return pairs if seconds.double().mean() > 0.9 else None

    def texts(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The masks (N, T) of the first text and of the second, without separators or padding."""
        ids, real = self.ids.of(batch), self._real(batch)
        ends = torch.zeros_like(real) if self.separator is None else real & (ids == self.separator)
        later = (self.types.of(batch) if self.types else ends).cumsum(1) > 0
        return real & ~ends & ~later, real & ~ends & later

    def _real(self, batch: Batch) -> Tensor:
        ids = self.ids.of(batch)
        real = self.padding.real(batch) if self.padding else None
        fits = real is not None and real.shape == ids.shape
        return real if real is not None and fits else torch.ones_like(ids, dtype=torch.bool)
