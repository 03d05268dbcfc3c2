"""Text files as editors and spreadsheets save them."""

import math
from pathlib import Path

from charset_normalizer import from_bytes

from trainloop.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path, largest_bytes: int = 16 * 2**20) -> str:
    """UTF-8 with or without a byte-order mark, UTF-16, or Windows-1252. Lines end in \\n."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    if path.stat().st_size > largest_bytes:
        raise InputError(
            f"{path} is larger than {largest_bytes // 2**20} MB, the limit for its kind."
        )
    content = path.read_bytes()
    if content.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a workbook or an archive. Save it as plain text.")
    # Short files mislead the library's guess at a language. Valid UTF-8 is never an accident.
    readings = from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    found = max(readings, key=lambda reading: reading.multi_byte_usage, default=None)
    if found is None or "\0" in str(found):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252.")
    return str(found).replace("\r\n", "\n").replace("\r", "\n")
