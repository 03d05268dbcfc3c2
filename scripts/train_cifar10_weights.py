"""Rebuild the bundled WRN_40_2 weights for CIFAR-10, on a schedule short enough for a CPU.

Early epochs see smaller images, so the seven cost as much as 4.4 at full size. The last epoch's
weights are kept. Run it again after an interruption, and it continues. It also runs under
`torchrun`, which on a CPU uses two cores better than two threads do.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from torch import Tensor
from torch.nn import functional as F

from gnnprune.bundled import CIFAR10_WEIGHTS
from gnnprune.commands.subject import open_subject
from gnnprune.original import BATCH_SIZE
from gnnprune.settings import Common
from trainloop import (
    Batch,
    Schedule,
    Step,
    fit,
    joined,
    measure_quality,
    prefer_channels_last,
    show_progress,
    write_tensors,
)

SIDES = (16, 20, 20, 24, 28, 32, 32)
PEAK_RATE = 0.025
LABEL_SMOOTHING = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--checkpoint", type=Path, default=Path("runs/cifar10-weights.safetensors"))
    parser.add_argument("--out", type=Path, default=CIFAR10_WEIGHTS)
    options = parser.parse_args()

    subject = open_subject(Common(net="WRN_40_2", data=options.data), random_weights=True)
    model, batches = subject.model, replace(subject.train, mirror=True).for_training(BATCH_SIZE)

    def objective(batch: Batch, step: Step) -> dict[str, Tensor]:
        images = F.interpolate(batch.args[0], SIDES[step.epoch], mode="bicubic", antialias=True)
        logits = model(images)
        loss = F.cross_entropy(logits, batch.target, label_smoothing=LABEL_SMOOTHING)
        return {"loss": loss, "accuracy": 100 * (logits.argmax(1) == batch.target).float().mean()}

    prefer_channels_last(model, next(iter(subject.train)))
    with show_progress():
        schedule = Schedule(len(SIDES), PEAK_RATE, "muon", mixed_precision=True)
        fit(model, objective, batches, schedule, checkpoint=options.checkpoint, on_epoch=print)
        write_tensors(options.out, "weights", model.half().state_dict())
        print(measure_quality(model.float(), subject.test.own_share()))


if __name__ == "__main__":
    with joined():
        main()
