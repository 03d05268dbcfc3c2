"""What a Hugging Face model of text asks of its data, found by running it on a few tokens."""

import inspect
import math
from dataclasses import replace

import torch
from torch import nn

from gnnprune.data.sources import class_names
from gnnprune.data.text.batches import TextBatches
from gnnprune.data.text.opening import TextUse
from gnnprune.data.text.tokenizing import Tokenizing
from gnnprune.settings.common import DEFAULT_WINDOW, Common
from gnnprune.zoo.hub import HubModel
from mlbase.batches import Batch, float_outputs
from mlbase.errors import InputError
from mlbase.tasks.evidence import run_or_explain
from mlbase.tasks.finding import find_task
from mlbase.tasks.kinds.classification import Classification, Tokens
from mlbase.tasks.kinds.language import LanguageModel

_PROBE = "The quick brown fox jumps over the lazy dog."
# Tokenizers state a huge length to say that they know of none.
_NO_LIMIT = 10**9


def text_use(hub: HubModel, model: nn.Module, settings: Common) -> TextUse:
    tokenizing = _tokenizing(hub, model, settings.max_length)
    cut = {"truncation": True, "max_length": min(tokenizing.length, DEFAULT_WINDOW)}
    ids = torch.tensor(tokenizing.tokenizer(_PROBE, **cut)["input_ids"])
    probe = _batch_of(tokenizing, ids.expand(2, -1))
    task = find_task(model, [probe], settings.task)
    output = run_or_explain(model, probe)
    if isinstance(task, LanguageModel) and not settings.max_length:
        tokenizing = replace(tokenizing, length=min(tokenizing.length, DEFAULT_WINDOW))

    # The scores of a model that fills masks are for its vocabulary, and not for classes.
    count = task.logits(output).shape[-1] if isinstance(task, Classification | Tokens) else 0
    classes = (class_names(settings.classes) or hub.classes) if count == len(hub.classes) else ()
    if settings.classes and len(classes) != len(hub.classes):
        has = f"has {count} classes" if classes else "gives no classes"
        raise InputError(f"--classes must name each class of the model, and {hub.name} {has}.")
    per_token = sum(x.shape[2] for x in float_outputs(output) if x.ndim == 3)
    one_score = float_outputs(output)[0].shape[1:] in ((), (1,))
    return TextUse(task, tokenizing, classes, max(1, per_token), one_score)


def random_text(hub: HubModel, model: nn.Module, samples: int, shape: tuple[int, ...]) -> Batch:
    """Tokens drawn with torch's seed."""
    tokenizing = _tokenizing(hub, model, None)
    if len(shape) != 1 or shape[0] > tokenizing.length:
        raise InputError(
            f"{hub.name} reads text, so --input-shape is one number: its tokens, at most "
            f"{tokenizing.length}."
        )
    return _batch_of(tokenizing, torch.randint(tokenizing.vocabulary, (samples, *shape)))


def _batch_of(tokenizing: Tokenizing, ids: torch.Tensor) -> Batch:
    rows = torch.arange(len(ids))
    sequences = tokenizing.of_ids(ids.flatten(), torch.full_like(rows, ids.shape[1]))
    return TextBatches(sequences, None, rows).batch(rows)


def _tokenizing(hub: HubModel, model: nn.Module, max_length: int | None) -> Tokenizing:
    tokenizer, config = hub.tokenizer(), hub.config.get_text_config()
    stated = (tokenizer.model_max_length, getattr(config, "max_position_embeddings", None))
    limit = min((int(x) for x in stated if x and 0 < x < _NO_LIMIT), default=math.inf)
    if max_length and max_length > limit:
        raise InputError(f"--max-length {max_length} is more than the {limit} of {hub.name}.")

    # A decoder that classifies finds the end of a text by the config's id. Others read the mask.
    ids = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, 0)
    values = {
        "input_ids": next(x for x in ids if x is not None and 0 <= x < config.vocab_size),
        "token_type_ids": tokenizer.pad_token_type_id,
    }
    # The inputs are the tokenizer's, so that its output can be fed to a result as it is.
    taken = inspect.signature(model.forward).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in taken.values())
    padding = {x: values.get(x, 0) for x in tokenizer(_PROBE) if takes_any or x in taken}
    return Tokenizing(tokenizer, padding, config.vocab_size, max_length or limit)
