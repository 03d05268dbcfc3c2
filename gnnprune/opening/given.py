"""What a caller has, as a module and batches: a model's name or folder, a sentence encoder, plain
texts, or a folder of images."""

import copy
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from gnnprune.data.text.in_memory import as_texts, tables_of
from gnnprune.data.text.opening import open_texts
from gnnprune.opening.inputs import with_images
from gnnprune.pipeline.quality import QualityRequest
from gnnprune.pipeline.sample import Sample, calibration_size, enough
from gnnprune.results.networks import Pruned, Result, float_module
from gnnprune.results.saved import Origin
from gnnprune.settings.common import Common, hub_id
from gnnprune.zoo.catalog import (
    Architecture,
    canonical_network,
    find_architecture,
    from_hub,
    network_named,
)
from gnnprune.zoo.companions import TOKENIZER, Companions
from gnnprune.zoo.hub import HubModel
from gnnprune.zoo.text_models import text_use
from mlbase.batches import Unpack
from mlbase.errors import InputError
from mlbase.modules import working_copy
from mlbase.quality.meter import Validation
from mlbase.tasks.kinds.embedding import Embedding
from mlbase.tasks.task import Task
from pruning.core.set_aside import SET_ASIDE


@dataclass(frozen=True)
class Given:
    """The module and its batches, and the caller's `task`."""

    model: nn.Module
    data: Iterable[Any]
    validation: Iterable[Any] | None
    origin: Origin
    task: str | Task | None
    text_task: Task | None = None
    """What the model alone shows of a task for text."""

    def draw(
        self,
        request: QualityRequest,
        calibration: int,
        unpack: Unpack | None,
        seed: int,
        spare: int = SET_ASIDE,
    ) -> tuple[Sample, Validation]:
        # A sentence encoder's pooling may be known only from the files that it came with.
        task = self.task or (self.text_task if isinstance(self.text_task, Embedding) else None)
        return request.draw(
            self.model,
            self.data,
            calibration_size(calibration, self.text_task, self.data),
            task=task,
            unpack=unpack,
            seed=seed,
            spare=enough(spare, self.text_task, self.data),
        )


def open_given(
    source: Any,
    data: Any,
    validation: Any,
    tokenizer: Any,
    task: str | Task | None,
    *,
    unpacks: bool,
) -> Given:
    """Data that the caller `unpacks` is batches, whatever it holds."""

    def looked_at(x: Any) -> tuple[Any, bool]:
        """A generator is not touched for a module that could not read text."""
        is_idle = isinstance(x, Iterator) and tokenizer is None and _is_plain(source)
        return (x, False) if unpacks or is_idle else as_texts(x)

    (data, is_raw), (validation, is_raw_too) = looked_at(data), looked_at(validation)
    model, origin, architecture = _opened(source, tokenizer, reads_raw=is_raw or is_raw_too)
    if not (is_raw or is_raw_too):
        return Given(model, data, validation, origin, task)
    settings = Common(type(model).__name__, task=task if isinstance(task, str) else None)
    companions = (origin.companions or Companions()).fetched()
    # What is tried on the model must not change it.
    trial = working_copy(source.original if isinstance(source, Pruned) else model)
    if companions.first_input == "pixel_values" or (architecture and not architecture.hub):
        held = replace(architecture or _architecture_of(trial), build=lambda _: trial)

        def images(folder: Any) -> tuple[Any, Origin]:
            if not isinstance(folder, str | os.PathLike):
                raise InputError(f"{held.name} reads images, and the data is text.")
            found = with_images(held, None, replace(settings, data=os.fspath(folder)))
            known = replace(found.origin, companions=origin.companions)
            return found.train.joined(found.test), known

        data, origin = images(data) if is_raw else (data, origin)
        validation = images(validation)[0] if is_raw_too else validation
        return Given(model, data, validation, origin, task)
    # A call leaves its settings in a tokenizer.
    tokenizer = companions.tokenizer() if tokenizer is None else copy.deepcopy(tokenizer)
    use = text_use(str(settings.net), trial, tokenizer, companions, settings)

    def splits(texts: Any, where: str) -> Any:
        tables = tables_of(texts, where, use.classes)
        return open_texts(replace(settings, data=where), use, tables, whole=True)

    data = splits(data, "data").train.for_training() if is_raw else data
    validation = splits(validation, "validation").test.in_runs() if is_raw_too else validation
    return Given(model, data, validation, replace(origin, companions=companions), task, use.task)


def _opened(
    source: Any, tokenizer: Any, *, reads_raw: bool
) -> tuple[nn.Module, Origin, Architecture | None]:
    if isinstance(source, str | os.PathLike):
        name = canonical_network(network_named(os.fspath(source)))
        stock = hub_id(name)
        architecture = from_hub(HubModel.find(stock)) if stock else find_architecture(name)
        if architecture.fetch is None:
            raise InputError(f"{name} has no published weights. Build it, and pass the module.")
        model = architecture.fetch().eval()
        companions = Companions.of(model, tokenizer, stock or "")
        return model, Origin(companions=companions and companions.fetched()), architecture
    if _is_wrapper(source) and (reads_raw or not isinstance(source, nn.Module)):
        model, companions = _unwrapped(source, tokenizer)
        return model, Origin(companions=companions), None
    model = float_module(source)
    origin = source.origin if isinstance(source, Result) else Origin()
    companions = origin.companions or Companions.of(model, tokenizer)
    if origin.companions and tokenizer is not None:
        companions = origin.companions.with_tokenizer(tokenizer)
    return model, replace(origin, companions=companions), None


def _is_wrapper(source: Any) -> bool:
    return any(x.__module__.startswith("sentence_transformers.") for x in type(source).__mro__)


def _is_plain(source: Any) -> bool:
    if isinstance(source, Result):
        return source.origin.companions is None
    return isinstance(source, nn.Module) and not (hasattr(source, "config") or _is_wrapper(source))


def _unwrapped(wrapper: Any, tokenizer: Any) -> tuple[nn.Module, Companions | None]:
    """The network inside a SentenceTransformer or a CrossEncoder. What they save holds their
    length, prompts and pooling as they are now."""
    inner = [x for x in wrapper.modules() if hasattr(getattr(x, "config", None), "to_diff_dict")]
    networks = [x for x in inner if type(x).__module__.startswith("transformers")]
    if not networks or sum(x.numel() for x in networks[0].parameters()) < max(
        sum(x.numel() for x in other.parameters()) for other in networks
    ):
        raise InputError(
            f"This {type(wrapper).__name__} does not hold one network of transformers in PyTorch. "
            'Load it with backend="torch".'
        )
    with tempfile.TemporaryDirectory() as folder:
        wrapper.save(folder, create_model_card=False)
        hub = HubModel.find(folder)
        model = hub.fetch().to(next(networks[0].parameters()).device)
        companions = Companions.of(model, tokenizer, folder)
    assert companions
    if TOKENIZER not in companions.files:
        raise InputError(f"This {type(wrapper).__name__} has no tokenizer, so it reads no text.")
    name = networks[0].config.name_or_path
    is_local = Path(name).is_absolute() or Path(name).exists()
    return model, replace(companions, hub_id="" if is_local else name)


def _architecture_of(model: Any) -> Architecture:
    if not model.config.name_or_path:
        raise InputError("The data is a folder, and the model came with no image processor.")
    return from_hub(HubModel(model.config.name_or_path, model.config, type(model)))
