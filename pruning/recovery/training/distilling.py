"""What a pruned network is trained to lower, with the original as its teacher."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from graphs.ir.program import Part
from graphs.ir.tracing.parts import as_captured, parts_inputs
from mlbase.batches import Batch, digest
from mlbase.modules import device_of, feed_copy
from mlbase.products import FastLinear
from mlbase.quality.references import References
from mlbase.tasks.task import Task
from mlbase.tasks.user_loss import Loss, user_loss
from pruning.recovery.training.taps import Tap, tapped


@dataclass(frozen=True)
class Distillation:
    """The task's distance, at the outputs of `parts` if there are any, plus the error at the
    `taps`, plus the user's `loss`, or else the task's given labels."""

    student: nn.Module
    teacher: nn.Module
    task: Task
    parts: Sequence[Part] = ()
    taps: Sequence[Tap] = ()
    loss: Loss | None = None
    _judged: References = field(default_factory=References)

    def terms(self, batch: Batch, *, again: bool = False) -> dict[str, Tensor]:
        """For `fit`. The teacher's outputs are kept for a batch that will come `again`."""
        task, batch = self.task, batch.to(device_of(self.student))
        found = parts_inputs(self.teacher, self.parts, [batch]) if self.parts else [batch]
        # The batch may be empty, or take a path past the parts.
        if not (inputs := list(found) if len(batch) else []):
            return dict.fromkeys(("loss", "excess"), torch.zeros((), requires_grad=True))
        counted = partial(task.counted, batch=(batch := inputs[0]))
        with tapped(self.student, self.teacher, self.taps, counted) as errors:
            teach = torch.no_grad()(
                partial(feed_copy, as_captured(self.teacher, self.parts), batch)
            )
            reference = self._judged.get(digest(batch.inputs), teach) if again else teach()
            output = feed_copy(as_captured(self.student, self.parts), batch)
        distilled = task.distance(output, reference, batch)
        if errors:
            distilled = distilled + task.hidden_weight * torch.stack(errors).mean()
        labelled: Tensor | None
        if self.loss:
            labelled = user_loss(self.loss, output, batch.target)
        elif (labelled := task.label_loss(output, batch)) is None:
            return {"loss": distilled, "excess": distilled}
        return {"loss": distilled + labelled, "excess": distilled + labelled.abs()}

    def at_outputs(self, batch: Batch) -> Tensor:
        """The loss without the taps, which are only a means."""
        with FastLinear():
            return replace(self, taps=()).terms(batch, again=True)["loss"]
