"""Which networks are in the training set, and the folder that holds their weights and cuts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import nn

from mlbase.devices import seeded
from mlbase.io.files import read_tensors, write_tensors
from mlbase.ranks import alone
from pruning.methods.channels.analysis import Analysis, analyse

from corpus.architectures import Problem, TinyNetwork
from corpus.cuts import MeasuredCuts, measure_cuts
from corpus.problems import TASKS, Sources, train

_SCORED, _FITTED, _BATCH_SIZE = 1024, 128, 128


def _sizes(kind: str, problem: Problem, *sizes: tuple[int, int]) -> list[TinyNetwork]:
    return [TinyNetwork(kind, depth, width, problem) for depth, width in sizes]


TRAINING = (
    *_sizes("bert", "masked bytes", (3, 96), (6, 64)),
    *_sizes("bert", "sentiment", (2, 96), (4, 64)),
    *_sizes("modernbert", "masked bytes", (4, 64)),
    *_sizes("llama", "next byte", (2, 128), (6, 64)),
    *_sizes("opt", "next byte", (3, 96), (6, 64)),
    *_sizes("phi", "next byte", (4, 64)),
    *_sizes("beit", "images", (3, 96), (8, 48)),
    *_sizes("dinov2", "images", (6, 64)),
    *_sizes("preactivated", "images", (3, 16), (5, 16)),
    *_sizes("bottleneck", "images", (2, 32), (3, 16)),
    *_sizes("plain", "images", (2, 24), (3, 16)),
    *_sizes("unnormalised", "images", (2, 24)),
    *_sizes("separable", "images", (3, 32)),
    *_sizes("inverted", "images", (2, 24)),
    *_sizes("excited", "images", (2, 16)),
)
VALIDATION = (
    *_sizes("fused", "images", (2, 24), (3, 16)),
    *_sizes("roformer", "sentiment", (3, 96)),
    *_sizes("starcoder2", "next byte", (4, 64)),
    *_sizes("ijepa", "images", (5, 64)),
)
"""Whole architectures that no scorer is fitted to."""


@dataclass(frozen=True)
class Member:
    """A trained network. Its cuts are refitted on `fitted` samples. With none it is too costly to
    cut, and only teaches the ranking."""

    name: str
    analyse: Callable[[], Analysis]
    fitted: int = _FITTED


@dataclass(frozen=True)
class Corpus:
    """Each file in the `folder` is written once, whole, so any work can be taken up again."""

    folder: Path
    sources: Sources
    device: torch.device

    def tiny(self, network: TinyNetwork) -> Member:
        return Member(network.name, lambda: self.analyse(network))

    def analyse(self, network: TinyNetwork, samples: int = _SCORED) -> Analysis:
        sample = self.sources.read(network.problem).batches(samples, _BATCH_SIZE)
        model, task = self._trained(network), TASKS.get(network.problem, "classification")
        return analyse(model.to(self.device), sample, task=task)

    def measure(self, members: Sequence[Member]) -> Iterator[Member]:
        """Yields those that this process measured. It passes over any that another is at."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for member in members:
            lock, path = FileLock(self.folder / f"{member.name}.lock"), self._cuts_file(member)
            with suppress(Timeout), lock.acquire(blocking=False):
                if not path.exists():
                    with alone():
                        measure_cuts(member.analyse(), member.fitted).write(path)
                    yield member

    def read(self, member: Member) -> tuple[Analysis, MeasuredCuts]:
        """The analysis has the statistics that the cuts were made by."""
        cuts = MeasuredCuts.read(self._cuts_file(member), analysis := member.analyse())
        vars(analysis)["joint_statistics"] = cuts.statistics
        return analysis, cuts

    def _cuts_file(self, member: Member) -> Path:
        return self.folder / f"{member.name}.cuts.safetensors"

    def _trained(self, network: TinyNetwork) -> nn.Module:
        path = self.folder / f"{network.name}.weights.safetensors"
        with seeded(0):
            model = network.build()
        if not path.exists():
            loss = train(model.to(self.device), self.sources.read(network.problem))
            write_tensors(path, "weights", model.half().state_dict(), loss=loss)
        model.cpu().float().load_state_dict(read_tensors(path, "weights")[0])
        return model.eval()
