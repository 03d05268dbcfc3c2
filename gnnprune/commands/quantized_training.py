"""The data of quantized training, and its curves in a run's folder."""

from collections.abc import Mapping

from gnnprune.commands.terminal import say
from gnnprune.opening.inputs import NetworkAndData
from gnnprune.reports.curves import Curves
from gnnprune.runs.folders import Run
from gnnprune.settings.quantization import QuantizationSettings
from quant.network.meters import PHASES
from quant.rounding.training import Training

_MOST_VALIDATION = 1000


def quantized_training(
    settings: QuantizationSettings, inputs: NetworkAndData, run: Run, name: str
) -> Training | None:
    """Training leaves out up to a tenth of the training samples, and validates on those."""
    if not settings.training_epochs:
        return None
    size = max(1, min(_MOST_VALIDATION, len(inputs.train.rows) // 10))
    validation = inputs.train.sample(size, inputs.settings.seed + 1)
    curves = Curves(run.folder / name)

    def report(epoch: int, meters: Mapping[str, float]) -> None:
        for chart in dict.fromkeys(key.partition("/")[2] for key in meters if "/" in key):
            lines = {p: meters[f"{p}/{chart}"] for p in PHASES if f"{p}/{chart}" in meters}
            curves.add(chart, epoch + 1, lines)
        accuracy, distance = meters.get("valid/acc"), meters["valid/data_loss"]
        figure = f"a distance of {distance:.4g}" if accuracy is None else f"{accuracy:.2f}%"
        say(
            f"{name}, epoch {epoch + 1}: {figure} on held-out training {inputs.unit}. "
            f"The best epoch is {meters['valid/best_epoch']:.0f}."
        )

    batches = inputs.train.without(validation).for_training(settings.batch_size)
    checkpoint = run.checkpoint(f"{name}-quantized")
    return Training(batches, list(validation), checkpoint, report)
