"""What a pruned network is trained to lower, with the original as its teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from graphs.ir.program import Part
from graphs.ir.tracing.parts import as_captured, parts_inputs
from mlbase.batches import Batch
from mlbase.modules import device_of, feed_copy
from mlbase.tasks.metrics import Loss, task_of_output, user_loss
from mlbase.tasks.task import Task
from pruning.recovery.training.taps import Tap, tapped


@dataclass(frozen=True)
class Distillation:
    """The task's distance, at the outputs of `parts` if there are any, plus the error at the
    `taps`, plus the user's `loss`, or else the task's given labels."""

    student: nn.Module
    teacher: nn.Module
    parts: Sequence[Part] = ()
    taps: Sequence[Tap] = ()
    loss: Loss | None = None
    task: Task | None = None

    def terms(self, batch: Batch, emphasis: float = 1.0) -> dict[str, Tensor]:
        """For `fit`. The taps weigh `emphasis` times what the task says."""
        found = self._inputs(batch.to(device_of(self.student)))
        if found is None:
            nothing = torch.zeros((), requires_grad=True)
            return {"loss": nothing, "excess": nothing}
        batch, task = found, self.task
        counted = partial(task.counted, batch=batch) if task else None
        with tapped(self.student, self.teacher, self.taps if emphasis else (), counted) as errors:
            with torch.no_grad():
                reference = feed_copy(as_captured(self.teacher, self.parts), batch)
            output = feed_copy(as_captured(self.student, self.parts), batch)
        task = task or task_of_output(output, batch.target)
        distilled = task.distance(output, reference, batch)
        if errors:
            distilled = distilled + emphasis * task.hidden_weight * torch.stack(errors).mean()
        labelled = (
            user_loss(self.loss, output, batch.target)
            if self.loss
            else task.label_loss(output, batch)
        )
        if labelled is None:
            return {"loss": distilled, "excess": distilled}
        return {"loss": distilled + labelled, "excess": distilled + labelled.abs()}

    def at_outputs(self, batch: Batch) -> Tensor:
        """The loss without the taps, which are only a means."""
        return self.terms(batch, emphasis=0)["loss"]

    def _inputs(self, batch: Batch) -> Batch | None:
        """None if the batch is empty, or takes a path past the parts."""
        if not len(batch):
            return None
        return next(parts_inputs(self.teacher, self.parts, [batch]), None) if self.parts else batch
