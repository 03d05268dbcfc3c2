"""`layers.json`: what one budget did to each layer, and the graph with its keep-scores."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from mlbase.io.files import read_json, reading, write_json

BREAKDOWN_FILE = "layers.json"


@dataclass(frozen=True)
class LayerRow:
    """Each pair is (before, after). Energy is the last stage's, and time the float network's.
    Beside channels, `saved` says what share of its MACs each method took."""

    name: str
    channels: tuple[int, int] | None
    bits: int | None
    energy_pj: tuple[float, float]
    cpu_ms: tuple[float, float]
    saved: Sequence[str] = ()


@dataclass(frozen=True)
class GraphNode:
    """A layer, and the earlier ones that feed it. `ranks` samples its channels evenly, from best
    to worst: each is the share of all sets that score lower, or None for a pinned channel."""

    name: str
    sources: list[int]
    ranks: list[float | None]


@dataclass(frozen=True)
class Breakdown:
    layers: list[LayerRow]
    graph: list[GraphNode]
    pins: list[str]

    def write(self, folder: Path) -> None:
        write_json(folder / BREAKDOWN_FILE, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Breakdown":
        content = read_json(folder / BREAKDOWN_FILE)
        with reading(folder / BREAKDOWN_FILE):
            layers = [LayerRow(**row) for row in content["layers"]]
            return cls(layers, [GraphNode(**node) for node in content["graph"]], content["pins"])
