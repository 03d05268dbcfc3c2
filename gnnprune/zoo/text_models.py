"""What a Hugging Face model of text asks of its data, found by running it on a few tokens."""

import inspect
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gnnprune.data.sources import class_names
from gnnprune.data.text.batches import TextBatches
from gnnprune.data.text.opening import TextUse
from gnnprune.data.text.tokenizing import Tokenizing
from gnnprune.settings.common import DEFAULT_WINDOW, Common
from gnnprune.zoo.companions import Companions, longest_of
from gnnprune.zoo.hub import HubModel
from mlbase.batches import Batch, float_outputs
from mlbase.data.decoder_inputs import DecoderInputs
from mlbase.errors import InputError
from mlbase.tasks.evidence import run_or_explain
from mlbase.tasks.finding import find_task
from mlbase.tasks.kinds.classification import Classification, Tokens
from mlbase.tasks.kinds.embedding import Embedding
from mlbase.tasks.kinds.language import LanguageModel
from mlbase.tasks.published import Pooling, pooling_of

_PROBE = "The quick brown fox jumps over the lazy dog."


def text_use(
    name: str, model: nn.Module, tokenizer: Any, companions: Companions, settings: Common
) -> TextUse:
    tokenizing = _tokenizing(name, model, tokenizer, settings.max_length, companions.max_length)
    cut = {"truncation": True, "max_length": min(tokenizing.length, DEFAULT_WINDOW)}
    ids = torch.tensor(tokenizer(_PROBE, **cut)["input_ids"])
    probe = _batch_of(model, tokenizing, ids.expand(2, -1))
    task = find_task(model, [probe], settings.task)
    output = run_or_explain(model, probe)
    if isinstance(task, Embedding) and companions.pools:
        with tempfile.TemporaryDirectory() as folder:
            companions.write(Path(folder))
            task = replace(task, vectors=((0, pooling_of(folder) or Pooling()),))
    if isinstance(task, LanguageModel) and not settings.max_length:
        tokenizing = replace(tokenizing, length=min(tokenizing.length, DEFAULT_WINDOW))

    # The scores of a model that fills masks are for its vocabulary, and not for classes.
    count = task.logits(output).shape[-1] if isinstance(task, Classification | Tokens) else 0
    labels = getattr(getattr(model, "config", None), "id2label", None) or {
        n: n for n in range(count)
    }
    own = tuple(str(label) for _, label in sorted(labels.items()))
    classes = (class_names(settings.classes) or own) if count == len(own) else ()
    if settings.classes and len(classes) != len(own):
        has = f"has {count} classes" if classes else "gives no classes"
        raise InputError(f"--classes must name each class of the model, and {name} {has}.")
    per_token = sum(x.shape[2] for x in float_outputs(output) if x.ndim == 3)
    one_score = float_outputs(output)[0].shape[1:] in ((), (1,))
    encoded = companions.as_encoded if companions.pools else None
    return TextUse(
        task, tokenizing, classes, max(1, per_token), one_score, encoded, DecoderInputs.of(model)
    )


def random_text(hub: HubModel, model: nn.Module, samples: int, shape: tuple[int, ...]) -> Batch:
    """Tokens drawn with torch's seed."""
    tokenizing = _tokenizing(hub.name, model, hub.tokenizer())
    if len(shape) != 1 or shape[0] > tokenizing.length:
        raise InputError(
            f"{hub.name} reads text, so --input-shape is one number: its tokens, at most "
            f"{tokenizing.length}."
        )
    return _batch_of(model, tokenizing, torch.randint(tokenizing.vocabulary, (samples, *shape)))


def _batch_of(model: nn.Module, tokenizing: Tokenizing, ids: torch.Tensor) -> Batch:
    """An encoder-decoder gets them as its target too."""
    rows, decoder = torch.arange(len(ids)), DecoderInputs.of(model)
    sequences = tokenizing.of_ids(ids.flatten(), torch.full_like(rows, ids.shape[1]))
    batch = TextBatches(sequences, None, rows).batch(rows)
    return decoder.completed(replace(batch, target=ids.clone())) if decoder else batch


def _tokenizing(
    name: str,
    model: nn.Module,
    tokenizer: Any,
    max_length: int | None = None,
    usual_length: int | None = None,
) -> Tokenizing:
    config = getattr(model, "config", None)
    config = getattr(config, "get_text_config", lambda: config)()
    limit = (
        longest_of(lambda key: getattr(config, key, None), tokenizer.model_max_length) or math.inf
    )
    if max_length and max_length > limit:
        raise InputError(f"--max-length {max_length} is more than the {limit} of {name}.")
    vocabulary = getattr(config, "vocab_size", len(tokenizer))

    # A decoder that classifies finds the end of a text by the config's id. Others read the mask.
    ids = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, 0)
    values = {
        "input_ids": next(x for x in ids if x is not None and 0 <= x < vocabulary),
        "token_type_ids": tokenizer.pad_token_type_id,
    }
    # The inputs are the tokenizer's, so that its output can be fed to a result as it is.
    taken = inspect.signature(model.forward).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in taken.values())
    padding = {x: values.get(x, 0) for x in tokenizer(_PROBE) if takes_any or x in taken}
    if "input_ids" not in padding:
        raise InputError(f"The forward of {name} does not take input_ids, which a tokenizer gives.")
    return Tokenizing(
        tokenizer, padding, vocabulary, max_length or min(usual_length or limit, limit)
    )
