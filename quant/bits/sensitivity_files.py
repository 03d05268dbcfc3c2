"""Sensitivities as one CSV per precision. `docs/files.md` gives the layout."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlbase.errors import InputError
from mlbase.io.tables import column_key, parse_number, parse_table, write_table
from mlbase.io.text import read_text
from quant.bits.sensitivity import LayerTrials, Outcome, Sensitivities

_ELEMENTS = "Parameters Size [Elements]"
_COLUMNS = ("base precision", "replaced layer", "accuracy", "loss", _ELEMENTS, "MACs")
_REPLACED = "replaced precision"
_EMPTY = ("", "-", "\u2013", "\u2014", "n/a", "na", "#n/a", "nan", "none", "null")
_IN_NAME = re.compile(r"(?:^|[^a-z0-9])(?:w(\d)|a\dw(\d)|(\d)[-_ ]?bits?)(?![0-9])", re.IGNORECASE)


def sensitivity_file(bits: int) -> str:
    return f"sensitivity-{bits}bit.csv"


def write_sensitivities(folder: Path, found: Sensitivities) -> list[Path]:
    """The first row is the baseline."""
    paths = []
    for bits in found.precisions[1:]:
        rows: list[Sequence[object]] = [(*_COLUMNS, _REPLACED)]
        rows.append((found.base, "-", *_cells(found.baseline), "-", "-", bits))
        rows += [
            (found.base, x.layer, *_cells(x.outcomes[bits]), x.elements, x.macs, bits)
            for x in found.layers
        ]
        paths.append(folder / sensitivity_file(bits))
        write_table(paths[-1], rows)
    return paths


def _cells(outcome: Outcome) -> tuple[object, object]:
    return "-" if outcome.accuracy is None else outcome.accuracy, outcome.loss


def read_sensitivities(paths: Sequence[Path], precisions: Sequence[int] = ()) -> Sensitivities:
    """A file's precision is its `replaced precision` column, else its place in `precisions` (after
    the base one), else a `4bit` or `W4` in its name."""
    if precisions and len(precisions) != len(paths) + 1:
        raise InputError(f"{len(paths)} file(s) need {len(paths) + 1} precisions, the base first.")
    first, *others = tables = [
        _read(path, precisions[index + 1] if precisions else None)
        for index, path in enumerate(paths)
    ]
    by_name = {layer.layer: layer for layer in first.layers}
    outcomes = {name: dict(layer.outcomes) for name, layer in by_name.items()}
    for path, table in zip(paths[1:], others, strict=True):
        sizes = [{(x.layer, x.elements) for x in t.layers} for t in (first, table)]
        if differing := sizes[0] ^ sizes[1]:
            raise InputError(f"{path} and {paths[0]} differ at the layer {min(differing)[0]}.")
        if table.base != first.base:
            raise InputError(f"{path} and {paths[0]} have different base precisions.")
        for layer in table.layers:
            outcomes[layer.layer] |= {
                bits: _rebased(outcome, table.baseline, first.baseline)
                for bits, outcome in layer.outcomes.items()
            }
    widths = [first.base, *(table.precisions[1] for table in tables)]
    if len(set(widths)) < len(widths) or (precisions and sorted(precisions) != sorted(widths)):
        raise InputError(f"The files hold the precisions {widths}: each asked one must come once.")
    layers = (LayerTrials(n, x.elements, x.macs, outcomes[n]) for n, x in by_name.items())
    return Sensitivities(first.base, first.baseline, tuple(layers))


def _rebased(outcome: Outcome, own: Outcome, shared: Outcome) -> Outcome:
    """Each file's rises count from its own baseline."""
    if own == shared:
        return outcome
    accuracy = None
    if outcome.accuracy is not None and own.accuracy is not None and shared.accuracy is not None:
        accuracy = outcome.accuracy - own.accuracy + shared.accuracy
    return Outcome(accuracy, outcome.loss - own.loss + shared.loss)


