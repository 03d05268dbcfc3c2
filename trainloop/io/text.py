"""Text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from trainloop.errors import InputError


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
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252.")
