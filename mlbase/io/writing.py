"""The only code that replaces or deletes a file. It touches none that is the user's."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mlbase.io import stamps
from mlbase.io.ownership import (
    CHECKSUMS_FILE,
    FOLDER_LISTING,
    SCRATCH_PREFIX,
    check_replaceable,
    check_writable,
    folder_checksums,
    is_ours,
    listed_checksums,
)
from mlbase.io.stamps import Stamp, file_checksum, is_stamped
from mlbase.ranks import is_leader


@contextmanager
def staged(folder: Path, last: str = "") -> Iterator[Path]:
    """Yield an empty folder. On rank 0, its files move into `folder` once the block has finished,
    if every one of them may. The one that is named `last` arrives last."""
    if not is_leader():
        with tempfile.TemporaryDirectory() as discarded:
            yield Path(discarded)
        return
    check_writable(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=folder) as scratch:
            yield Path(scratch)
            # A write within the block lists its checksums here, and `_move` lists them again.
            unwanted = {CHECKSUMS_FILE} - {last}
            written = (x for x in Path(scratch).iterdir() if x.name not in unwanted)
            _move(sorted(written, key=lambda path: (path.name == last, path)), folder)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise OSError(error.errno, f"{folder / last} could not be written: {reason}") from error


@contextmanager
def atomic(path: Path, stamp: Stamp | None = None) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block finishes, and on rank 0.

    It has the same name, so other files that the block writes beside it can refer to each other.
    Without a `stamp`, a list of checksums appears in the folder.
    """
    with staged(path.parent, path.name) as scratch:
        yield scratch / path.name
        if stamp:
            for file in scratch.iterdir():
                (stamp if file.name == path.name else stamps.TRAILER).put_on(file)


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` if the block finishes. That may hold
    nothing but what this wrote there before."""
    check_replaceable(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # A mount point cannot be renamed, nor should a folder that someone is in.
    home = folder if folder.exists() else folder.parent
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=home) as scratch:
        (new := Path(scratch, "new")).mkdir()
        yield new
        listing = {"folder": folder_checksums(new)}
        write_text(new / FOLDER_LISTING, json.dumps(listing, indent=1), stamps.JSON)
        check_replaceable(folder)
        if not folder.exists():
            new.rename(folder)
            return
        for path in [x for x in folder.iterdir() if x != Path(scratch)]:
            path.rename(Path(scratch, f"old-{path.name}"))
        for path in sorted(new.iterdir(), key=lambda path: path.name != FOLDER_LISTING):
            path.rename(folder / path.name)


def remove_tree(folder: Path, lock: str) -> None:
    """Its `lock`, every file under it that is ours, and the folders that this empties."""
    (folder / lock).unlink(missing_ok=True)
    for inner in sorted((x for x in folder.glob("**/") if not x.is_symlink()), reverse=True):
        remove_leftovers(inner)
        remove_files(inner, [x.name for x in inner.iterdir() if x.name != CHECKSUMS_FILE])
        if inner.exists() and not any(inner.iterdir()):
            inner.rmdir()


def write_text(path: Path, text: str, stamp: Stamp | None = None) -> None:
    with atomic(path, stamp) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def append_bytes(path: Path, content: bytes) -> None:
    check_writable(path.parent, [path.name])
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(content)


def copy_files(source: Path, target: Path, names: Iterable[str]) -> None:
    """Those of the names that `source` has."""
    with staged(target) as scratch:
        for name in names:
            if (source / name).exists():
                shutil.copyfile(source / name, scratch / name)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Those of the names that are ours, and the folder if they were all that it held."""
    own = [folder / name for name in names if is_ours(folder / name)]
    if own and {*folder.iterdir()} - {*own} == {listing := folder / CHECKSUMS_FILE}:
        own += [listing] * is_ours(listing)
    for path in own:
        path.unlink()
    if own and not folder.is_symlink() and not any(folder.iterdir()):
        folder.rmdir()


def remove_leftovers(folder: Path) -> None:
    """What a killed process was writing in a folder that no other process writes to now."""
    for scratch in sorted(folder.glob(f"{SCRATCH_PREFIX}*")):
        if scratch.is_dir() and not scratch.is_symlink():
            shutil.rmtree(scratch)


def _move(files: Sequence[Path], folder: Path) -> None:
    for file in files:
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
    check_writable(folder, [file.name for file in files])
    if unstamped := [file for file in files if not is_stamped(file)]:
        _list_checksums(unstamped, folder)
    for file in files:
        file.replace(folder / file.name)


def _list_checksums(files: Sequence[Path], folder: Path) -> None:
    """With those of the files that they replace, so that after a kill each is still ours."""
    listed = listed_checksums(folder)
    for file in files:
        versions = (folder / file.name, file)
        listed[file.name] = [file_checksum(path) for path in versions if path.exists()]
    write_text(folder / CHECKSUMS_FILE, json.dumps({"files": listed}, indent=1), stamps.JSON)
