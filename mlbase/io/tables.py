"""CSV and TSV files that may have been through a spreadsheet."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlbase.errors import InputError
from mlbase.io.text import read_text
from mlbase.io.writing import write_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_GROUPING = re.compile(r"[\s'\u2019]")
_EMPTY = ("", "-", "\u2013", "\u2014", "n/a", "na", "#n/a", "nan", "none", "null")


def write_table(path: Path, rows: Iterable[Sequence[object]], delimiter: str = ",") -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and len(value) > 1 and value.startswith(_FORMULA_STARTS)
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(map(cell, r) for r in rows)
    write_text(path, text.getvalue())


@dataclass(frozen=True)
class Row:
    """Cells by `column_key`. `where` names the file and the line."""

    cells: dict[str, str]
    where: str
    decimal_comma: bool

    def text(self, column: str) -> str | None:
        """None for a blank cell, a dash, or a column that the file lacks."""
        text = self.cells.get(column_key(column), "")
        return None if text.lower() in _EMPTY else text.removeprefix("'")

    def number(self, column: str) -> float:
        text = _GROUPING.sub("", self.text(column) or "").replace("\u2212", "-")
        mark, group = (",", ".") if self.decimal_comma else (".", ",")
        if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({re.escape(group)}\d{{3}})+([{mark}]\d*)?%?", text):
            text = text.replace(group, "")
        try:
            value = math.nan if group in text else float(text.replace(mark, ".").removesuffix("%"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(column, "a number")
        return value

    def count(self, column: str) -> int:
        value = self.number(column)
        if value < 0 or not value.is_integer():
            raise self.error(column, "a whole number")
        return int(value)

    def error(self, column: str, expected: str) -> InputError:
        found = self.cells.get(column_key(column), "")
        return InputError(f"{self.where}: {column} must be {expected}, not '{found}'.")


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def split_rows(text: str, path: Path, **dialect: Any) -> list[tuple[int, list[str]]]:
    """Each row's first line, and its cells. `dialect` is as for `csv.reader`."""
    reader, rows = csv.reader(io.StringIO(text), **dialect), []
    limit, line = csv.field_size_limit(len(text) + 1), 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quote opens a cell and does not end it. Within quotes, write "
            "a text's own quotes twice."
        ) from error
    finally:
        csv.field_size_limit(limit)
    return rows


def read_table(path: Path, columns: Sequence[str], fractional: Sequence[str]) -> list[Row]:
    """The rows below the header that has these `columns`, in any order and letter case.

    Titles above the header, blank rows and repeats of the header are skipped. The `fractional`
    columns show whether the file has decimal commas.
    """
    text, wanted = read_text(path), set(map(column_key, columns))
    found: set[str] = set()
    for delimiter in ",;\t|":
        rows = split_rows(text, path, delimiter=delimiter, skipinitialspace=True)
        lines = [(number, [cell.strip() for cell in cells]) for number, cells in rows]
        for start, (_, line) in enumerate(lines):
            header = [column_key(cell) for cell in line]
            found = max(found, wanted.intersection(header), key=len)
            if wanted <= set(header):
                return _rows(path, header, lines[start + 1 :], list(map(column_key, fractional)))
    missing = ", ".join(f"'{name}'" for name in columns if column_key(name) not in found)
    raise InputError(f"{path} has no header with all the columns. It lacks {missing}.")


def _rows(
    path: Path, header: list[str], lines: list[tuple[int, list[str]]], fractional: list[str]
) -> list[Row]:
    if repeated := [key for key in header if key and header.count(key) > 1]:
        raise InputError(f"{path} has the column '{repeated[0]}' twice.")
    table = {}
    for number, line in lines:
        if any(line[len(header) :]):
            raise InputError(f"{path}, line {number}: there are more cells than columns.")
        if any(line) and [column_key(cell) for cell in line] != header:
            table[f"{path}, line {number}"] = dict(zip(header, line, strict=False))
    figures = [cells.get(key, "") for cells in table.values() for key in fractional]
    decimal_comma = any(figure.rfind(",") > figure.rfind(".") for figure in figures)
    return [Row(cells, where, decimal_comma) for where, cells in table.items()]
