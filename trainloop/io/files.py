"""Atomic, versioned, pickle-free files."""

import json
import os
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from trainloop.errors import InputError, explain
from trainloop.ranks import is_leader

FORMAT = 2
TEMPORARY_PREFIX = ".partial-"
_HEADER_KEY = "gnnprune"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block finishes, and on rank 0.

    It has the same name, so other files that the block writes beside it can refer to each other.
    They arrive first.
    """
    if not is_leader():
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder) / path.name
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path.parent) as folder:
            yield (temporary := Path(folder) / path.name)
            written = [*(set(Path(folder).iterdir()) - {temporary}), temporary]
            for own in written:
                with own.open("rb+") as file:
                    os.fsync(file.fileno())
            for own in written:
                own.replace(path.with_name(own.name))
    except OSError as error:
        raise OSError(error.errno, f"{path} could not be written: {error.strerror}") from error


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    return _parse(path.read_bytes(), path)


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], **details: Any) -> None:
    """Write a safetensors file whose header holds the format, the `kind` and the details."""
    # The copies also separate tied weights, which safetensors refuses.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = json.dumps({"format": FORMAT, "kind": kind, "crc32": _checksum(copies), **details})
    with atomic(path) as temporary:
        temporary.write_bytes(save(copies, {_HEADER_KEY: header}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header of a file from `write_tensors`."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    try:
        with safe_open(path, framework="pt") as file:
            header = (file.metadata() or {}).get(_HEADER_KEY)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is not a {kind} file: {error}") from error
    details = _parse(header, path) if header else {}
    if details.get("kind") != kind:
        raise InputError(f"{path} is not a gnnprune {kind} file.")
    if "crc32" in details and details["crc32"] != _checksum(tensors):
        raise InputError(f"{path} is damaged: its checksum does not match.")
    return tensors, details


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Around code that takes a file's content apart, and fails if a part is missing or odd."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"{type(error).__name__}: {explain(error)}"
        problem = f"it lacks {error}" if isinstance(error, KeyError) else cause
        raise InputError(f"{path} is damaged, or does not fit: {problem}") from error


def check_format(version: object, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by gnnprune: it has no format version.")
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade gnnprune."
        )


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _parse(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    check_format(content.get("format") if isinstance(content, dict) else None, path)
    return content
