"""What a measured budget may ask about the place where the network will run."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import nn

from energy.hardware import HardwareModel
from graphs.runtime.latency import LatencyTable
from graphs.runtime.timing import Bench
from mlbase.batches import Batch
from mlbase.tasks.task import Task


class Instruments(Protocol):
    """Quantization lies above this package, so the pipeline supplies these."""

    @property
    def bench(self) -> Bench: ...

    @property
    def table(self) -> LatencyTable | None:
        """Stands for another machine, in `bench`'s place."""

    @property
    def hardware(self) -> HardwareModel: ...

    @property
    def precisions(self) -> tuple[int, ...]:
        """The weight bits that will follow the cut. None of them means float."""

    @property
    def activation_bits(self) -> int: ...

    def energy_pj(self, model: nn.Module, sample: Sequence[Batch]) -> float: ...

    def energy_limit(self, original_pj: float, fraction: float) -> Any:
        """The `limit` of the next two methods."""

    def energy_by_bits(
        self, model: nn.Module, sample: Sequence[Batch], task: Task, limit: Any, seed: int
    ) -> Callable[[float], float]:
        """From a mean width of the weights to the fraction of the original's energy."""

    def quantized(
        self, model: nn.Module, sample: Sequence[Batch], task: Task, limit: Any, seed: int
    ) -> nn.Module:
        """A quick trial of the best bits within the limit."""
