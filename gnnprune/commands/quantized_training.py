"""Building a quantized network in a run's folder, with curves of any training."""

from collections.abc import Mapping

from gnnprune.commands.inputs import NetworkAndData
from gnnprune.commands.terminal import say
from gnnprune.pipeline.quantize_stage import QuantizeStage
from gnnprune.reports.curves import Curves
from gnnprune.results.networks import Quantized
from gnnprune.runs.folders import Run
from quant import PHASES, Training

_MOST_VALIDATION = 1000


def build_quantized(
    job: QuantizeStage, policy: Mapping[str, int], subject: NetworkAndData, run: Run, name: str
) -> Quantized:
    """Training leaves out up to a tenth of the training images, and validates on those."""
    settings, seed = job.settings, job.quantizing.seed
    if not settings.training_epochs:
        return job.build(policy)
    size = max(1, min(_MOST_VALIDATION, len(subject.train.rows) // 10))
    validation = subject.train.sample(size, seed + 1)
    curves = Curves(run.folder / name)

    def report(epoch: int, meters: Mapping[str, float]) -> None:
        for chart in dict.fromkeys(key.partition("/")[2] for key in meters if "/" in key):
            lines = {p: meters[f"{p}/{chart}"] for p in PHASES if f"{p}/{chart}" in meters}
            curves.add(chart, epoch + 1, lines)
        say(
            f"{name}, epoch {epoch + 1}: {meters['valid/acc']:.2f}% on held-out training images. "
            f"The best epoch is {meters['valid/best_epoch']:.0f}."
        )

    batches = subject.train.without(validation).for_training(settings.batch_size)
    checkpoint = run.checkpoint(f"{name}-quantized")
    return job.build(policy, Training(batches, list(validation), checkpoint, report))
