"""Training a network from scratch, for data that has no published weights."""

from pathlib import Path

from torch import Tensor, nn

from gnnprune.data.rows import RowBatches
from mlbase.batches import Batch, float_outputs
from mlbase.errors import InputError
from mlbase.loop import EpochObserver, TrainingStep, fit
from mlbase.modules import prefer_channels_last
from mlbase.optimizing.schedule import Schedule
from mlbase.tasks.kinds.class_scores import cross_entropy

_BATCH_SIZE, _PEAK_RATE = 128, 0.1


def train_original(
    model: nn.Module,
    images: RowBatches,
    epochs: int,
    *,
    seed: int,
    checkpoint: Path,
    on_epoch: EpochObserver | None = None,
) -> None:
    """Train a classifier in place, in one cycle of SGD. The last epoch's weights are kept."""

    def objective(batch: Batch, _: TrainingStep) -> dict[str, Tensor]:
        # Some networks add side outputs in train mode, after the main one.
        logits, labels = float_outputs(batch.feed(model))[0], batch.target
        if labels is None or logits.ndim != 2 or logits.shape[1] < 2:
            raise InputError("Training an original needs logits (N, classes), and labelled data.")
        accuracy = 100 * (logits.argmax(1) == labels).float().mean()
        return {"loss": cross_entropy(logits, labels), "accuracy": accuracy}

    prefer_channels_last(model, next(iter(images)))
    fit(
        model,
        objective,
        images.for_training(_BATCH_SIZE),
        Schedule(epochs, _PEAK_RATE, mixed_precision=True),
        seed=seed,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
        label="training the original",
    )
