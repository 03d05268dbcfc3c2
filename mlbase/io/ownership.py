"""Which files gnnprune wrote, and so may replace or delete. Every other file is the user's.

A file is ours if its stamp fits it. One whose format has no room for a stamp, such as a CSV, has
its checksum in a list in its folder.
"""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlbase.errors import InputError
from mlbase.io.stamps import file_checksum, is_stamped
from mlbase.io.unstamped import has_our_form

CHECKSUMS_FILE = ".gnnprune-checksums.json"
FOLDER_LISTING = ".gnnprune-export.json"
SCRATCH_PREFIX = ".partial-gnnprune-"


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


def folder_checksums(folder: Path) -> dict[str, int]:
    return {name: file_checksum(path) for name, path in _files_under(folder)}


def check_replaceable(folder: Path) -> None:
    """Refuse unless the folder is new, empty, or holds only files that its own listing has."""
    check_writable(folder)
    listing, listed = folder / FOLDER_LISTING, {}
    if is_ours(listing):
        listed = json.loads(listing.read_bytes())["folder"] | {
            FOLDER_LISTING: file_checksum(listing)
        }
    for name, path in _files_under(folder):
        if name not in listed or path.is_symlink() or file_checksum(path) != listed[name]:
            what = "was changed since it was exported" if name in listed else "no export wrote"
            raise InputError(f"{folder} holds {name}, which {what}. Give a new or empty folder.")


def _files_under(folder: Path) -> Iterator[tuple[str, Path]]:
    """Less what a killed write, or a file manager, has left."""
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        is_stray = name.startswith(SCRATCH_PREFIX) or path.name == ".DS_Store"
        if not is_stray and (path.is_symlink() or not path.is_dir()):
            yield name, path


def _is_placeholder(path: Path) -> bool:
    """`tempfile` and `mktemp` reserve a name with an empty file."""
    return not path.is_symlink() and path.is_file() and not path.stat().st_size
