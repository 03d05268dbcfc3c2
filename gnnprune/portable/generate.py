"""`generate` for a quantized network, which is no longer of the model's own class."""

from collections.abc import Mapping
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from gnnprune.data.libraries import hf_library
from gnnprune.portable.blueprint import Blueprint
from gnnprune.zoo.companions import generating_of
from graphs.ir.generation.step import HIDDEN
from graphs.ir.generation.stepwise import Stepwise
from graphs.ir.module import ProgramModule
from mlbase.modules import device_of


def with_generate(network: nn.Module, stock: Mapping[str, Any] | None) -> None:
    """In place, if the `stock` model that it was made from generates."""
    if isinstance(network, ProgramModule) and stock and stock["generation"] is not None:
        vars(network)["generate"] = partial(_generate, network, stock)


@torch.no_grad()
def _generate(network: ProgramModule, stock: Mapping[str, Any], *args: Any, **options: Any) -> Any:
    """The model's own `generate`, on an instance with no weights whose forward is the network's.
    Each token runs the whole sequence, so every way of searching works."""
    model: Any = Blueprint.from_json({**stock, "implementations": {}}).skeleton()
    decoder = Stepwise(network, generating := generating_of(model)).decoder
    outputs, device = hf_library("transformers").modeling_outputs, device_of(network)

    def given(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
        if "attention_mask" not in tensors and "input_ids" in tensors:
            tensors["attention_mask"] = torch.ones_like(tensors["input_ids"])
        return tensors

    def encode(*first: Tensor, **inputs: Any) -> Any:
        inputs |= dict(zip([generating.first_input], first, strict=False))
        return outputs.BaseModelOutput(last_hidden_state=decoder.encode(given(inputs)))

    def forward(*_: Any, encoder_outputs: Any = None, **inputs: Any) -> Any:
        hidden = {HIDDEN: encoder_outputs[0]} if encoder_outputs is not None else {}
        kind = outputs.Seq2SeqLMOutput if decoder.encoder else outputs.CausalLMOutputWithPast
        return kind(logits=decoder.at_once(hidden | given(inputs)))

    if decoder.encoder:
        model.get_encoder().forward = wraps(model.get_encoder().forward)(encode)
    model.forward = wraps(model.forward)(forward)
    model.__class__ = type(type(model).__name__, (type(model),), {"device": device})
    return model.generate(*args, **options | {"use_cache": False})
