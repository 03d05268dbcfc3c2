"""Which files gnnprune wrote, and so may replace or delete. Every other file is the user's.

A file is ours if its stamp fits it. One whose format has no room for a stamp, such as a CSV, has
its checksum in a list in its folder.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from mlbase.errors import InputError
from mlbase.io.stamps import file_checksum, is_stamped
from mlbase.io.unstamped import has_our_form

CHECKSUMS_FILE = ".gnnprune-checksums.json"


def is_ours(path: Path) -> bool:
    """We make no links, so a link is the user's wherever it leads."""
    if path.is_symlink() or not path.is_file():
        return False
    if is_stamped(path):
        return True
    if listed := listed_checksums(path.parent).get(path.name):
        return file_checksum(path) in listed
    return has_our_form(path)


def listed_checksums(folder: Path) -> dict[str, list[int]]:
    path = folder / CHECKSUMS_FILE
    return json.loads(path.read_bytes())["files"] if path.is_file() and is_stamped(path) else {}


def check_writable(folder: Path, names: Sequence[str] = ()) -> None:
    """Refuse if writing these into the folder would replace something of the user's. Call it
    before long work: the writing itself checks only when the files are ready."""
    for path in (folder, *((folder / name).parent for name in names)):
        nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
        if not nearest.is_dir():
            raise InputError(f"{nearest} is not a folder. Move it, or write elsewhere.")
    for path in (folder / name for name in names):
        if not os.path.lexists(path) or _is_placeholder(path) or is_ours(path):
            continue
        if path.is_symlink() or not path.is_file():
            what = "a link" if path.is_symlink() else "a folder" if path.is_dir() else "no file"
        else:
            what = "a file that gnnprune did not write, or that was changed since"
        raise InputError(f"{path} is {what}, so it is not replaced. Move it, or write elsewhere.")


def _is_placeholder(path: Path) -> bool:
    """`tempfile` and `mktemp` reserve a name with an empty file."""
    return not path.is_symlink() and path.is_file() and not path.stat().st_size
