"""Checking a cut on the user's real code against the gated network."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from energy.real_macs import NoFastPaths
from graphs.channels.coupling import Coupling, survivors
from graphs.ir.program import Program
from graphs.ir.runner import run
from graphs.ir.tracing.limits.state import find_state
from graphs.ir.tracing.parts import as_captured
from mlbase.batches import Batch, float_outputs
from mlbase.devices import full_float32, seeded
from mlbase.errors import InputError, explain
from mlbase.modules import clone, device_of, feed_copy
from pruning.core.edits import applied
from pruning.methods.channels.edits import RemoveChannels

# A literal view(-1, n) can turn one batch size into another, so a single size proves little.
_BATCH_SIZES = (2, 3)
_TOLERANCE = 1e-3
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "dropout", "feature_dropout")


@dataclass(frozen=True, eq=False)
class Verifier:
    """`example` is a batch for the program, and `whole_example` one for the model itself."""

    model: nn.Module
    program: Program
    example: Batch
    whole_example: Batch

    @torch.no_grad()
    def mismatch(self, smaller: nn.Module, program: Program) -> str | None:
        """How an edited module differs from the `program` that simulates it, or else None."""
        for size in _BATCH_SIZES[: 1 if program.fixed_batch else None]:
            batch = self.example.resized(size).to(device_of(smaller))
            try:
                with _exact(program):
                    stand_in = as_captured(clone(smaller, share_tensors=True), program.parts)
                    actual = float_outputs(feed_copy(stand_in, batch))
            except Exception as error:  # The user's forward may raise anything.
                return explain(error)
            with _exact(program):
                expected = float_outputs(run(program, batch))
            if [x.shape for x in actual] != [x.shape for x in expected]:
                return "the outputs change shape"
            for new, old in zip(actual, expected, strict=True):
                new, old = new.nan_to_num(0, 0, 0), old.nan_to_num(0, 0, 0)
                if (new - old).norm() > _TOLERANCE * old.norm():
                    return "the outputs differ from the gated network's"
        failures = (self.failure(smaller, training) for training in self._uncaptured_modes)
        return next(filter(None, failures), None)

    def breaks_training(self, changed: nn.Module) -> bool:
        """Whether it fails in train mode, where the original does not."""
        return bool(self.failure(changed, True)) and not self.failure(self.model, True)

    def find_faults(self, coupling: Coupling, kept: Tensor) -> list[tuple[Tensor, str]]:
        """The families of sets whose part in this cut breaks the module, by bisection, and how."""
        accepted = torch.ones_like(kept)
        faults: list[tuple[Tensor, str]] = []

        def attempt(families: list[Tensor]) -> None:
            trial, sets = accepted.clone(), torch.cat(families)
            trial[sets] = kept[sets]
            if (problem := self._try(coupling, trial)) is None:
                accepted.copy_(trial)
            elif len(families) == 1:
                faults.append((sets, problem))
            else:
                attempt(families[: len(families) // 2])
                attempt(families[len(families) // 2 :])

        families = [sets for sets in coupling.families if not kept[sets].all()]
        if families and self._try(coupling, kept):
            if problem := self._try(coupling, accepted):
                name = type(self.model).__name__
                raise InputError(
                    f"{name} differs from its own capture, with nothing cut: {problem}"
                )
            attempt(families)
        return faults

    def pin_what_breaks(self, coupling: Coupling) -> Coupling:
        """Pin the channels whose width `forward` takes for granted in ways that no rule saw."""
        kept = torch.ones(coupling.count, dtype=torch.bool)
        removable = ~survivors(torch.arange(coupling.count), coupling)
        for sets in coupling.families:
            candidates = sets[removable[sets]]
            # An odd number, scattered, shows up sizes that hold only when halved or in order.
            kept[candidates[::3][: len(candidates) // 6 * 2 + 1]] = False
        remaining = torch.arange(coupling.count)
        for sets, problem in self.find_faults(coupling, kept):
            broken = torch.isin(remaining, sets)
            reason = f"forward takes their number as fixed; after a trial cut, {problem}"
            coupling, remaining = coupling.pin(broken, reason), remaining[~broken]
        return coupling

    def _try(self, coupling: Coupling, kept: Tensor) -> str | None:
        edit = RemoveChannels(coupling, kept)
        return self.mismatch(applied(self.model, [edit]), edit.simulate(self.program))

    @cached_property
    def _uncaptured_modes(self) -> list[bool]:
        """The values of `training` at which the model runs code that the program lacks.

        Parameters that the program never reads are a sign of that, as in an auxiliary head.
        """
        partial = self.program.parts or self.program.fixed_batch or self._has_state
        modes = [False] if partial and not self.failure(self.model, False) else []
        unread = any(name not in self.program.tensors for name, _ in self.model.named_parameters())
        return [*modes, True] if unread and not self.failure(self.model, True) else modes

    @cached_property
    def _has_state(self) -> bool:
        """Then a second call may run code that the first does not."""
        return bool(find_state(self.model, self.whole_example))

    @torch.no_grad()
    def failure(self, model: nn.Module, training: bool) -> str | None:
        stand_in = clone(model, share_tensors=not training).train(training)
        try:
            with seeded(0):
                for _ in range(1 + self._has_state):
                    feed_copy(stand_in, self.whole_example.resized(_BATCH_SIZES[-1]))
        except Exception as error:  # The user's forward may raise anything.
            return f"{'in train mode, ' * training}{explain(error)}"
        return None


class _ConstantNoise(TorchDispatchMode):
    """Noise of two shapes cannot be the same, as in a variational encoder. A constant can."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        draws = func.__name__.startswith(_RANDOM) and isinstance(result, Tensor)
        return result.fill_(0.5) if draws and result.is_floating_point() else result


@contextmanager
def _exact(program: Program) -> Iterator[None]:
    draws = any(op.kind.startswith(_RANDOM) for op in program.ops)
    noise = _ConstantNoise() if draws else nullcontext()
    with full_float32(), NoFastPaths(), seeded(0), noise:
        yield
