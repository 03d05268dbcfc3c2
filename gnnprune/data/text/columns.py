"""Which of a table's columns hold the text and the label."""

import re
from collections.abc import Sequence

from gnnprune.data.text.tables import Table
from gnnprune.settings.options import did_you_mean
from mlbase.errors import InputError
from mlbase.io.tables import column_key

_TEXTS = ("text", "sentence", "tokens", "words", "content", "review", "document")
_PAIRS = (
    *((f"{word}1", f"{word}2") for word in ("sentence", "text", "question")),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    *(("query", word) for word in ("passage", "document")),
    ("question", "context"),
    ("text", "textpair"),
)
_TRANSLATED = (
    *(("source", "target"), ("input", "target"), ("input", "output"), ("text", "target")),
    *((word, "summary") for word in ("text", "document", "article", "dialogue")),
)
_LABELS = ("label", "labels", "nertags", "tags", "class", "target", "sentiment", "relevance")
_ROW_NUMBERS = re.compile(r"id|idx|index|unnamed0")


def text_columns(table: Table, given: Sequence[str], label: str | None) -> tuple[str, ...]:
    """One column, or a pair."""
    if given:
        return tuple(_named(table, name, "--text-column") for name in given)
    columns = _candidates(table, [label] if label else [])
    pairs = [pair for pair in _PAIRS if columns.keys() >= set(pair)]
    alone = [(key,) for key in _TEXTS if key in columns and not any(key in x for x in pairs)]
    found = [*pairs, *alone] or [(key,) for key in columns if key not in _LABELS]
    if len(found) != 1:
        raise _unclear(table, "the text", "--text-column, or two for a pair")
    return tuple(columns[key] for key in found[0])


def source_and_target(table: Table, given: Sequence[str]) -> tuple[str, ...]:
    """An encoder-decoder's two columns."""
    columns = _candidates(table, [])
    named = ([columns[key] for key in pair] for pair in _TRANSLATED if columns.keys() >= set(pair))
    found = [_named(table, x, "--text-column") for x in given] or next(named, [*columns.values()])
    if len(found) != 2:
        raise InputError(
            f"An encoder-decoder needs pairs of a source and a target, and {table.where} has "
            f"{_listed(table)}. Give two columns, or name them with --text-column."
        )
    return tuple(found)


def label_column(table: Table, given: str | None, texts: Sequence[str]) -> str | None:
    """None if the table holds nothing but the texts."""
    if given:
        return _named(table, given, "--label-column")
    columns = _candidates(table, texts)
    if len(found := [columns[key] for key in _LABELS if key in columns]) == 1:
        return found[0]
    if columns:
        raise _unclear(table, "the label", "--label-column, or give --no-labels")
    return None


def has_column(table: Table, name: str) -> bool:
    return column_key(name) in map(column_key, table.columns)


def _candidates(table: Table, taken: Sequence[str]) -> dict[str, str]:
    columns = {column_key(name): name for name in table.columns}
    others = columns.keys() - map(column_key, taken)
    return {k: name for k, name in columns.items() if k in others and not _ROW_NUMBERS.fullmatch(k)}


def _named(table: Table, name: str, option: str) -> str:
    columns = table.columns
    if name in columns:
        return name
    if len(found := [column for column in columns if column_key(column) == column_key(name)]) == 1:
        return found[0]
    hint = did_you_mean(name, columns, f"It has {_listed(table)}.")
    raise InputError(f"{table.where} has no column '{name}' for {option}.{hint}")


def _unclear(table: Table, what: str, option: str) -> InputError:
    return InputError(
        f"{table.where} has the columns {_listed(table)}, and it is not clear which holds {what}. "
        f"Name one with {option}."
    )


def _listed(table: Table) -> str:
    return ", ".join(f"'{name[:40]}'" for name in table.columns)
