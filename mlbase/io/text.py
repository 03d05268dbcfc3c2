"""Text files as editors and spreadsheets save them."""

import re
from pathlib import Path

import chardet

from mlbase.errors import InputError

# What Windows saves, by region. Each further candidate makes short files harder to tell apart.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "cp949", "gb18030", "big5hkscs", "euc_jis_2004", "koi8-r"),
)
# chardet goes by the language. Many ASCII lines would drown the few that tell, and with none, a
# lone accent would pass for any alphabet. So this one stands for them all.
_ENGLISH = b"This is a line of plain English, which is there for the sake of the shortest files."
_CONTROLS = bytes(range(32))
_CHECKED_BYTES = 2**20
_NOT_ASCII = re.compile(rb"[\x80-\xff]+")


def read_text(path: Path, largest_bytes: int = 16 * 2**20) -> str:
    """In the encoding that chardet finds. Lines end in \\n."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    if path.stat().st_size > largest_bytes:
        raise InputError(
            f"{path} is larger than {largest_bytes // 2**20} MB, the limit for its kind."
        )
    content = path.read_bytes()
    if content.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a workbook or an archive. Save it as plain text.")
    lines = [x.translate(None, _CONTROLS) for x in content.splitlines() if not x.isascii()]
    sample = content if b"\0" in content else b"\n".join([*dict.fromkeys(lines), _ENGLISH])
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS)
    if not (encoding := found["encoding"]):
        raise InputError(f"{path} is not text in an encoding that can be told. Save it as UTF-8.")
    try:
        if not encoding.lower().startswith("utf"):
            _refuse_broken_utf8(content, lines)
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}, {_explain(error)}") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path} is not text: line {line} holds a NUL. Save it as UTF-8.")
    # Files that were joined with `cat` each bring their own byte-order mark.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def _refuse_broken_utf8(content: bytes, lines: list[bytes]) -> None:
    """Any one encoding would garble some rows of a file that is partly UTF-8. In other encodings,
    few `lines` and few runs of bytes are valid UTF-8 by accident."""

    def valid_share(parts: list[bytes]) -> float:
        valid = sum(part.decode(errors="ignore").encode() == part for part in parts)
        return valid / max(1, len(parts))

    runs = _NOT_ASCII.findall(b"\n".join(lines)[:_CHECKED_BYTES])
    if valid_share(lines) >= 0.2 or valid_share(runs) > 0.5:
        content.decode("utf-8")  # It raises, with the place of the first bad byte.


def _explain(error: UnicodeDecodeError) -> str:
    line, name = error.object[: error.start].count(b"\n") + 1, error.encoding.upper()
    if error.reason in ("unexpected end of data", "truncated data"):
        return f"line {line}: the file ends inside a {name} character, so it was cut short."
    return (
        f"line {line} is not {name}, as other lines are. It was cut inside a character, or pasted "
        "in from a file in another encoding. Save all of it as UTF-8."
    )