@dataclass(frozen=True)
class _Row:
    """Cells by `column_key`. `where` names the file and the line."""

    cells: dict[str, str]
    where: str
    decimal_comma: bool

    def text(self, column: str) -> str:
        """Empty for a blank cell, a dash, or a column that the file lacks."""
        text = self.cells.get(column_key(column), "")
        return "" if text.lower() in _EMPTY else text.removeprefix("'")

    def number(self, column: str) -> float:
        value = parse_number(self.text(column).removesuffix("%"), decimal_comma=self.decimal_comma)
        if not math.isfinite(value):
            raise self.error(column, "a number")
        return value

    def count(self, column: str) -> int:
        if (value := self.number(column)) < 0 or not value.is_integer():
            raise self.error(column, "a whole number")
        return int(value)

    def outcome(self) -> Outcome:
        accuracy = self.number("accuracy") if self.text("accuracy") else None
        return Outcome(accuracy, self.number("loss"))

    def error(self, column: str, expected: str) -> InputError:
        found = self.cells.get(column_key(column), "")
        return InputError(f"{self.where}: {column} must be {expected}, not '{found}'.")


def _rows(path: Path) -> list[_Row]:
    """Without the notes and totals that people add below the table, or a header in another case."""
    names, lines = parse_table(read_text(path), path, _COLUMNS)
    keys = list(map(column_key, names))
    table = {n: dict(zip(keys, map(str.strip, x), strict=False)) for n, x in lines.items()}
    figures = [cells.get(key, "") for cells in table.values() for key in ("accuracy", "loss")]
    decimal_comma = any(figure.rfind(",") > figure.rfind(".") for figure in figures)
    rows = (_Row(cells, f"{path}, line {line}", decimal_comma) for line, cells in table.items())
    return [row for row in rows if (row.text("loss") or row.text(_ELEMENTS)) and not _is_label(row)]


def _read(path: Path, given: int | None) -> Sensitivities:
    rows = _rows(path)
    if len(rows) < 2:
        raise InputError(f"{path} needs a baseline row, and a row for each layer.")
    unnamed = [row for row in rows if not row.text("replaced layer")]
    if len(unnamed) > 1:
        raise unnamed[1].error("replaced layer", "a name")
    # A spreadsheet may have sorted the baseline away from the top.
    baseline = unnamed[0] if unnamed else rows[0]
    if not unnamed and baseline.text(_ELEMENTS) and baseline.count(_ELEMENTS):
        raise baseline.error("replaced layer", "empty or '-' in the first row, the baseline")
    rows = [row for row in rows if row is not baseline]

    in_name = _IN_NAME.search(path.stem)
    bits = given or (int(next(filter(None, in_name.groups()))) if in_name else None)
    if rows[0].text(_REPLACED):
        bits = _precision(rows, _REPLACED)
    if bits is None:
        raise InputError(f"{path} does not say which precision it is for. Give --precisions.")
    layers: dict[str, LayerTrials] = {}
    for row in rows:
        name = row.text("replaced layer")
        if row.decimal_comma and re.fullmatch(r"\d+,\d+", name):
            name = name.replace(",", ".")
        if name in layers:
            raise row.error("replaced layer", "a layer that has no earlier row")
        macs = row.count("MACs") if row.text("MACs") else None
        layers[name] = LayerTrials(name, row.count(_ELEMENTS), macs, {bits: row.outcome()})
    base = _precision([baseline, *rows], "base precision")
    if base == bits:
        raise InputError(f"{path} replaces the base precision, {base}, by itself.")
    return Sensitivities(base, baseline.outcome(), tuple(layers.values()))


def _is_label(row: _Row) -> bool:
    labelled = any(x.lower().rstrip(":") in ("total", "sum", "loss") for x in row.cells.values())
    return labelled and not row.text("base precision").isdecimal()


def _precision(rows: Sequence[_Row], column: str) -> int:
    filled = [row for row in rows if row.text(column)] or rows[:1]
    bits = filled[0].count(column)
    for row in filled:
        if row.count(column) != bits or not 1 <= bits <= 32:
            raise row.error(column, "one bit width, the same in every row")
    return bits
