"""Text files as editors and spreadsheets save them."""

from pathlib import Path

import chardet

from mlbase.errors import InputError

# What Windows saves, by region. Each further candidate makes short files harder to tell apart.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "cp949", "gb18030", "big5hkscs", "euc_jis_2004", "koi8-r"),
)
_CONTROLS = bytes(range(32))
_FIRST_LINES = 4
# In other encodings, fewer than this share of the words are valid UTF-8 by accident.
_UTF8_SHARE = 0.2


def read_text(path: Path, largest_bytes: int = 16 * 2**20) -> str:
    """In the encoding that chardet finds. Lines end in \\n."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    if path.stat().st_size > largest_bytes:
        raise InputError(f"{path} is larger than {largest_bytes >> 20} MB, the limit for its kind.")
    content = path.read_bytes()
    if content.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a workbook or an archive. Save it as plain text.")
    sample = content if b"\0" in content else _telling_lines(content)
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS)
    if not (encoding := found["encoding"]):
        raise InputError(f"{path} is not text in an encoding that can be told. Save it as UTF-8.")
    try:
        if not encoding.lower().startswith("utf"):
            _refuse_broken_utf8(content, sample)
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"{path}, line {line} is not {error.encoding.upper()}, as the rest is. It was cut "
            "inside a character, or pasted in from another encoding. Save all of it as UTF-8."
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path} is not text: line {line} holds a NUL. Save it as UTF-8.")
    # Files that were joined with `cat` each bring their own byte-order mark.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def _telling_lines(content: bytes) -> bytes:
    """chardet goes by the language. Many ASCII lines would drown the few that tell, and with none,
    a lone accent would pass for any alphabet. So the first lines stay, and two words of English."""
    lines = (x for n, x in enumerate(content.splitlines()) if n < _FIRST_LINES or not x.isascii())
    return b"\n".join([*dict.fromkeys(x.translate(None, _CONTROLS) for x in lines), b"the end"])


def _refuse_broken_utf8(content: bytes, sample: bytes) -> None:
    """Any one encoding would garble some rows of a file that is partly UTF-8."""
    words = {word for word in sample.split() if not word.isascii()}
    if sum(x.decode(errors="ignore").encode() == x for x in words) >= _UTF8_SHARE * len(words):
        content.decode()  # It raises, with the place of the first bad byte.
