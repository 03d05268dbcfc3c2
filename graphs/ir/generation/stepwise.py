"""A module that generates, as an encoder and a step, and running those token by token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graphs.ir.generation.flow import Flow, NoCache
from graphs.ir.generation.step import (
    HIDDEN,
    IDS,
    MASK,
    PAST,
    POSITIONS,
    PRESENT,
    SOURCE_MASK,
    CacheShape,
    StepWriter,
    encoder_of,
)
from graphs.ir.module import ProgramModule
from graphs.ir.program import Ref
from graphs.ir.signature import Condition, Signature
from graphs.ir.tracing.agreement import lifelike
from graphs.ir.tracing.capture import NotCapturable
from graphs.ir.tracing.free_axes import capture_freely
from mlbase.batches import Batch
from mlbase.modules import working_copy

Named = Mapping[str, Tensor]
_CHECKED_STEPS, _CHECKED_PADDING, _BEYOND_CALIBRATION = 3, 2, 8


@dataclass(frozen=True)
class Generating:
    """What a config states: the `cache`, the `longest` sequence, and the keyword of the first
    argument. A loader makes an empty cache of the `loaders_width`, which may be a wrong one."""

    cache: CacheShape
    longest: int
    first_input: str = IDS
    loaders_width: int | None = None

    def keywords(self, batch: Batch) -> dict[str, Tensor]:
        """The batch's tensors, by name."""
        named = dict(zip((self.first_input, MASK), batch.args, strict=False)) | batch.kwargs
        tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
        if len(tensors) != len(batch.inputs):
            raise NoCache("its inputs are not plain tensors under their keywords")
        return tensors


