"""What a search can minimize."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn


@dataclass(frozen=True)
class Meters:
    """Each takes a module, and its exported file."""

    milliseconds: Callable[[Path], float]
    picojoules: Callable[[nn.Module], float]


@dataclass(frozen=True)
class Criterion:
    """Cuts are made by a budget of the kind `cut_by`. Bits below 8 are tried from the `narrower`
    ones, the fewest first. One that is no whole number is a mixture of the `precisions`. They come
    after the trials of cuts, unless the `bits_first` gain more."""

    cost: Callable[[Meters, nn.Module, Path], float]
    cut_by: str
    narrower: tuple[float, ...] = ()
    precisions: tuple[int, ...] = (8,)
    bits_first: bool = False


def _file_bytes(_: Meters, __: nn.Module, file: Path) -> float:
    return sum(x.stat().st_size for x in file.parent.iterdir() if x.suffix in (".onnx", ".data"))


AIMS = {
    "latency": Criterion(lambda meters, _, file: meters.milliseconds(file), "latency"),
    # A file holds no weight in fewer than 4 bits.
    "size": Criterion(_file_bytes, "size", (4, 4.5, 5.5), (8, 4)),
    "energy": Criterion(
        lambda meters, model, _: meters.picojoules(model), "macs", (3.5, 4, 5.5), (8, 4, 3, 2)
    ),
}

PER_TOKEN = replace(
    AIMS["latency"], cut_by="macs", narrower=(4, 5.5), precisions=(8, 4), bits_first=True
)
"""Latency, for a model that generates. A token's time goes into reading the weights."""
