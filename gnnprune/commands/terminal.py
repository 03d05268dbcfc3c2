"""Printing beside progress bars."""

import sys

from tqdm import tqdm

from mlbase.ranks import is_leader


def say(text: str) -> None:
    if is_leader():
        tqdm.write(text)
        sys.stdout.flush()


def warn(text: object) -> None:
    if is_leader():
        tqdm.write(f"warning: {text}", sys.stderr)