@dataclass(frozen=True)
class Decoder:
    """Calls a `step`, and any `encoder`, whether they are modules or files. Each is given all that
    it could need, by name, and takes what it does."""

    step: Callable[[Named], Named]
    encoder: Callable[[Named], Named] | None
    pasts: tuple[str, ...]
    cache: CacheShape

    def start(self, inputs: Named) -> dict[str, Tensor]:
        """The state before any token, from the model's own keywords."""
        first = next(iter(inputs.values()))
        shape = (len(first), self.cache.heads, 0, self.cache.width)
        state = dict.fromkeys(self.pasts, torch.zeros(shape, device=first.device))
        if self.encoder:
            state[HIDDEN] = inputs[HIDDEN] if HIDDEN in inputs else self.encode(inputs)
            ones = torch.ones(state[HIDDEN].shape[:2], dtype=torch.long, device=first.device)
            state[SOURCE_MASK] = inputs.get(MASK, ones)
        return state

    def encode(self, inputs: Named) -> Tensor:
        assert self.encoder
        return self.encoder(inputs)["last_hidden_state"]

    def advance(
        self, state: Named, ids: Tensor, mask: Tensor | None = None, positions: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits for the new `ids` (N, S), and the next state. The `mask` is of all tokens."""
        old, new = state[self.pasts[0]].shape[2], ids.shape[1]
        mask = ids.new_ones(len(ids), old + new) if mask is None else mask
        places = torch.arange(old, old + new, device=ids.device).expand(len(ids), -1)
        given = {IDS: ids, MASK: mask, POSITIONS: places if positions is None else positions}
        outputs = self.step({**state, **{name: x.long() for name, x in given.items()}})
        # The source's keys and values come only with the first step.
        kept = {
            n.replace(PRESENT, PAST): x for n, x in outputs.items() if n != "logits" and x.numel()
        }
        return outputs["logits"], {**state, **kept}

    def tokens(self, inputs: Named) -> tuple[Tensor, Tensor | None]:
        """The decoder's ids and mask."""
        return (
            (inputs["decoder_input_ids"], None) if self.encoder else (inputs[IDS], inputs.get(MASK))
        )

    def at_once(self, inputs: Named) -> Tensor:
        """The logits (N, T, V) of the whole sequence, in one step."""
        return self.advance(self.start(inputs), *self.tokens(inputs), inputs.get(POSITIONS))[0]

    def step_by_step(self, inputs: Named) -> Tensor:
        """The same for two unpadded samples, from a prompt and then single tokens. Where a mask can
        say so, the first sample is padded on the left, and the second goes on for longer."""
        ids, state = self.tokens(inputs)[0], self.start(inputs)
        length, shift = ids.shape[1], 0 if self.encoder else _CHECKED_PADDING
        ids = torch.stack([F.pad(ids[0], (shift, 0)), F.pad(ids[1], (0, shift))])
        mask = torch.ones_like(ids)
        mask[0, :shift] = 0
        positions, start, found = (mask.cumsum(1) - 1).clamp_min(0), 0, []
        for stop in range(max(1, length - _CHECKED_STEPS), length + shift + 1):
            new = slice(start, start := stop)
            logits, state = self.advance(state, ids[:, new], mask[:, :stop], positions[:, new])
            found.append(logits)
        first, second = torch.cat(found, 1)
        return torch.stack([first[shift:], second[:length]])


@dataclass(frozen=True, eq=False)
class Stepwise:
    """The `whole` module, whose operators and tensors its `step` and `encoder` share."""

    whole: ProgramModule
    generating: Generating

    @classmethod
    def of(cls, model: nn.Module, signature: Signature, generating: Generating) -> "Stepwise":
        if isinstance(model, ProgramModule):
            return cls(model, generating)
        network = working_copy(model).requires_grad_(False)
        try:
            signature = replace(signature, example=lifelike(network, signature.example))
            return cls(ProgramModule(capture_freely(network, signature)), generating)
        except NotCapturable as error:
            raise NoCache(str(error).rstrip(".")) from error

    @cached_property
    def flow(self) -> Flow:
        program = self.whole.program
        signature = replace(
            program.signature, example=lifelike(self.whole, program.signature.example)
        )
        keywords = self.generating.keywords(signature.example)
        flow = Flow(
            replace(program, signature=signature), dict(zip(keywords, program.inputs, strict=True))
        )
        if not flow.decoders(IDS):
            raise NoCache(f"its batches have no {IDS}")
        return flow

    @cached_property
    def conditions(self) -> list[Condition]:
        """Those of the whole program that a long text would break, as tests of the step's mask."""
        flow, signature = self.flow, self.flow.program.signature
        shapes = [
            [*x.shape] if flow.is_source(keyword) else [len(x), self.generating.longest]
            for keyword, x in zip(flow.inputs, signature.example.inputs, strict=True)
        ]
        unmet = [x for x in signature.conditions if not x.holds(shapes)]
        if unmet and flow.has_encoder:
            raise NoCache(f"its forward changes unless {unmet[0].spelled(list(flow.inputs))}")
        return [x.of_input(1) for x in unmet]

    @cached_property
    def logits(self) -> int:
        """Their place among the module's outputs."""
        names = [x.name for x in self.flow.program.outputs if isinstance(x, Ref)]
        return next(i for i, name in enumerate(names) if len(self.flow.shapes[name]) == 3)

    @cached_property
    def step(self) -> ProgramModule:
        outputs = [x for x in self.flow.program.outputs if isinstance(x, Ref)]
        writer = StepWriter(self.flow, self.generating.cache)
        return self.whole.running(writer.write(outputs[self.logits]))

    @cached_property
    def encoder(self) -> ProgramModule | None:
        return self.whole.running(encoder_of(self.flow)) if self.flow.has_encoder else None

    @property
    def decoder(self) -> Decoder:
        def calling(module: ProgramModule) -> Callable[[Named], Named]:
            names = list(module.program.signature.example.kwargs)
            return lambda given: module(**{name: given[name] for name in names})

        pasts = tuple(x for x in self.step.program.inputs if x.startswith(PAST))
        encoder = calling(self.encoder) if self.encoder else None
        return Decoder(calling(self.step), encoder, pasts, self.generating.cache)

    def to_check_on(self) -> Batch:
        """Two samples with no padding among the decoder's tokens, of which there are more than the
        calibration had."""
        flow, example = self.flow, self.flow.program.signature.example
        ids = example.inputs[flow.program.inputs.index(str(flow.decoders(IDS)))]
        length = min(ids.shape[1] + _BEYOND_CALIBRATION, self.generating.longest - _CHECKED_PADDING)
        batch = flow.resized(2, length).map(torch.clone)
        inputs = dict(zip(flow.program.inputs, batch.inputs, strict=True))
        real = inputs.get(str(flow.decoders(MASK)), torch.ones(1))
        real.fill_(1)
        # A saved example holds one token, and a text of only that would hide a wrong position.
        known = ids.flatten() if len(ids.unique()) > 2 else torch.arange(2, 8).to(ids)
        inputs[str(flow.decoders(IDS))].copy_(
            known[torch.arange(2 * length) % len(known)].view(2, -1)
        )
        inputs.get(str(flow.decoders(POSITIONS)), torch.ones(length)).copy_(torch.arange(length))
        return batch
