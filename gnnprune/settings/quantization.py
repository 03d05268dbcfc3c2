"""The settings of quantization, and of the commands `quantize` and `allocate`."""

import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from gnnprune.settings.common import SavedSource
from gnnprune.settings.options import (
    Checked,
    Count,
    Epochs,
    File,
    KeptFraction,
    NotNegative,
    Seed,
    SettingsError,
    between,
)

DEFAULT_COMPRESSION = 0.18
_MOST_TARGETS = 1000


def precisions_field(default: tuple[int, ...] | None) -> Any:
    def parse(text: str) -> tuple[int, ...]:
        if text.strip().lower() == "none":
            return ()
        if not all(part.strip().isdecimal() for part in re.split("[,;]", text)):
            raise SettingsError(f"--precisions is a list such as 8,4, or none, not '{text}'.")
        return tuple(map(int, re.split("[,;]", text)))

    return field(default=default, metadata={"parser": parse})


@dataclass(frozen=True)
class AllocationSettings(Checked):
    """The integer program."""

    precisions: tuple[int, ...] = precisions_field((8, 4))
    """weight bits, the base precision first; none skips quantization"""
    compression: KeptFraction | None = None
    """the budget, as a fraction of the fp32 network's (default: {DEFAULT_COMPRESSION})"""
    ip_method: Literal["loss", "acc"] = "loss"
    """minimise the rise in loss, or the fall in acc(uracy)"""
    ip_budget: Literal["weights", "bops"] = "weights"
    """count the bits of weights, or bops: MACs x weight bits x activation bits"""
    layer_activations: bool = False
    """give each layer's input its precision, and not 8 bits"""

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = ",".join(map(str, self.precisions))
        in_range = all(isinstance(bits, int) and 2 <= bits <= 8 for bits in self.precisions)
        if not in_range or len(set(self.precisions)) < len(self.precisions):
            raise SettingsError(
                f"--precisions are distinct bit widths from 2 to 8, not '{listed}'."
            )
        if not (loosest := max(filter(None, self.targets), default=None)):
            return
        if self.ip_budget == "bops":
            if not (self.compression or getattr(self, "min_compression", None)):
                raise SettingsError("--ip-budget bops needs a --compression. All 8 bits is 0.0625.")
            return
        # Overrides may give some layers fewer bits than any of the precisions.
        smallest = 0 if getattr(self, "overrides", None) else min(self.precisions, default=0) / 32
        if loosest < smallest:
            enough = math.floor(32 * loosest)
            advice = f" Try --precisions {listed},{enough}." if enough >= 2 else ""
            raise SettingsError(
                f"--compression {loosest:g} cannot be met with precisions {listed}: "
                f"the smallest is {smallest:g}.{advice}"
            )

    @property
    def target(self) -> float | None:
        """The compression to solve for. A single precision needs none."""
        return self.compression or (DEFAULT_COMPRESSION if len(self.precisions) > 1 else None)

    @property
    def targets(self) -> list[float | None]:
        return [self.target]


@dataclass(frozen=True)
class QuantizationSettings(AllocationSettings):
    """`gnnprune.quantize` takes these as keywords."""

    overrides: File | None = None
    """a YAML file that gives bits to layers by regex"""
    no_reconstruction: bool = False
    """round each weight to its nearest code"""
    qat_epochs: Epochs | None = None
    """epochs of quantization-aware training (default: 0, or 1 with --bit-sparsity)"""
    bit_sparsity: NotNegative = 0.0
    """the weight of a training penalty on each weight's set bits; try 1"""
    batch_size: Annotated[int, between(2)] = 64
    """for training"""
    activation_scales: Literal["auto", "static", "run-time"] = "auto"
    """static, run-time (for the inputs of matrices), or auto: whichever measures better"""
    symmetric: bool = False
    """static int8 with zero point 0, as TensorRT requires"""
    block_size: Literal[16, 32, 64, 128, 256] = 64
    """how many weights of a matrix of 4 bits or fewer share a scale"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.symmetric and self.activation_scales == "run-time":
            raise SettingsError("--symmetric has static scales, and not run-time ones.")
        if self.bit_sparsity and self.qat_epochs == 0:
            raise SettingsError(
                "--bit-sparsity is a training penalty, so --qat-epochs cannot be 0."
            )

    @property
    def training_epochs(self) -> int:
        return self.qat_epochs or int(self.bit_sparsity > 0)


@dataclass(frozen=True)
class SweepSettings(AllocationSettings):
    min_compression: KeptFraction | None = None
    """sweep from this compression"""
    max_compression: KeptFraction | None = None
    """up to this one"""
    compression_step: KeptFraction = 0.01
    """in steps of this size"""
    sigma: NotNegative = 0.0
    """relative noise on the sensitivities, for --num-exp"""
    num_exp: Count = 1
    """distinct policies at each compression"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_exp > 1 and not self.sigma:
            raise SettingsError("--num-exp needs a --sigma above 0, such as 0.1.")

    @property
    def targets(self) -> list[float | None]:
        low, high, step = self.min_compression, self.max_compression, self.compression_step
        if not (low or high):
            return [self.target]
        if not (low and high) or self.compression:
            raise SettingsError(
                "Give --compression, or both --min-compression and --max-compression."
            )
        if not 0 <= high - low <= _MOST_TARGETS * step:
            raise SettingsError(
                f"--max-compression must lie 0 to {_MOST_TARGETS} steps above --min-compression."
            )
        return [round(low + n * step, 9) for n in range(math.floor((high - low) / step + 1e-9) + 1)]


@dataclass(frozen=True)
class QuantizeSettings(SweepSettings, QuantizationSettings, SavedSource):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.precisions:
            raise SettingsError("--precisions none leaves nothing to do.")


@dataclass(frozen=True)
class AllocateSettings(SweepSettings):
    files: tuple[Annotated[str, "CSV"], ...] = ()
    """a CSV of sensitivities for each precision, or their folder"""
    precisions: tuple[int, ...] = precisions_field(())
    """the base precision, then each file's (default: as the files say)"""
    seed: Seed = 0
    """for --sigma"""

    @property
    def target(self) -> float:
        return self.compression or DEFAULT_COMPRESSION
