"""Texts as a program holds them: a list of texts or rows, columns, or a data set."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from gnnprune.data.sources import canonical_name
from gnnprune.data.text.tables import Table, Tables, by_split, find_tables
from mlbase.errors import InputError

_MOST_ROWS = 1_000_000


def as_texts(data: Any) -> tuple[Any, bool]:
    """The data, which a look at its first row has not used up, and whether it is raw text."""
    if isinstance(data, str | os.PathLike):
        return data, True
    if isinstance(data, Mapping):
        return data, any(as_texts(x)[1] for x in data.values() if isinstance(x, Collection))
    if hasattr(data, "itertuples"):
        return data, len(data) > 0 and _is_text(data.iloc[0].to_dict())
    is_held = isinstance(data, Sequence | np.ndarray | Iterator) or hasattr(data, "tolist")
    if isinstance(data, DataLoader | Tensor) or not (is_held or hasattr(data, "features")):
        return data, False
    first = list(islice(rows := iter(data), 1))
    return chain(first, rows) if rows is data else data, any(map(_is_text, first))


def _is_text(row: Any) -> bool:
    if isinstance(row, Mapping):
        is_ready = "input_ids" in row or any(isinstance(x, Tensor) for x in row.values())
        return not is_ready and any(isinstance(x, str) or _are_words(x) for x in row.values())
    if isinstance(row, tuple | list) and not any(isinstance(x, Tensor) for x in row):
        return bool(row) and (isinstance(row[0], str) or _are_words(row[0]))
    return isinstance(row, str)


def _are_words(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def tables_of(data: Any, where: str, classes: Sequence[str]) -> Tables:
    """`where` is the keyword that it came under. `classes` tell a label from a second text."""
    if isinstance(data, str | os.PathLike):
        return find_tables(canonical_name(os.fspath(data)))
    if isinstance(data, Mapping) and all(hasattr(x, "features") for x in data.values()):
        return by_split(data, where)
    if hasattr(data, "features") and hasattr(data, "num_rows"):
        return {where: partial(Table.of_dataset, data, where)}
    if isinstance(data, Mapping) or hasattr(data, "itertuples"):
        columns = {str(name): list(map(_plain, data[name])) for name in data}
        if len(set(map(len, columns.values()))) > 1:
            raise InputError(f"The columns of {where} differ in length.")
    else:
        columns = _columns(data, where, classes)
    return {where: partial(Table, columns, where)}


def _columns(data: Iterable[Any], where: str, classes: Sequence[str]) -> dict[str, list[Any]]:
    rows = [
        x if isinstance(x, Mapping | tuple | list) else (x,) for x in islice(data, _MOST_ROWS + 1)
    ]
    if len(rows) > _MOST_ROWS:
        raise InputError(f"{where} has more than {_MOST_ROWS:,} texts. A few thousand are enough.")
    keys = [list(x) if isinstance(x, Mapping) else list(range(len(x))) for x in rows]
    if odd := next((i for i, own in enumerate(keys) if set(own) != set(keys[0])), 0):
        raise InputError(
            f"{where}, row {odd + 1} has another form than the first: {rows[odd]!r:.60}"
        )
    cells = [[_plain(row[key]) for row in rows] for key in keys[0]]
    if isinstance(rows[0], Mapping):
        return dict(zip(map(str, keys[0]), cells, strict=True))
    names = {1: ["text"], 2: ["text1", "text2"], 3: ["text1", "text2", "label"]}.get(len(cells))
    if names is None:
        raise InputError(
            f"A row of {where} is a text, a pair, or either with its label, and not {len(cells)} "
            "values. Give each text its own row."
        )
    if len(cells) == 2 and _are_labels(cells[1], classes):
        names = ["words" if _are_words(cells[0][0]) else "text", "label"]
    return dict(zip(names, cells, strict=True))


def _are_labels(cells: Sequence[Any], classes: Sequence[str]) -> bool:
    """A classifier's second column holds labels if it has no more values than there are classes,
    so that a misspelt one is refused, and not read as a text."""
    if not all(isinstance(x, str) for x in cells):
        return True
    seen, known = {x.strip().lower() for x in cells}, {x.lower() for x in classes}
    return bool(seen & known) or (len(seen) <= len(known) and len(cells) > 2 * len(seen))


def _plain(cell: Any) -> Any:
    return cell.tolist() if isinstance(cell, np.generic | np.ndarray | Tensor) else cell
