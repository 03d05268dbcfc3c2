"""CSV and TSV files, as programs publish them and as spreadsheets save them."""

import csv
import io
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mlbase.errors import InputError
from mlbase.io.writing import write_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')
_NUMBER = re.compile(r"\s*-?\d[\d.]*\s*")
_STRAY_QUOTES = "Put a text that holds quotes in quotes, and write its own twice."

Rows = dict[int, list[str]]
"""The cells of each row, by its first line."""


def write_table(path: Path, rows: Iterable[Sequence[object]], delimiter: str = ",") -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and len(value) > 1 and value.startswith(_FORMULA_STARTS)
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(map(cell, r) for r in rows)
    write_text(path, text.getvalue())


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def parse_number(text: str, *, decimal_comma: bool) -> float:
    """NaN if it is none. Thousands may be set apart by spaces, apostrophes or the other mark."""
    text = re.sub(r"[\s'\u2019]", "", text).replace("\u2212", "-")
    mark, group = (",", ".") if decimal_comma else (".", ",")
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{mark}]\d*)?", text):
        text = text.replace(group, "")
    try:
        return math.nan if group in text else float(text.replace(mark, "."))
    except ValueError:
        return math.nan


def parse_table(text: str, path: Path, required: Sequence[str] = ()) -> tuple[list[str], Rows]:
    """The columns' names, and each cell as it is written. Blank rows and repeats of the header,
    which `cat` leaves, are passed over.

    The header is the first row with the `required` columns, in any order and letter case. Such
    a table may have titles, short rows of notes and padded cells. In any other, a row that does
    not fit the header would shift or join texts, so it is an error.
    """
    exact = not required
    delimiter, start = _find_header(text, path, required)
    literal = exact and delimiter == "\t" and _quotes_are_text(text)
    form = {"delimiter": delimiter, "quoting": csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL}
    rows = dict(_rows(text, path, **form, strict=exact, skipinitialspace=not exact))
    header = rows[start]
    rows = {line: cells for line, cells in rows.items() if line > start and cells != header}
    names = [name.strip() or f"unnamed {index}" for index, name in enumerate(header)]
    keys = names if exact else [column_key(name) or name for name in names]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{path} has the column '{repeated[0]}' twice.")
    if not rows:
        raise InputError(f"{path} has a header and no rows.")
    for line, cells in rows.items():
        if len(cells) != len(names) and (exact or "".join(cells[len(names) :]).strip()):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cell(s), and the header {len(names)}. The "
                f"header must name the columns, and a cell that holds {delimiter!r} or a line "
                "break needs double quotes around it."
            )
    if exact:
        _check_none_joined(rows, len(names), delimiter, path)
    return names, rows


def _rows(text: str, path: Path, **form: Any) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), **form), 1
    limit = csv.field_size_limit(len(text) + 1)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        problem = f"a quote opens a cell and does not end it. {_STRAY_QUOTES}"
        raise InputError(f"{path}, line {line}: {problem}") from error
    finally:
        csv.field_size_limit(limit)


def _find_header(text: str, path: Path, required: Sequence[str]) -> tuple[str, int]:
    """The delimiter that gives it the most columns, and its line."""
    headers, lacking = [], list(required)
    for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        for line, cells in _rows(text, path, delimiter=delimiter, skipinitialspace=True):
            keys = set(map(column_key, cells))
            if not (own := [name for name in required if column_key(name) not in keys]):
                headers.append((len(cells), delimiter, line))
                break
            lacking = min(lacking, own, key=len)
    if not headers:
        raise InputError(f"{path} has no header. It lacks {', '.join(map(repr, lacking))}.")
    return max(headers, key=lambda header: header[0])[1:]


def _check_none_joined(rows: Rows, width: int, delimiter: str, path: Path) -> None:
    """Two stray quotes make one cell of all that lies between them. That is valid CSV, and shows
    only in that each of the cell's lines would be a row like the others."""

    def kind(cell: str) -> str:
        return "0" if _NUMBER.fullmatch(cell) else cell.strip()

    if not (broken := {line: cells for line, cells in rows.items() if "\n" in "".join(cells)}):
        return
    if width == 1:
        warnings.warn(
            f"{path}, line {min(broken)}: quotes make one text of several lines, as in "
            f"{len(broken)} row(s) in all. If each line is a text: {_STRAY_QUOTES}",
            stacklevel=2,
        )
        return
    seen = [{kind(cells[index]) for cells in rows.values()} - {""} for index in range(width)]
    for line, cells in broken.items():
        parts = [part.split(delimiter) for part in delimiter.join(cells).split("\n") if part]
        if len(parts) < 2 or any(len(part) < width for part in parts):
            continue
        # The text may hold delimiters, so the cells after it are counted from the line's end.
        text = next(index for index, cell in enumerate(cells) if "\n" in cell)
        others = [*range(text), *range(text + 1 - width, 0)]
        has_label = any(all(kind(part[x]) in seen[x] for part in parts) for x in others)
        # In a table of pairs, with no label, only the count of cells can show it.
        are_rows = len(parts) > 2 and all(len(part) == width for part in parts)
        if has_label or (are_rows and len(broken) == 1 and all(" " in cell for cell in cells)):
            raise InputError(
                f"{path}, line {line}: a quote opens a cell that takes in the next "
                f"{len(parts) - 1} row(s). {_STRAY_QUOTES} If it is one text, use .jsonl."
            )


def _quotes_are_text(text: str) -> bool:
    """Published TSV files leave a text's own quotes as they are. Spreadsheets put such a text in
    quotes and double its own, and also quote a text that holds a tab or a line break."""
    rows = [line.split("\t") for line in text.split("\n") if line.strip()]
    with_quotes = [cell for row in rows for cell in row if '"' in cell]
    if any(len(row) != len(rows[0]) for row in rows):
        return False
    if not all(map(_QUOTED_CELL.fullmatch, with_quotes)):
        return True
    return not any('"' in name for name in rows[0]) and not any('""' in x for x in with_quotes)
