"""A checksum inside a file. It shows that gnnprune wrote the file and that nobody changed it since,
wherever it has been moved or copied."""

import json
import mmap
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

MARK = b"gnnprune crc32:"
JSON_KEY, HEADER_KEY = "written_by", "gnnprune"
_DIGITS, _TAIL_BYTES = 8, 64
_STAMP = re.compile(MARK + rb"([0-9a-f]{%d})" % _DIGITS)

Content = bytes | mmap.mmap


@dataclass(frozen=True)
class Stamp:
    """What a format needs around the checksum, so that its readers pass over it. It ends the file,
    in place of the last `replaces` bytes."""

    before: bytes
    after: bytes = b""
    replaces: int = 0

    def put_on(self, path: Path) -> None:
        with path.open("rb+") as file:
            file.seek(-self.replaces, 2)
            file.write(self.before + MARK)
            file.flush()
            with mapped(path) as content:
                checksum = zlib.crc32(self.after, zlib.crc32(content))
            file.write(b"%08x" % checksum + self.after)


JSON = Stamp(f',\n "{JSON_KEY}": "'.encode(), b'"\n}\n', replaces=len("\n}"))
"""The last key of an object that `json.dumps` indented."""
MARKUP = Stamp(b"\n<!-- ", b" -->\n")
ONNX = Stamp(bytes([6 << 3 | 2, len(MARK) + _DIGITS]))
"""The model's `doc_string`, which is field 6. Protobuf takes fields in any order."""
TRAILER = Stamp(b"\n% ", b"\n")
"""For formats that say where their content ends, and for those whose comments start with %."""


@contextmanager
def mapped(path: Path) -> Iterator[Content]:
    """The bytes of a file that may be larger than memory."""
    if not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def file_checksum(path: Path) -> int:
    with mapped(path) as content:
        return zlib.crc32(content)


def tensor_checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def is_stamped(path: Path) -> bool:
    """Whether the file holds a checksum of ours that fits it."""
    with mapped(path) as content:
        if stamp := _STAMP.search(tail := content[-_TAIL_BYTES:]):
            with memoryview(content)[: len(content) - len(tail) + stamp.start(1)] as head:
                return zlib.crc32(tail[stamp.end() :], zlib.crc32(head)) == int(stamp[1], 16)
        has_header = content[8:9] == b"{"
    return has_header and _has_stamped_tensors(path)


def _has_stamped_tensors(path: Path) -> bool:
    """Nothing may follow the tensors of a safetensors file, so its checksum is in the header."""
    try:
        with safe_open(path, framework="pt") as file:
            stated = json.loads((file.metadata() or {})[HEADER_KEY])
            found = tensor_checksum({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        # The first release's scorer has no checksum.
        return "kind" in stated and stated.get("crc32", found) == found
    except (SafetensorError, KeyError, ValueError, TypeError):
        return False
