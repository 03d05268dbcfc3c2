"""Atomic, versioned, pickle-free files."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from trainloop.errors import InputError

FORMAT = 1
_HEADER_KEY = "gnnprune"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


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
    header = json.dumps({"format": FORMAT, "kind": kind, **details})
    # The copies also separate tied weights, which safetensors refuses.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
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
    return tensors, details


def _parse(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by gnnprune: it has no format version.")
    if content["format"] > FORMAT:
        raise InputError(
            f"{path} has format {content['format']}, and this release reads up to {FORMAT}. "
            "Upgrade gnnprune."
        )
    return content
