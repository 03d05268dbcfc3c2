"""Giving an encoder-decoder its decoder's input."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mlbase.batches import Batch
from mlbase.errors import InputError
from mlbase.modules import unwrapped


@dataclass(frozen=True)
class DecoderInputs:
    """An encoder-decoder makes its decoder's input from the labels, which it no longer gets: the
    `start` token and then all labels but the last, with `filler` for those that are ignored."""

    start: int | None
    filler: int

    @classmethod
    def of(cls, model: Any) -> "DecoderInputs | None":
        config = getattr(model := unwrapped(model), "config", None)
        generates = getattr(model, "can_generate", bool)()
        if not (generates and getattr(config, "is_encoder_decoder", False)):
            return None

        def token(name: str) -> Any:
            owners = (config, model.generation_config, getattr(config, "decoder", None))
            return next((x for own in owners if (x := getattr(own, name, None)) is not None), None)

        start, filler = token("decoder_start_token_id"), token("pad_token_id") or 0
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            # Some start with the target's last token, which names its language.
            probe = torch.tensor([[filler + 1, filler + 2], [filler + 1, filler + 3]])
            firsts = model.prepare_decoder_input_ids_from_labels(labels=probe)[:, 0].unique()
            start = int(firsts) if len(firsts) == 1 else None
        elif start is None:
            return None
        return cls(start, filler)

    def completed(self, batch: Batch) -> Batch:
        if len(batch.args) > 2 or {"decoder_input_ids", "decoder_inputs_embeds"} & {*batch.kwargs}:
            return batch
        if not (isinstance(labels := batch.target, Tensor) and labels.ndim == 2):
            raise InputError(
                "An encoder-decoder needs the target's tokens in each batch, as `labels` (N, T). "
                "Without targets, give the tokens that the model generates."
            )
        labels = labels.masked_fill(labels < 0, self.filler)
        if self.start is None:
            first = labels.gather(1, (labels != self.filler).sum(1, keepdim=True).clamp_min(1) - 1)
        else:
            first = torch.full_like(labels[:, :1], self.start)
        shifted = torch.cat([first, labels[:, :-1]], 1)
        return replace(batch, kwargs=batch.kwargs | {"decoder_input_ids": shifted})
