"""The files of a model that generates: writing, opening, checking and timing them."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxscript import ir
from torch import Tensor, nn

from graphs.ir.generation.flow import NoCache
from graphs.ir.generation.step import HIDDEN, IDS, MASK, PAST, POSITIONS, SOURCE_MASK, CacheShape
from graphs.ir.generation.stepwise import Decoder, Generating, Named, Stepwise
from graphs.ir.module import ProgramModule
from graphs.ir.signature import Signature
from graphs.runtime import kit
from graphs.runtime.checking import Checker, Mismatch
from graphs.runtime.writing.conversion import convert, save
from graphs.runtime.writing.interface import Interface
from graphs.runtime.writing.merging import LATER_STEP, merge_steps, share_weights, take_any_width
from graphs.runtime.writing.refusing import refuse_unless
from mlbase.batches import Batch
from mlbase.devices import plain_torch
from mlbase.errors import InputError, explain
from mlbase.io import stamps
from mlbase.io.writing import staged
from mlbase.modules import clone, moved

DECODER_ONLY, ENCODER, DECODER = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"
SHARED = "shared.data"
GENERATING_FILES = (DECODER_ONLY, ENCODER, DECODER, SHARED)
_BATCH, _TOTAL = "batch_size", "total_sequence_length"
_TOKENS, _SOURCE = (_BATCH, "sequence_length"), (_BATCH, "encoder_sequence_length")
_AXES = {IDS: _TOKENS, POSITIONS: _TOKENS, HIDDEN: _SOURCE, SOURCE_MASK: _SOURCE}
_NUMPY_TYPES = {"tensor(int32)": np.int32, "tensor(int64)": np.int64, "tensor(bool)": np.bool_}


class GeneratingRuntime:
    """A folder's step and any encoder, open in ONNX Runtime, as `Runtime` opens one file."""

    def __init__(
        self, folder: Path, generating: Generating, threads: int = 1, *, exact: bool = False
    ) -> None:
        names = [DECODER, ENCODER] if (folder / ENCODER).exists() else [DECODER_ONLY]
        step, *encoders = (kit.open_session(folder / x, threads, exact=exact) for x in names)
        pasts = tuple(x.name for x in step.get_inputs() if x.name.startswith(PAST))
        self._generating, run = generating, _calling(step)
        self._clock = partial(kit.stopwatch_of, now=kit.clock_of(step))

        def advance(given: Named) -> Named:
            return run({**given, LATER_STEP: torch.tensor([given[pasts[0]].shape[2] > 0])})

        self.decoder = Decoder(
            advance, next(map(_calling, encoders), None), pasts, generating.cache
        )

    def run(self, batch: Batch) -> list[Tensor]:
        """The logits of the whole sequence."""
        return [self.decoder.at_once(self._generating.keywords(batch.to(torch.device("cpu"))))]

    def stopwatch(self, batch: Batch) -> kit.Stopwatch:
        inputs = self._generating.keywords(batch.to(torch.device("cpu")))
        return token_stopwatch(self.decoder, inputs, self._clock)

    def first_stopwatch(self, batch: Batch) -> kit.Stopwatch:
        """Of reading the prompt or the source, up to the first token."""
        inputs = self._generating.keywords(batch.to(torch.device("cpu")))
        if self.decoder.encoder:
            inputs["decoder_input_ids"] = inputs["decoder_input_ids"][:, :1]
        return self._clock(lambda: self.decoder.at_once(inputs), len(batch))

    @staticmethod
    def layers_in(folder: Path) -> int:
        """Those with a cache, in a model with no encoder."""
        inputs = ir.load(folder / DECODER_ONLY).graph.inputs
        return sum(str(x.name).endswith(".key") for x in inputs)

    @classmethod
    @plain_torch()
    def write(
        cls,
        model: nn.Module,
        signature: Signature,
        generating: Generating,
        folder: Path,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """The files take their names once they generate as the module does."""
        network = moved(clone(model, share_tensors=True), torch.device("cpu"))
        stepwise, name = Stepwise.of(network, signature, generating), type(model).__name__
        step = _exported(stepwise.step, name, (_BATCH, _TOTAL), metadata)
        _name_caches(step.graph, generating.cache)
        if stepwise.conditions:
            refuse_unless(step, stepwise.conditions, outputs=1)
        files = {DECODER_ONLY: step}
        if stepwise.encoder:
            merge_steps(step.graph)
            files = {ENCODER: _exported(stepwise.encoder, name, _TOKENS, metadata), DECODER: step}
        if generating.loaders_width not in (None, generating.cache.width):
            take_any_width(step.graph)
        with staged(folder) as scratch:
            if stepwise.encoder and (shared := share_weights(list(files.values()), SHARED)):
                (scratch / SHARED).write_bytes(shared)
            for file, exported in files.items():
                save(exported, scratch / file)
            for path in scratch.iterdir():
                (stamps.ONNX if path.name in files else stamps.TRAILER).put_on(path)
            try:
                opened = cls(scratch, generating, torch.get_num_threads(), exact=True)
                _check(stepwise, opened.decoder, network)
            except Exception as error:  # The runtime's errors share no base class.
                reason = error if isinstance(error, Mismatch) else explain(error)
                raise InputError(f"The files of {name} are not written: {reason}.") from error


def check_generates(stepwise: Stepwise) -> None:
    """With no export: raise `NoCache` unless the step gives what the whole module does."""
    stepwise.conditions  # noqa: B018
    try:
        _check(stepwise, stepwise.decoder, stepwise.whole)
    except Mismatch as error:
        raise NoCache(f"it mixes tokens by more than attention. Step by step, {error}") from error


def token_stopwatch(
    decoder: Decoder, inputs: Named, clock: Callable[..., kit.Stopwatch] = kit.stopwatch_of
) -> kit.Stopwatch:
    """Of the last of the decoder's tokens, with the others in the cache."""
    ids = decoder.tokens(inputs)[0]
    with torch.no_grad():
        state = decoder.advance(decoder.start(inputs), ids[:, : max(1, ids.shape[1] - 1)])[1]
    return clock(lambda: decoder.advance(state, ids[:, -1:]), len(ids))


@torch.no_grad()
def _check(stepwise: Stepwise, decoder: Decoder, network: nn.Module) -> None:
    def run(batch: Batch) -> list[Tensor]:
        return [decoder.step_by_step(stepwise.generating.keywords(batch))]

    batch = stepwise.to_check_on()
    network = network if isinstance(network, ProgramModule) else clone(network).float().eval()
    if not Checker(run, ["logits"], network, None, [stepwise.logits]).compare(batch):
        raise Mismatch(batch, "the module refuses a longer sequence than it was calibrated on")


def _exported(
    module: ProgramModule, name: str, mask_axes: tuple[str, ...], metadata: Mapping[str, str] | None
) -> ir.Model:
    signature = module.program.signature
    pasts = dict.fromkeys(signature.example.kwargs, (_BATCH, "", "past_sequence_length"))
    axes = {key: x for key, x in pasts.items() if key.startswith(PAST)} | _AXES | {MASK: mask_axes}
    # torch warns of each axis that shares its name with another.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        exported = convert(module, replace(signature, conditions=()), name)[0]
    (interface := Interface(metadata or {}, axes=axes)).name_axes(exported)
    exported.metadata_props.update(interface.metadata)
    return exported


def _name_caches(graph: ir.Graph, cache: CacheShape) -> None:
    """A cache may have room for tokens to come, so no formula gives its length."""
    for value in graph.outputs[1:]:
        value.shape = ir.Shape([_BATCH, cache.heads, _TOTAL, cache.width])


def _calling(session: Any) -> Callable[[Named], Named]:
    kinds = {x.name: _NUMPY_TYPES.get(x.type, np.float32) for x in session.get_inputs()}
    names = [x.name for x in session.get_outputs()]

    def call(given: Named) -> Named:
        feed: dict[str, Any] = {
            name: np.asarray(given[name].numpy(), kind) for name, kind in kinds.items()
        }
        return dict(zip(names, map(torch.from_numpy, session.run(None, feed)), strict=True))

    return call
