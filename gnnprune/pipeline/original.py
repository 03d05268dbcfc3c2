"""Training a network from scratch, for data that has no published weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional as F

from gnnprune.data.rows import RowBatches
from mlbase.batches import Batch, float_outputs
from mlbase.loop import EpochObserver, Step, fit
from mlbase.modules import prefer_channels_last
from mlbase.optimizing.schedule import Schedule
from mlbase.tasks.metrics import label_loss

BATCH_SIZE = 128
PEAK_RATE = 0.1


@dataclass(frozen=True)
class Recipe:
    """With `sides`, one for each epoch, the images are resized to them."""

    optimizer: Literal["adam", "sgd", "muon"] = "sgd"
    peak_rate: float = PEAK_RATE
    label_smoothing: float = 0.0
    sides: tuple[int, ...] = ()


PLAIN_SGD = Recipe()


def train_original(
    model: nn.Module,
    images: RowBatches,
    epochs: int,
    *,
    seed: int,
    checkpoint: Path,
    on_epoch: EpochObserver | None = None,
    recipe: Recipe = PLAIN_SGD,
) -> None:
    """Train a classifier in place, in one cycle. The last epoch's weights are kept."""

    def objective(batch: Batch, step: Step) -> dict[str, Tensor]:
        pixels = batch.inputs[0]
        if recipe.sides:
            pixels = F.interpolate(pixels, recipe.sides[step.epoch], mode="bicubic", antialias=True)
        # Some networks add side outputs in train mode, after the main one.
        logits = float_outputs(model(pixels))[0]
        loss = label_loss(logits, batch.target, recipe.label_smoothing)
        return {"loss": loss, "accuracy": 100 * (logits.argmax(1) == batch.target).float().mean()}

    prefer_channels_last(model, next(iter(images)))
    fit(
        model,
        objective,
        images.for_training(BATCH_SIZE),
        Schedule(epochs, recipe.peak_rate, recipe.optimizer, mixed_precision=True),
        seed=seed,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
        label="training the original",
    )
