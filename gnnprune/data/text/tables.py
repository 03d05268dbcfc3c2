"""From a `--data` value to tables of text by split."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from gnnprune.data.libraries import reading_with
from gnnprune.data.text.json_files import json_columns
from gnnprune.settings.common import hub_id
from mlbase.errors import InputError
from mlbase.io.tables import parse_table
from mlbase.io.text import read_text

TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".txt")
_LARGEST_BYTES = 2**30
_SHARD = re.compile(r"-\d+-of-\d+.*")


@dataclass(frozen=True)
class Table:
    """Cells by column, and what messages call them. Plain text has a row for each line.
    `class_names` are those that a data set stores for a column's numbers."""

    columns: Mapping[str, Sequence[Any]]
    where: str
    is_plain_text: bool = False
    class_names: Mapping[str, list[str] | None] = field(default_factory=dict)

    @classmethod
    def of_dataset(cls, rows: Any, where: str) -> "Table":
        """The columns of a `datasets.Dataset` are decoded only if they are asked for."""
        features = {name: getattr(x, "feature", x) for name, x in rows.features.items()}
        names = {name: getattr(x, "names", None) for name, x in features.items()}
        plain = rows.with_format(None)
        return cls({name: plain[name] for name in features}, where, class_names=names)

    def column(self, name: str) -> Sequence[Any]:
        return self.columns[name][:]

    def place(self, row: int) -> str:
        return f"{self.where}, {'line' if self.is_plain_text else 'row'} {row + 1}"


Tables = dict[str, Callable[[], Table]]
"""By the split's name. A file is read only if its split is used."""


def find_tables(data: str) -> Tables:
    if (name := hub_id(data)) is not None:
        return _from_hub(name)
    path = Path(data)
    if (path / "dataset_dict.json").is_file() or any(path.glob("data-*-of-*.arrow")):
        with reading_with("datasets", f"{path} cannot be read") as datasets:
            saved = datasets.load_from_disk(str(path))
        if isinstance(saved, Mapping):
            return by_split(saved, data)
        return {path.name: partial(Table.of_dataset, saved, data)}
    if not (files := text_files(path)):
        raise InputError(
            f"The model reads text, and --data {data} gives none. Name a file "
            f"({', '.join(TEXT_SUFFIXES)}), a folder of them, or hf:DATASET."
        )
    shards = defaultdict(list)
    for file in files:
        shards[_SHARD.sub("", file.stem) + file.suffix].append(file)
    return {name: cache(partial(_from_files, found)) for name, found in shards.items()}


def text_files(path: Path) -> list[Path]:
    """The file itself, or those in a folder."""
    listed = [x for x in path.iterdir() if not x.name.startswith(".")] if path.is_dir() else [path]
    return sorted(x for x in listed if x.is_file() and x.suffix.lower() in TEXT_SUFFIXES)


def _from_hub(name: str) -> Tables:
    repository, _, subset = name.partition(":")
    failure = f"hf:{name} cannot be opened as a data set, hf:DATASET or hf:DATASET:SUBSET"
    with reading_with("datasets", failure) as datasets:
        return by_split(datasets.load_dataset(repository, subset or None), f"hf:{name}")


def by_split(splits: Any, where: str) -> Tables:
    return {x: partial(Table.of_dataset, rows, f"{where}, {x}") for x, rows in splits.items()}


def _from_files(shards: Sequence[Path]) -> Table:
    """All in memory, so that no copy of the user's data can stay behind."""
    first, suffix = shards[0], shards[0].suffix.lower()
    where = str(first) if len(shards) == 1 else f"{first} and its other shards"
    if suffix == ".parquet":
        with reading_with("datasets", f"{where} cannot be read") as datasets:
            parquet = import_module("pyarrow.parquet")
            parts = [datasets.Dataset(parquet.ParquetFile(path).read()) for path in shards]
            return Table.of_dataset(datasets.concatenate_datasets(parts), where)
    columns = _read(first)
    for path in shards[1:]:
        if (more := _read(path)).keys() != columns.keys():
            raise InputError(f"{path} has other columns than {first}.")
        for name, cells in more.items():
            columns[name] += cells
    return Table(columns, where, suffix == ".txt")


def _read(path: Path) -> dict[str, list[Any]]:
    text = read_text(path, _LARGEST_BYTES)
    if not re.search(r'[^\s,;"]', text):
        raise InputError(f"{path} is empty.")
    if path.suffix.lower() == ".txt":
        return {"text": text.removesuffix("\n").split("\n")}
    if path.suffix.lower() in (".json", ".jsonl"):
        return json_columns(text, path)
    names, rows = parse_table(text, path)
    return {name: [cells[index] for cells in rows.values()] for index, name in enumerate(names)}
