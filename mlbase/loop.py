"""The one training loop: originals, scorers and pruned networks all go through it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from mlbase.batches import Batch
from mlbase.checkpoints import History, load_checkpoint, save_checkpoint
from mlbase.devices import has_fast_bfloat16, seeded
from mlbase.errors import InputError
from mlbase.modules import device_of, in_mode, named_tensors
from mlbase.optimizing.pace import ClockPace, StepPace
from mlbase.optimizing.schedule import Schedule
from mlbase.progress import OutOfTime, deadline, progress_bar
from mlbase.ranks import adopt_leaders_tensors, agreed, rank_count, total
from mlbase.threads import muted


@dataclass(frozen=True)
class TrainingStep:
    """Where training stands: the epoch, the fraction of all steps done, and the step's place in
    its epoch. Both counts start at 0."""

    epoch: int
    progress: float
    index: int = 0


class EpochBatches(Protocol):
    """Batches that can be read again for each epoch."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Batch]: ...


def length_or_infinity(batches: EpochBatches, patience: float) -> float:
    """A stream that cannot be counted in `patience` seconds may have no end."""
    try:
        with deadline(time.monotonic() + patience):
            return len(batches)
    except OutOfTime:
        return math.inf


Objective = Callable[[Batch, TrainingStep], Mapping[str, Tensor]]
"""Returns scalars by name. `loss` is minimised, and all are averaged over each epoch. If the least
loss is far from 0, `excess` gives the part that training could remove."""

EpochObserver = Callable[[int, Mapping[str, float]], None]


class _WithObjective(nn.Module):
    """DistributedDataParallel watches a forward, and an objective calls its module as it likes."""

    def __init__(self, module: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.module, self.objective = module, objective

    def forward(self, batch: Batch, step: TrainingStep) -> dict[str, Tensor]:
        terms = dict(self.objective(batch, step))
        if rank_count() > 1:
            # Ranks wait for every parameter's gradient, and a step may leave some out.
            terms["loss"] = terms["loss"] + 0 * sum(p.sum() for p in self.module.parameters())
        return terms


def fit(
    module: nn.Module,
    objective: Objective,
    batches: EpochBatches,
    schedule: Schedule,
    *,
    seed: int = 0,
    checkpoint: Path | None = None,
    on_epoch: EpochObserver | None = None,
    validate: Callable[[], Mapping[str, float]] = dict,
    label: str = "training",
) -> History:
    """Train `module` in place, one pass over `batches` an epoch, and return each epoch's means.

    An existing `checkpoint` is continued, and `on_epoch` first hears of the epochs it holds. Every
    epoch has its own seed, so a resumed run ends with the same weights as an unbroken one.
    Under `torchrun`, `batches` are each rank's share, and the gradients are averaged.
    What `validate` measures after an epoch joins that epoch's means.
    """
    device = device_of(module)
    optimizer = schedule.build_optimizer(p for p in module.parameters() if p.requires_grad)
    history: History = []
    if checkpoint and agreed(checkpoint.exists):
        history = load_checkpoint(checkpoint, module, optimizer)
    if on_epoch:
        for epoch, means in enumerate(history):
            on_epoch(epoch, means)

    pace = (ClockPace if schedule.seconds else StepPace)(schedule, batches, history)
    bfloat16 = schedule.mixed_precision and has_fast_bfloat16(device)

    norms = [part for part in module.modules() if isinstance(part, _BatchNorm)]
    forward: nn.Module = _WithObjective(module, objective)
    if rank_count() > 1:
        forward = DistributedDataParallel(forward)

    def refuse(problem: str, epoch: int) -> InputError:
        return InputError(
            f"{problem} in epoch {epoch + 1} of {label}. Lower the learning rate, or look for NaN "
            "in the data."
        )

    def take_step(batch: Batch, step: TrainingStep) -> dict[str, float]:
        for group in optimizer.param_groups:
            group["lr"] = schedule.rate(step.epoch, step.progress, pace.steps)
        with ExitStack() as stack:
            if bfloat16:
                stack.enter_context(torch.autocast(device.type, torch.bfloat16))
            # One sample has no variance, so norms use their stored statistics.
            for norm in norms if len(batch) == 1 else ():
                stack.enter_context(in_mode(norm, training=False))
            terms = forward(batch.to(device), step)
        values = total(torch.tensor([term.item() for term in terms.values()], dtype=torch.float64))
        means = dict(zip(terms, (values / rank_count()).tolist(), strict=True))
        if not math.isfinite(means["loss"]):
            raise refuse(f"The loss became {means['loss']}", step.epoch)
        # DistributedDataParallel warns of the strides of axes of size 1, which mean nothing.
        with muted() if rank_count() > 1 else nullcontext():
            terms["loss"].backward()
        if schedule.largest_gradient:
            nn.utils.clip_grad_norm_(module.parameters(), schedule.largest_gradient)
        optimizer.step(lambda: float(means["excess" if "excess" in means else "loss"]))
        optimizer.zero_grad()
        return means

    with (
        progress_bar(label, 1, pace.start) as bar,
        in_mode(module, training=True),
        torch.enable_grad(),
    ):
        while not pace.has_ended(epoch := len(history)):
            seen = defaultdict(list)
            with seeded(seed * 100_003 + epoch):
                for index, batch in enumerate(batches):
                    if (progress := pace.progress(epoch, index)) is None:
                        break
                    for name, value in take_step(
                        batch, TrainingStep(epoch, progress, index)
                    ).items():
                        seen[name].append(value)
                    bar.update(progress - bar.n)
            if not seen and pace.has_ended(epoch):
                break
            if not seen:
                raise InputError(f"The data gave no batches in epoch {epoch + 1} of {label}.")
            adopt_leaders_tensors(module)
            if any(tensor.isnan().any() for tensor in named_tensors(module).values()):
                raise refuse("A weight became NaN", epoch)
            means = {name: sum(values) / len(values) for name, values in seen.items()}
            history.append({**means, **validate(), **pace.record()})
            if checkpoint:
                save_checkpoint(checkpoint, module, optimizer, history)
            if on_epoch:
                on_epoch(epoch, history[-1])
    return history
