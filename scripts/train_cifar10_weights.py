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
from gnnprune.opening.inputs import open_inputs
from gnnprune.settings.common import Common
from mlbase.batches import Batch
from mlbase.io.files import write_tensors
from mlbase.loop import TrainingStep, fit
from mlbase.modules import prefer_channels_last
from mlbase.optimizing.schedule import Schedule
from mlbase.progress import show_progress
from mlbase.ranks import joined
from mlbase.tasks.kinds.classification import Classification

from corpus.muon import Muon

SIDES = (16, 20, 20, 24, 28, 32, 32)
SCHEDULE = Schedule(len(SIDES), 0.025, Muon, mixed_precision=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--checkpoint", type=Path, default=Path("runs/cifar10-weights.safetensors"))
    parser.add_argument("--out", type=Path, default=CIFAR10_WEIGHTS)
    options = parser.parse_args()

    inputs = open_inputs(Common(net="WRN_40_2", data=options.data), random_weights=True)
    model, images = inputs.model, replace(inputs.train, mirror=True).for_training(128)

    def objective(batch: Batch, step: TrainingStep) -> dict[str, Tensor]:
        pixels = F.interpolate(batch.inputs[0], SIDES[step.epoch], mode="bicubic", antialias=True)
        return {"loss": F.cross_entropy(model(pixels), batch.target, label_smoothing=0.1)}

    prefer_channels_last(model, next(iter(inputs.train)))
    with show_progress():
        fit(model, objective, images, SCHEDULE, checkpoint=options.checkpoint, on_epoch=print)
        write_tensors(options.out, "weights", model.half().state_dict())
        print(Classification().measure(model.float(), inputs.test.own_share()))


if __name__ == "__main__":
    with joined():
        main()
