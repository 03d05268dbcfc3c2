"""How a CSV or TSV file is written, and whether each of its rows fits its header."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainloop.errors import InputError

_QUOTED_CELL = re.compile(r'"([^"]|"")*"')


@dataclass(frozen=True)
class Dialect:
    columns: tuple[str, ...]
    delimiter: str
    quoting: int


def find_dialect(text: str, path: Path) -> Dialect:
    """`text` starts with the header. Readers would shift or join the cells of a row that does not
    fit it, so such a row is an error."""
    header = text.partition("\n")[0]
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=header.count)
    literal = delimiter == "\t" and _quotes_are_text(text)
    quoting = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    (_, names), *rows = _rows(text, path, delimiter, quoting)
    for line, cells in rows:
        if len(cells) != len(names):
            raise InputError(
                f"{path}, line {line} has {len(cells)} cell(s), and the header {len(names)}. The "
                f"first line must name the columns, and a text that holds {delimiter!r} or a line "
                "break needs double quotes around it."
            )
    columns = tuple(name.strip() or f"unnamed {index}" for index, name in enumerate(names))
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise InputError(f"{path} has the column '{repeated[0]}' twice.")
    return Dialect(columns, delimiter, quoting)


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


def _rows(text: str, path: Path, delimiter: str, quoting: int) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    limit, line = csv.field_size_limit(len(text) + 1), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quote opens a cell and does not end it. Within quotes, write "
            "a text's own quotes twice."
        ) from error
    finally:
        csv.field_size_limit(limit)
