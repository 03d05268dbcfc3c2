"""From a `--data` value to tables of text by split. `datasets` reads them."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from gnnprune.data.libraries import reading_with
from gnnprune.data.text.dialects import find_dialect
from gnnprune.settings.common import hub_id
from trainloop.errors import InputError
from trainloop.io.text import read_text

TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".txt")
_LARGEST_BYTES = 2**30
_SHARD = re.compile(r"-\d+-of-\d+.*")


@dataclass(frozen=True)
class Table:
    """A `datasets.Dataset`, and what messages call it. Plain text has a row for each line."""

    rows: Any
    where: str
    is_plain_text: bool = False

    def column(self, name: str) -> list[Any]:
        return self.rows.select_columns([name])[:][name]

    def place(self, row: int) -> str:
        return f"{self.where}, {'line' if self.is_plain_text else 'row'} {row + 1}"

    def class_names(self, column: str) -> list[str] | None:
        """The names that the data set stores for the column's numbers, if any."""
        feature = self.rows.features[column]
        return getattr(getattr(feature, "feature", feature), "names", None)


Tables = dict[str, Callable[[], Table]]
"""By the split's name. A file is read only if its split is used."""


def find_tables(data: str) -> Tables:
    if (name := hub_id(data)) is not None:
        return _from_hub(name)
    path = Path(data)
    if path.is_file() and path.suffix.lower() in TEXT_SUFFIXES:
        files = [path]
    elif (path / "dataset_dict.json").is_file():
        with reading_with("datasets", f"{path} cannot be read") as datasets:
            return _by_split(datasets.load_from_disk(str(path)), data)
    elif path.is_dir():
        listed = (x for x in sorted(path.iterdir()) if x.is_file() and not x.name.startswith("."))
        files = [file for file in listed if file.suffix.lower() in TEXT_SUFFIXES]
    else:
        files = []
    if not files:
        raise InputError(
            f"The model reads text, and --data {data} gives none. Name a file "
            f"({', '.join(TEXT_SUFFIXES)}), a folder of them, or hf:DATASET."
        )
    shards = defaultdict(list)
    for file in files:
        shards[_SHARD.sub("", file.stem) + file.suffix].append(file)
    return {name: cache(partial(_from_files, found)) for name, found in shards.items()}


def _from_hub(name: str) -> Tables:
    repository, _, subset = name.partition(":")
    failure = f"hf:{name} cannot be opened as a data set, hf:DATASET or hf:DATASET:SUBSET"
    with reading_with("datasets", failure) as datasets:
        return _by_split(datasets.load_dataset(repository, subset or None), f"hf:{name}")


def _by_split(splits: Any, where: str) -> Tables:
    return {name: partial(Table, rows, f"{where}, {name}") for name, rows in splits.items()}


def _from_files(shards: Sequence[Path]) -> Table:
    first = shards[0]
    where = str(first) if len(shards) == 1 else f"{first} and its other shards"
    # The library's cache would keep a copy of the user's data, for good.
    with (
        reading_with("datasets", f"{where} cannot be read") as datasets,
        tempfile.TemporaryDirectory() as scratch,
    ):
        parts = [_read(datasets, x, Path(scratch, str(index))) for index, x in enumerate(shards)]
        return Table(datasets.concatenate_datasets(parts), where, first.suffix.lower() == ".txt")


def _read(datasets: Any, path: Path, scratch: Path) -> Any:
    """From a copy in UTF-8, whose name the library cannot take for a pattern."""
    scratch.mkdir()
    copy = scratch / f"copy{path.suffix.lower()}"
    options = {"path_or_paths": str(copy), "cache_dir": str(scratch), "keep_in_memory": True}
    if copy.suffix == ".parquet":
        copy.write_bytes(path.read_bytes())
        return datasets.Dataset.from_parquet(**options)
    text = read_text(path, _LARGEST_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    if copy.suffix not in (".csv", ".tsv"):
        copy.write_text(text, encoding="utf-8")
        read = datasets.Dataset.from_text if copy.suffix == ".txt" else datasets.Dataset.from_json
        return read(**options)

    dialect = find_dialect(text := text.lstrip("\n"), path)
    if not text.partition("\n")[2].strip():
        raise InputError(f"{path} has a header and no rows.")
    copy.write_text(text, encoding="utf-8")
    return datasets.Dataset.from_csv(
        **options,
        sep=dialect.delimiter,
        quoting=dialect.quoting,
        header=0,
        names=list(dialect.columns),
        # Every cell stays as it is written, or the texts "NA" and "007" would not.
        features=datasets.Features(dict.fromkeys(dialect.columns, datasets.Value("string"))),
        na_filter=False,
    )
