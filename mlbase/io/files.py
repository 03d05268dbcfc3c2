"""Versioned, pickle-free files."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mlbase.errors import InputError, explain
from mlbase.io import stamps
from mlbase.io.stamps import HEADER_KEY, JSON_KEY, tensor_checksum
from mlbase.io.writing import atomic, write_text

FORMAT = 3


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **content}, indent=1, allow_nan=False)
    write_text(path, text, stamps.JSON)


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    return _parse(path.read_bytes(), path)


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], **details: Any) -> None:
    """Write a safetensors file whose header holds the format, the `kind` and the details."""
    # The copies also separate tied weights, which safetensors refuses.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {"format": FORMAT, "kind": kind, "crc32": tensor_checksum(copies), **details}
    with atomic(path) as temporary:
        temporary.write_bytes(save(copies, {HEADER_KEY: json.dumps(header)}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header of a file from `write_tensors`."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    try:
        with safe_open(path, framework="pt") as file:
            header = (file.metadata() or {}).get(HEADER_KEY)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is not a {kind} file: {error}") from error
    details = _parse(header, path) if header else {}
    if details.get("kind") != kind:
        raise InputError(f"{path} is not a gnnprune {kind} file.")
    if "crc32" in details and details["crc32"] != tensor_checksum(tensors):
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


def _parse(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    check_format(content.get("format") if isinstance(content, dict) else None, path)
    content.pop(JSON_KEY, None)
    return content
