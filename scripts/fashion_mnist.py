"""Reads Fashion-MNIST as Debian's `dataset-fashion-mnist` package installs it."""

import gzip
from pathlib import Path

import numpy as np

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Images (N, 28, 28) and labels (N,), both uint8, of the split `train` or `t10k`."""

    def payload(name: str, header_bytes: int) -> np.ndarray:
        path = folder / f"{split}-{name}-ubyte.gz"
        if not path.is_file():
            raise SystemExit(f"{path} is missing. Run: apt-get install dataset-fashion-mnist")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)[header_bytes:].copy()

    return payload("images-idx3", 16).reshape(-1, 28, 28), payload("labels-idx1", 8)
