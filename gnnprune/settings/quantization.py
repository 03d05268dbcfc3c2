"""The settings of quantization, and of the commands `quantize` and `allocate`."""

import math
from argparse import ArgumentTypeError
from dataclasses import dataclass
from typing import Literal

from gnnprune.settings.common import Common
from gnnprune.settings.options import (
    KEPT,
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    Checked,
    Range,
    SettingsError,
    one_of,
    option,
)

DEFAULT_COMPRESSION = 0.18
_MOST_TARGETS = 1000


def parse_precisions(text: str) -> tuple[int, ...]:
    if text.strip().lower() == "none":
        return ()
    try:
        return tuple(int(part) for part in text.replace(";", ",").split(","))
    except ValueError:
        raise ArgumentTypeError(f"give a list such as 8,4, or none, not '{text}'") from None


@dataclass(frozen=True)
class AllocationSettings(Checked):
    """The integer program."""

    precisions: tuple[int, ...] = option(
        (8, 4),
        "weight bits, the base precision first; none skips quantization",
        type=parse_precisions,
    )
    compression: float | None = option(
        None,
        f"the budget, as a fraction of the fp32 network's (default: {DEFAULT_COMPRESSION})",
        KEPT,
        type=float,
    )
    ip_method: Literal["loss", "acc"] = option(
        "loss", "minimise the rise in loss, or the fall in acc(uracy)", one_of("loss", "acc")
    )
    ip_budget: Literal["weights", "bops"] = option(
        "weights",
        "count the bits of weights, or bops: MACs x weight bits x activation bits",
        one_of("weights", "bops"),
    )
    layer_activations: bool = option(False, "give each layer's input its precision, and not 8 bits")

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = ",".join(map(str, self.precisions))
        in_range = all(isinstance(bits, int) and 2 <= bits <= 8 for bits in self.precisions)
        if not in_range or len(set(self.precisions)) < len(self.precisions):
            raise SettingsError(
                f"--precisions are distinct bit widths from 2 to 8, not '{listed}'."
            )
        loosest = max(filter(None, self.targets), default=None)
        if self.ip_budget == "bops":
            if loosest and not self._has_budget():
                raise SettingsError("--ip-budget bops needs a --compression. All 8 bits is 0.0625.")
        elif (
            loosest
            and self.precisions
            and loosest < min(self.precisions) / 32
            and self._is_uniform()
        ):
            enough = math.floor(32 * loosest)
            advice = f" Try --precisions {listed},{enough}." if enough >= 2 else ""
            raise SettingsError(
                f"--compression {loosest:g} cannot be met with precisions {listed}: "
                f"the smallest is {min(self.precisions) / 32:g}.{advice}"
            )

    @property
    def target(self) -> float | None:
        """The compression to solve for. A single precision needs none."""
        return self.compression or (DEFAULT_COMPRESSION if len(self.precisions) > 1 else None)

    @property
    def targets(self) -> list[float | None]:
        return [self.target]

    def _has_budget(self) -> bool:
        return self.compression is not None

    def _is_uniform(self) -> bool:
        """Whether every layer chooses among the precisions."""
        return True


@dataclass(frozen=True)
class QuantizationSettings(AllocationSettings):
    """`gnnprune.quantize` takes these as keywords."""

    overrides: str | None = option(
        None, "a YAML file that gives bits to layers by regex", metavar="FILE"
    )
    no_reconstruction: bool = option(False, "round each weight to its nearest code")
    qat_epochs: int | None = option(
        None,
        "epochs of quantization-aware training (default: 0, or 1 with --bit-sparsity)",
        NOT_NEGATIVE,
        type=int,
    )
    bit_sparsity: float = option(
        0.0, "the weight of a training penalty on each weight's set bits; try 1", NOT_NEGATIVE
    )
    batch_size: int = option(64, "for training", Range("2 or more", lambda value: value >= 2))
    activation_scales: Literal["auto", "static", "run-time"] = option(
        "auto",
        "static, run-time (for the inputs of matrices), or auto: whichever measures better",
        one_of("auto", "static", "run-time"),
        kw_only=True,
    )
    symmetric: bool = option(
        False, "static int8 with zero point 0, as TensorRT requires", kw_only=True
    )
    block_size: int = option(
        64,
        "how many weights of a matrix of 4 bits or fewer share a scale",
        Range("16, 32, 64, 128 or 256", lambda value: value in (16, 32, 64, 128, 256)),
        kw_only=True,
    )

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

    def _is_uniform(self) -> bool:
        return self.overrides is None


@dataclass(frozen=True)
class SweepSettings(AllocationSettings):
    min_compression: float | None = option(None, "sweep from this compression", KEPT, type=float)
    max_compression: float | None = option(None, "up to this one", KEPT, type=float)
    compression_step: float = option(0.01, "in steps of this size", KEPT)
    sigma: float = option(0.0, "relative noise on the sensitivities, for --num-exp", NOT_NEGATIVE)
    num_exp: int = option(1, "distinct policies at each compression", POSITIVE)

    def __post_init__(self) -> None:
        low, high = self.min_compression, self.max_compression
        if (low is None) != (high is None) or (low is not None and self.compression is not None):
            raise SettingsError(
                "Give --compression, or both --min-compression and --max-compression."
            )
        if (
            low is not None
            and high is not None
            and not 0 <= high - low <= _MOST_TARGETS * self.compression_step
        ):
            raise SettingsError(
                f"--max-compression must lie 0 to {_MOST_TARGETS} steps above --min-compression."
            )
        if self.num_exp > 1 and not self.sigma:
            raise SettingsError("--num-exp needs a --sigma above 0, such as 0.1.")
        super().__post_init__()

    @property
    def targets(self) -> list[float | None]:
        if self.min_compression is None or self.max_compression is None:
            return [self.target]
        steps = math.floor(
            (self.max_compression - self.min_compression) / self.compression_step + 1e-9
        )
        return [
            round(self.min_compression + n * self.compression_step, 9) for n in range(steps + 1)
        ]

    def _has_budget(self) -> bool:
        return self.compression is not None or self.min_compression is not None


@dataclass(frozen=True)
class QuantizeSettings(SweepSettings, QuantizationSettings, Common):
    model: str | None = option(
        None,
        "a saved model's folder, such as evaluate.py's pruned one, in place of --weights",
        metavar="DIR",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.precisions:
            raise SettingsError("--precisions none leaves nothing to do.")
        if self.model and self.weights:
            raise SettingsError("Give --model or --weights, and not both.")


@dataclass(frozen=True)
class AllocateSettings(SweepSettings):
    files: tuple[str, ...] = option(
        (),
        "a CSV of sensitivities for each precision, or their folder",
        nargs="+",
        positional=True,
        metavar="CSV",
    )
    precisions: tuple[int, ...] = option(
        (),
        "the base precision, then each file's (default: as the files say)",
        type=parse_precisions,
    )
    seed: int = option(0, "for --sigma", SEED)

    @property
    def target(self) -> float:
        return self.compression or DEFAULT_COMPRESSION
