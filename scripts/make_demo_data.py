"""Rebuild the bundled Fashion-MNIST sample: the first images of each class, from each split."""

import argparse
from pathlib import Path

import numpy as np

from gnnprune.bundled import DEMO_DATA

from fashion_mnist import DEBIAN_FOLDER, read_split

CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
PER_CLASS = {"train": 600, "test": 200}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--out", type=Path, default=DEMO_DATA)
    options = parser.parse_args()

    arrays = {"classes": np.array(CLASSES)}
    for name, split in (("train", "train"), ("test", "t10k")):
        images, labels = read_split(options.source, split)
        firsts = [np.flatnonzero(labels == label)[: PER_CLASS[name]] for label in range(10)]
        rows = np.sort(np.concatenate(firsts))
        arrays |= {f"x_{name}": images[rows], f"y_{name}": labels[rows]}
    np.savez_compressed(options.out, allow_pickle=False, **arrays)


if __name__ == "__main__":
    main()
