"""The cells of a CSV or TSV file of texts, each as it is written."""

import csv
import re
from pathlib import Path

from mlbase.errors import InputError
from mlbase.io.tables import split_rows

_QUOTED_CELL = re.compile(r'"([^"]|"")*"')
_NUMBER = re.compile(r"\s*-?\d[\d.]*\s*")

Rows = list[tuple[int, list[str]]]


def csv_columns(text: str, path: Path) -> dict[str, list[str]]:
    """A row that does not fit the header would shift or join cells, so it is an error."""
    header = text.lstrip("\n").partition("\n")[0]
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=header.count)
    literal = delimiter == "\t" and _quotes_are_text(text)
    quoting = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    found = split_rows(text, path, delimiter=delimiter, quoting=quoting, strict=True)
    filled = [(line, cells) for line, cells in found if any(map(str.strip, cells))]
    names = filled[0][1] if filled else []
    # Files that were joined with `cat` repeat the header.
    if not (rows := [(line, cells) for line, cells in filled if cells != names]):
        raise InputError(f"{path} has a header and no rows.")
    for line, cells in rows:
        if len(cells) != len(names):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cell(s), and the header {len(names)}. The "
                f"first line must name the columns, and a text that holds {delimiter!r} or a line "
                "break needs double quotes around it."
            )
    _check_none_joined(rows, delimiter, path)
    columns = [name.strip() or f"unnamed {index}" for index, name in enumerate(names)]
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise InputError(f"{path} has the column '{repeated[0]}' twice.")
    return {name: [cells[index] for _, cells in rows] for index, name in enumerate(columns)}


def _check_none_joined(rows: Rows, delimiter: str, path: Path) -> None:
    """Two stray quotes make one cell of all that lies between them. That is valid CSV, and shows
    only in that each of the cell's lines would be a row like the others."""
    broken = [(line, cells) for line, cells in rows if any("\n" in cell for cell in cells)]
    if not broken or (width := len(rows[0][1])) == 1:
        return
    seen = [{_kind(cells[index]) for _, cells in rows} - {""} for index in range(width)]
    for line, cells in broken:
        parts = [part.split(delimiter) for part in delimiter.join(cells).split("\n") if part]
        if len(parts) < 2 or any(len(part) < width for part in parts):
            continue
        # The text may hold delimiters, so the cells after it are counted from the line's end.
        text = next(index for index, cell in enumerate(cells) if "\n" in cell)
        others = [*range(text), *range(text + 1 - width, 0)]
        has_label = any(all(_kind(part[x]) in seen[x] for part in parts) for x in others)
        # In a table of pairs, with no label, only the count of cells can show it.
        are_rows = len(parts) > 2 and all(len(part) == width for part in parts)
        if has_label or (are_rows and len(broken) == 1 and all(" " in cell for cell in cells)):
            raise InputError(
                f"{path}, line {line}: a quote opens a cell that takes in the next "
                f"{len(parts) - 1} row(s). Put a text that holds quotes in quotes, and write its "
                "own twice. If it is one text, give the data as .jsonl."
            )


def _kind(cell: str) -> str:
    return "0" if _NUMBER.fullmatch(cell) else cell.strip()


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
