"""Rebuild the bundled WRN_40_2 weights for CIFAR-10, on a schedule short enough for a CPU.

Early epochs see smaller images, so the seven cost as much as 4.4 at full size. The last epoch's
weights are kept. Run it again after an interruption, and it continues. It also runs under
`torchrun`, which on a CPU uses two cores better than two threads do.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from gnnprune.bundled import CIFAR10_WEIGHTS
from gnnprune.commands.inputs import open_inputs
from gnnprune.pipeline.original import Recipe, train_original
from gnnprune.settings.common import Common
from mlbase.io.files import write_tensors
from mlbase.progress import show_progress
from mlbase.ranks import joined
from mlbase.tasks.metrics import measure_quality

RECIPE = Recipe("muon", peak_rate=0.025, label_smoothing=0.1, sides=(16, 20, 20, 24, 28, 32, 32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--checkpoint", type=Path, default=Path("runs/cifar10-weights.safetensors"))
    parser.add_argument("--out", type=Path, default=CIFAR10_WEIGHTS)
    options = parser.parse_args()

    inputs = open_inputs(Common(net="WRN_40_2", data=options.data), random_weights=True)
    model, images, epochs = inputs.model, replace(inputs.train, mirror=True), len(RECIPE.sides)
    with show_progress():
        train_original(
            model,
            images,
            epochs,
            seed=0,
            checkpoint=options.checkpoint,
            on_epoch=print,
            recipe=RECIPE,
        )
        write_tensors(options.out, "weights", model.half().state_dict())
        print(measure_quality(model.float(), inputs.test.own_share()))


if __name__ == "__main__":
    with joined():
        main()
