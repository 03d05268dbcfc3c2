"""Training a network from scratch, for data that has no published weights."""

from pathlib import Path

from torch import Tensor, nn

from gnnprune.data.images import ImageBatches
from trainloop import (
    Batch,
    EpochObserver,
    Schedule,
    Step,
    fit,
    float_outputs,
    label_loss,
    prefer_channels_last,
)

BATCH_SIZE = 128
PEAK_RATE = 0.1


def train_original(
    model: nn.Module,
    images: ImageBatches,
    epochs: int,
    *,
    seed: int,
    checkpoint: Path,
    on_epoch: EpochObserver | None = None,
) -> None:
    """Train a classifier in place with one-cycle SGD. The last epoch's weights are kept."""

    def objective(batch: Batch, _: Step) -> dict[str, Tensor]:
        # Some networks add side outputs in train mode, after the main one.
        logits = float_outputs(batch.feed(model))[0]
        accuracy = 100 * (logits.argmax(1) == batch.target).float().mean()
        return {"loss": label_loss(logits, batch.target), "accuracy": accuracy}

    prefer_channels_last(model, next(iter(images)))
    fit(
        model,
        objective,
        images.for_training(BATCH_SIZE),
        Schedule(epochs, PEAK_RATE, mixed_precision=True),
        seed=seed,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
        label="training the original",
    )
