"""Printing beside progress bars."""

import sys

from tqdm import tqdm


def say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()
