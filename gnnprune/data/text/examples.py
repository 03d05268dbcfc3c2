"""A table's texts and labels, checked row by row."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gnnprune.data.labels import ModelClasses
from gnnprune.data.text.json_files import names_words
from gnnprune.data.text.tables import Table
from mlbase.errors import InputError

_NO_LABEL = re.compile(r"|-1(\.0*)?([eE]\+?0+)?")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")

Labels = list[list[Any]]


@dataclass(frozen=True)
class Examples:
    """`texts` has one column or two. A row's `labels` are its class, its score, or a tag for each
    of its words, and then a single space lies between the words."""

    texts: tuple[list[str], ...]
    labels: Labels | None = None


def has_labels(table: Table, column: str) -> bool:
    return not all(map(_NO_LABEL.fullmatch, labels_of(table, column, tagged=True)))


def labels_of(table: Table, column: str, *, tagged: bool) -> set[str]:
    return {label for cell in table.column(column) for label in _labels_in(cell, tagged)}


def running_text(table: Table, columns: Sequence[str]) -> list[str]:
    """The texts as lines, so that joining those of a plain file gives the file."""
    cells = zip(*(_texts(table, column, False) for column in columns), strict=True)
    return [text if text.endswith("\n") else f"{text}\n" for row in cells for text in row]


def read_examples(
    table: Table,
    columns: Sequence[str],
    label: str | None,
    classes: ModelClasses | None,
    tagged: bool,
) -> Examples:
    """Without `classes`, a label is a number: a relevance, a value, or 0 or 1 for a class."""
    texts = tuple(_texts(table, column, tagged) for column in columns)
    rows, labels = _rows_with_text(table, columns, texts), None
    if label and classes:
        rows, labels = _classes(table, label, rows, classes, tagged)
    elif label:
        labels = _scores(table, label, rows)
    if labels and tagged:
        return _with_words(table, columns, rows, labels)
    return Examples(tuple([column[row] for row in rows] for column in texts), labels)


def _classes(
    table: Table, label: str, rows: list[int], classes: ModelClasses, tagged: bool
) -> tuple[list[int], Labels]:
    cells = [_labels_in(cell, tagged) for cell in table.column(label)]
    if names := table.class_names.get(label):
        # Beside stored names, -1 is the library's mark for a row whose label is unknown.
        rows = _leave_out(table, rows, [r for r in rows if cells[r] == ["-1"]], "have no label")
        known = {str(n): own for n, own in enumerate(classes.of_ordered(names, table.where))}
    else:
        known = classes.numbers({x for row in rows for x in cells[row]}, table.where)
    for row in rows:
        if cells[row] in ([], [""]):
            raise InputError(f"{table.place(row)} has no label in '{label}', and other rows do.")
        if not tagged and len(cells[row]) > 1:
            raise InputError(f"{table.place(row)} has several labels, and the model gives one.")
        if unknown := [x for x in cells[row] if x not in known]:
            raise classes.lacks(unknown[0], table.place(row))
    return rows, [[known[x] for x in cells[row]] for row in rows]


def _scores(table: Table, label: str, rows: list[int]) -> Labels:
    cells, scores = table.column(label), []
    for row in rows:
        try:
            scores.append([float(cells[row])])
        except (TypeError, ValueError):
            raise InputError(
                f"{table.place(row)}: '{label}' holds {cells[row]!r:.40}, and the model gives one "
                "score. Give a number there, or --no-labels."
            ) from None
    return scores


def _texts(table: Table, column: str, tagged: bool) -> list[str]:
    """A list of words is joined."""
    texts, holds_words = [], tagged or names_words(column)
    for row, cell in enumerate(table.column(column)):
        words = cell if isinstance(cell, list) else [] if cell is None else [cell]
        if not all(isinstance(word, str) for word in words):
            raise InputError(
                f"{table.place(row)}: '{column}' holds {str(cell)[:40]}, which is not text. "
                "--text-column names another column."
            )
        if not holds_words and words[1:] and any(word.split()[1:] for word in words):
            raise InputError(
                f"{table.place(row)}: '{column}' holds a list of texts. Give each its own row, or "
                "call the column 'words' if they are the words of one."
            )
        if _HALF_CHARACTER.search(text := " ".join(words)):
            raise InputError(f"{table.place(row)}: the text is cut inside a character's escapes.")
        texts.append(text)
    return texts


def _labels_in(cell: Any, tagged: bool) -> list[str]:
    parts = cell if isinstance(cell, list) else ["" if cell is None else cell]
    if tagged and isinstance(cell, str):
        return cell.split()
    return [str(part).strip() for part in parts]


def _rows_with_text(table: Table, columns: Sequence[str], texts: Sequence[list[str]]) -> list[int]:
    rows = range(len(texts[0]))
    empty = [row for row in rows if not all(column[row].strip() for column in texts)]
    if table.is_plain_text and all("\t" in text.strip() for text in texts[0] if text.strip()):
        raise InputError(f"Every line of {table.where} has a tab. If it is a table, call it .tsv.")
    for row in empty:
        cells = (own[row] for own in table.columns.values())
        if any(cell is not None and str(cell).strip() for cell in cells):
            column = next(c for c, x in zip(columns, texts, strict=True) if not x[row].strip())
            raise InputError(f"{table.place(row)}: the text in '{column}' is empty.")
    return _leave_out(table, rows, empty, "are blank")


def _leave_out(table: Table, rows: Sequence[int], unwanted: Sequence[int], why: str) -> list[int]:
    if not (kept := sorted(set(rows) - set(unwanted))):
        raise InputError(f"{table.where} holds no text.")
    if unwanted:
        counted = f"{len(unwanted):,} of the {len(rows):,} rows of {table.where}"
        warnings.warn(f"{counted} {why}, and are left out.", stacklevel=2)
    return kept


def _with_words(table: Table, columns: Sequence[str], rows: list[int], given: Labels) -> Examples:
    """The examples with one word for each tag. The further parts of a word such as "New York"
    get the tag -1, which does not count."""
    if len(columns) > 1:
        raise InputError("Tags belong to the words of one --text-column, and not to a pair.")
    cells, texts, labels = table.column(columns[0]), [], []
    for row, tags in zip(rows, given, strict=True):
        words = cells[row].split() if isinstance(cells[row], str) else cells[row]
        if len(words) != len(tags):
            raise InputError(
                f"{table.place(row)} has {len(words)} word(s) and {len(tags)} tag(s). For a "
                "tagger, give a tag for each word, or --no-labels."
            )
        parts = [
            (part, -1 if index else tag)
            for word, tag in zip(words, tags, strict=True)
            for index, part in enumerate(word.split())
        ]
        texts.append(" ".join(part for part, _ in parts))
        labels.append([tag for _, tag in parts])
    return Examples((texts,), labels)
