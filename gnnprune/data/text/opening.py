"""From `--data` and its options to the training and the test batches of a model of text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from gnnprune.data.labels import ModelClasses
from gnnprune.data.rows import HELD_OUT, split_rows
from gnnprune.data.text.batches import TextBatches
from gnnprune.data.text.columns import has_column, label_column, text_columns
from gnnprune.data.text.examples import (
    has_labels,
    labels_of,
    read_examples,
    read_scored,
    running_text,
)
from gnnprune.data.text.roles import choose_splits, validation_split
from gnnprune.data.text.tables import Table, find_tables
from gnnprune.data.text.tokenizing import Tokenizing
from gnnprune.settings.common import Common
from mlbase.errors import InputError
from mlbase.tasks.kinds.classification import Tokens
from mlbase.tasks.kinds.language import LanguageModel
from mlbase.tasks.kinds.ranking import Ranking
from mlbase.tasks.task import Task

# 256 MB of outputs. A loss makes several copies of them.
_LARGEST_OUTPUT = 2**26


@dataclass(frozen=True)
class TextUse:
    """What a model asks of its text. Labels have a use if it has `classes`, or gives `one_score`.
    It returns `outputs_per_token` values for each token, as a language model does."""

    task: Task
    tokenizing: Tokenizing
    classes: tuple[str, ...]
    outputs_per_token: int
    one_score: bool = False

    @property
    def reads_labels(self) -> bool:
        return bool(self.classes) or self.one_score

    @property
    def unit(self) -> str:
        windows = f"windows of {self.tokenizing.length} tokens"
        return windows if isinstance(self.task, LanguageModel) else TextBatches.unit


def open_texts(
    settings: Common, use: TextUse
) -> tuple[TextBatches, TextBatches, str, Callable[[], TextBatches] | None]:
    """The training and the test split, where in the data they lie, and what opens a validation
    split, if there is one besides them."""
    if settings.label_column and not use.reads_labels:
        raise InputError(f"--label-column has no use: the task '{use.task.name}' has no labels.")
    tables = find_tables(str(settings.data))

    def is_labelled(name: str) -> bool:
        return use.reads_labels and _label(tables[name](), settings, use) is not None

    names = choose_splits(tables, settings, is_labelled)
    splits = {name: tables[name]() for name in names}
    if settings.label_column and not any(
        has_column(table, settings.label_column) for table in splits.values()
    ):
        label_column(splits[names[1]], settings.label_column, ())
    classes = ModelClasses(use.classes, _labels_in_all(splits.values(), settings, use))
    read = {name: _batches(table, settings, use, classes) for name, table in splits.items()}
    train, test = _within_memory([read[name] for name in names], use)
    place = f"from {names[0]} and {names[1]}"
    if len(splits) == 1:
        train, test = _split(train, settings.split_seed or 0, splits[names[0]].where, use.unit)
        place = f"held out from {names[0]}"
    if not (table := splits[names[1]]).is_plain_text:
        columns = (*_texts(table, settings), _label(table, settings, use))
        place += f" (columns: {', '.join(filter(None, columns))})"
    third = validation_split(tables, names)

    def open_third() -> TextBatches:
        return _within_memory([_batches(tables[str(third)](), settings, use, classes)], use)[0]

    return train, test, place, open_third if third else None


def _split(texts: TextBatches, seed: int, where: str, unit: str) -> tuple[TextBatches, TextBatches]:
    if texts.queries is not None and texts.queries.any():
        test = texts.apart(round(HELD_OUT * len(texts.rows)), seed)
        return texts.without(test), test
    rows = split_rows(len(texts.rows), None if texts.tagged else texts.labels, seed, where, unit)
    return replace(texts, rows=rows[0]), replace(texts, rows=rows[1])


def _texts(table: Table, settings: Common) -> tuple[str, ...]:
    return text_columns(table, settings.text_column, settings.label_column)


def _label(table: Table, settings: Common, use: TextUse) -> str | None:
    """The column of labels, if the split has any and they have a use."""
    given = settings.label_column
    if settings.no_labels or not use.reads_labels or (given and not has_column(table, given)):
        return None
    column = label_column(table, given, _texts(table, settings))
    return column if column and has_labels(table, column) else None


def _labels_in_all(tables: Iterable[Table], settings: Common, use: TextUse) -> frozenset[str]:
    found: set[str] = set()
    for table in tables:
        if (column := _label(table, settings, use)) and not table.class_names.get(column):
            found |= labels_of(table, column, tagged=isinstance(use.task, Tokens))
    return frozenset(found - {""})


def _batches(table: Table, settings: Common, use: TextUse, classes: ModelClasses) -> TextBatches:
    columns, tagged = _texts(table, settings), isinstance(use.task, Tokens)
    if isinstance(use.task, LanguageModel):
        sequences = use.tokenizing.windows(running_text(table, columns), table.where)
        return TextBatches(sequences, None, torch.arange(len(sequences.lengths)))
    if (label := _label(table, settings, use)) and use.one_score:
        examples, scores = read_scored(table, columns, label)
    else:
        examples, scores = read_examples(table, columns, label, classes, tagged=tagged), []
    sequences, labels = use.tokenizing.texts(examples, table.where, tagged=tagged)
    labels = torch.tensor(scores) if scores else labels
    is_ranked = len(columns) > 1 and (use.one_score or isinstance(use.task, Ranking))
    queries = _numbered(examples.texts[0]) if is_ranked else None
    return TextBatches(sequences, labels, torch.arange(len(sequences.lengths)), tagged, queries)


def _numbered(texts: Sequence[str]) -> torch.Tensor:
    numbers: dict[str, int] = {}
    return torch.tensor([numbers.setdefault(text, len(numbers)) for text in texts])


def _within_memory(splits: list[TextBatches], use: TextUse) -> list[TextBatches]:
    longest = max(int(split.sequences.lengths.max()) for split in splits)
    largest = max(2, _LARGEST_OUTPUT // (longest * use.outputs_per_token))
    return [replace(split, largest_batch=largest) for split in splits]
