"""A data set of images: its splits and its classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gnnprune.data.images import ImageBatches, Preprocessing

TEST_NAMES = ("test", "val", "valid", "validation")


@dataclass(frozen=True)
class Dataset:
    """`normalised` images are the network's inputs already, and no pixels. `validation` opens a
    third split, which only a search reads. The data `names_a_test` if `test` is not just held out,
    or a validation split."""

    train: ImageBatches
    test: ImageBatches
    classes: tuple[str, ...]
    normalised: bool = False
    mixed_sizes: bool = False
    validation: Callable[[], ImageBatches] | None = None
    names_a_test: bool = True

    def map(self, change: Callable[[ImageBatches], ImageBatches]) -> "Dataset":
        validation = (lambda: change(third())) if (third := self.validation) else None
        train, test = change(self.train), change(self.test)
        return replace(self, train=train, test=test, validation=validation)

    def prepared(self, preprocessing: Preprocessing, **fields: Any) -> "Dataset":
        """Each split with this preprocessing, and these other `fields`."""
        fields |= {"preprocessing": preprocessing, "grey": len(preprocessing.mean) == 1}
        return self.map(lambda split: replace(split, **fields))

    def batches(self, preprocessing: Preprocessing) -> tuple[ImageBatches, ImageBatches]:
        """Of the training and of the test split."""
        return (prepared := self.prepared(preprocessing)).train, prepared.test

    def renumbered(self, numbers: Sequence[int], classes: tuple[str, ...]) -> "Dataset":
        """With these `classes`, of which `numbers` gives the one for each present class."""
        table = torch.tensor(numbers)
        changed = self.map(lambda x: x if x.labels is None else replace(x, labels=table[x.labels]))
        return replace(changed, classes=classes)
