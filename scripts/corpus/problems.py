"""The data that tiny networks learn from, and their training."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mlbase.batches import Batch, float_outputs
from mlbase.devices import seeded
from mlbase.loop import TrainingStep, fit
from mlbase.modules import device_of
from mlbase.optimizing.schedule import Schedule

from corpus.architectures import BYTES, SIDE, WINDOW, WORDS, Problem
from corpus.muon import Muon

_IMAGES = 10_000
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MASK, _MASKED_SHARE = 1, 0.15
_SENTENCE, _UNKNOWN, _START = 32, 1, 2
_STEPS = {"images": 500, "sentiment": 300, "masked bytes": 700, "next byte": 700}
_IMAGES_A_STEP, _TEXTS_A_STEP, _SHIFT, _EPOCHS = 64, 32, 1, 5
TASKS = {"masked bytes": "tokens", "next byte": "language-model"}


@dataclass(frozen=True)
class Samples:
    """Inputs and labels (N, ...). For `masked bytes`, the inputs are the labels with gaps."""

    problem: Problem
    inputs: Tensor
    labels: Tensor

    def batches(self, count: int, size: int) -> list[Batch]:
        """`count` samples at random, without their labels."""
        with seeded(0):
            rows = torch.randperm(len(self.inputs))[:count]
        return [self.call(self.inputs[own]) for own in rows.split(size)]

    def call(self, inputs: Tensor) -> Batch:
        padded = self.problem == "sentiment"
        return Batch((inputs,), {"attention_mask": (inputs > 0).long()} if padded else {})


@dataclass(frozen=True)
class Sources:
    """CIFAR-10 as an `.npz`, and the folders of SST-2 and of WikiText-2."""

    cifar10: Path
    sst2: Path
    wikitext: Path

    @cache  # noqa: B019 - there is one, and it lasts as long as the process
    def read(self, problem: Problem) -> Samples:
        """From the splits that no benchmark tests on."""
        if problem == "images":
            return self._images()
        if problem == "sentiment":
            return self._sentences()
        text = (self.wikitext / "valid.txt").read_bytes()
        codes = torch.tensor(np.frombuffer(text, np.uint8).clip(max=BYTES - 1)).long()
        windows = codes.unfold(0, WINDOW, WINDOW // 3).contiguous()
        if problem == "next byte":
            return Samples(problem, windows, F.pad(windows[:, 1:], (0, 1), value=-100))
        with seeded(0):
            gaps = torch.rand(windows.shape) < _MASKED_SHARE
        return Samples(problem, windows.masked_fill(gaps, _MASK), windows)

    def _images(self) -> Samples:
        """Evenly spread, since a file may be sorted by class."""
        with np.load(self.cifar10) as arrays:
            pixels, labels = (torch.from_numpy(arrays[f"{axis}_train"]) for axis in "xy")
        stride = max(1, len(pixels) // _IMAGES)
        images = (pixels[::stride] / 255 - torch.tensor(_MEAN)) / torch.tensor(_DEVIATION)
        smaller = F.adaptive_avg_pool2d(images.permute(0, 3, 1, 2), SIDE)
        return Samples("images", smaller.contiguous(), labels[::stride].long())

    def _sentences(self) -> Samples:
        with (self.sst2 / "train.tsv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        counts = Counter(word for row in rows for word in row["sentence"].split())
        common = counts.most_common(WORDS - _START - 1)
        numbers = {word: number for number, (word, _) in enumerate(common, _START + 1)}
        ids, labels = [], []
        for row in rows:
            words = [_START, *(numbers.get(word, _UNKNOWN) for word in row["sentence"].split())]
            ids.append([*words, *[0] * _SENTENCE][:_SENTENCE])
            labels.append(int(row["label"]))
        return Samples("sentiment", torch.tensor(ids), torch.tensor(labels))


@dataclass(frozen=True)
class _Draws:
    samples: Samples
    steps: int

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Batch]:
        are_images = self.samples.problem == "images"
        for _ in range(self.steps):
            size = _IMAGES_A_STEP if are_images else _TEXTS_A_STEP
            rows = torch.randint(len(self.samples.inputs), (size,))
            inputs = self.samples.inputs[rows]
            if are_images:
                top, left = torch.randint(2 * _SHIFT + 1, (2,)).tolist()
                inputs = F.pad(inputs, (_SHIFT,) * 4)[..., top : top + SIDE, left : left + SIDE]
                inputs = inputs.flip(3) if torch.rand(()) < 0.5 else inputs
            batch = self.samples.call(inputs)
            yield Batch(batch.args, batch.kwargs, self.samples.labels[rows])


def train(model: nn.Module, samples: Samples) -> float:
    """In place. Returns the last fifth's mean loss."""

    def objective(batch: Batch, _: TrainingStep) -> dict[str, Tensor]:
        logits = float_outputs(batch.feed(model))[0]
        return {"loss": F.cross_entropy(logits.flatten(0, -2), batch.target.flatten())}

    device = device_of(model)
    there = Samples(samples.problem, samples.inputs.to(device), samples.labels.to(device))
    draws = _Draws(there, _STEPS[samples.problem] // _EPOCHS)
    return fit(model, objective, draws, _schedule(model, samples.problem))[-1]["loss"]


def _schedule(model: nn.Module, problem: Problem) -> Schedule:
    """As such networks are usually trained, since an optimizer leaves its mark on the weights."""
    if sum(isinstance(part, nn.BatchNorm2d) for part in model.modules()) > 1:
        return Schedule(_EPOCHS, 0.15, "sgd", largest_gradient=2.0)
    if problem == "masked bytes":
        # Adam takes thousands of steps to find the neighbours of a gap.
        return Schedule(_EPOCHS, 0.02, Muon)
    return Schedule(_EPOCHS, 3e-3, "adam", largest_gradient=1.0)
