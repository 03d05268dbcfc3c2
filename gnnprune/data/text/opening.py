"""From `--data` and its options to the training and the test batches of a model of text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from gnnprune.data.labels import ModelClasses
from gnnprune.data.text.batches import TextBatches
from gnnprune.data.text.columns import has_column, label_column, source_and_target, text_columns
from gnnprune.data.text.examples import Examples, has_labels, labels_of, read_examples, running_text
from gnnprune.data.text.roles import choose_splits, is_for_testing, validation_split
from gnnprune.data.text.tables import Table, Tables
from gnnprune.data.text.tokenizing import Tokenizing
from gnnprune.settings.common import Common
from mlbase.data.decoder_inputs import DecoderInputs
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
    It returns `outputs_per_token` values for each token, as a language model does. A sentence
    encoder reads single texts `as_encoded`, and an encoder-decoder has a `decoder`."""

    task: Task
    tokenizing: Tokenizing
    classes: tuple[str, ...]
    outputs_per_token: int
    one_score: bool = False
    as_encoded: Callable[[list[str]], list[str]] | None = None
    decoder: DecoderInputs | None = None

    @property
    def reads_labels(self) -> bool:
        return bool(self.classes) or self.one_score

    @property
    def unit(self) -> str:
        windows = f"windows of {self.tokenizing.length} tokens"
        return windows if isinstance(self.task, LanguageModel) else TextBatches.unit


@dataclass(frozen=True)
class TextSplits:
    """`place` says where in the data they lie. `third` opens a validation split, if there is one
    besides them. The data `names_a_test` if `test` is not just held out, or a validation split."""

    train: TextBatches
    test: TextBatches
    place: str
    third: Callable[[], TextBatches] | None
    names_a_test: bool


def open_texts(
    settings: Common, use: TextUse, tables: Tables, *, whole: bool = False
) -> TextSplits:
    """Of a lone table, a part is held out, unless both splits are to be the `whole` of it."""
    if (given := settings.label_column) and not use.reads_labels:
        raise InputError(f"--label-column has no use: the task '{use.task.name}' has no labels.")
    tagged = isinstance(use.task, Tokens)

    def texts(table: Table) -> tuple[str, ...]:
        if use.decoder:
            return source_and_target(table, settings.text_column)
        return text_columns(table, settings.text_column, given)

    def label(table: Table) -> str | None:
        """The column of labels, if the split has any and they have a use."""
        if settings.no_labels or not use.reads_labels or (given and not has_column(table, given)):
            return None
        column = label_column(table, given, texts(table))
        return column if column and has_labels(table, column) else None

    names = choose_splits(tables, settings, lambda name: label(tables[name]()) is not None)
    splits = {name: tables[name]() for name in names}
    if given and not any(has_column(table, given) for table in splits.values()):
        label_column(splits[names[1]], given, ())
    seen: set[str] = set()
    for table in splits.values():
        if (column := label(table)) and not table.class_names.get(column):
            seen |= labels_of(table, column, tagged=tagged)
    classes = ModelClasses(use.classes, frozenset(seen - {""}))

    def read(*tables: Table) -> list[TextBatches]:
        found = [_batches(table, texts(table), label(table), use, classes) for table in tables]
        largest = _LARGEST_OUTPUT // (max(x.longest for x in found) * use.outputs_per_token)
        return [replace(split, largest_batch=max(2, largest)) for split in found]

    found, tested, seed = read(*splits.values()), splits[names[1]], settings.split_seed or 0
    train, test = (
        (found[0], found[-1])
        if found[1:] or whole
        else found[0].hold_out(seed, tested.where, use.unit)
    )
    place = f"from {names[0]} and {names[1]}" if found[1:] else f"held out from {names[0]}"
    if not tested.is_plain_text:
        place += f" (columns: {', '.join(filter(None, (*texts(tested), label(tested))))})"
    third = validation_split(tables, names)
    opens = (lambda: read(tables[third]())[0]) if third else None
    return TextSplits(train, test, place, opens, bool(found[1:]) and is_for_testing(names[1]))


def _batches(
    table: Table, columns: Sequence[str], label: str | None, use: TextUse, classes: ModelClasses
) -> TextBatches:
    if isinstance(use.task, LanguageModel):
        sequences = use.tokenizing.windows(running_text(table, columns), table.where)
        return TextBatches(sequences, None, torch.arange(len(sequences.lengths)))
    tagged = isinstance(use.task, Tokens)
    examples = read_examples(table, columns, label, None if use.one_score else classes, tagged)
    if use.decoder:
        sources = use.tokenizing.texts(Examples(examples.texts[:1]), table.where)[0]
        rows, targets = (
            torch.arange(len(sources.lengths)),
            use.tokenizing.targets(examples.texts[1]),
        )
        return TextBatches(sources, None, rows, targets=targets, decoder=use.decoder)
    if use.as_encoded:
        examples = Examples((use.as_encoded([x for column in examples.texts for x in column]),))
    sequences, labels = use.tokenizing.texts(examples, table.where, tagged=tagged)
    queries, numbers = None, dict[str, int]()
    if len(examples.texts) > 1 and (use.one_score or isinstance(use.task, Ranking)):
        queries = torch.tensor([numbers.setdefault(x, len(numbers)) for x in examples.texts[0]])
    return TextBatches(sequences, labels, torch.arange(len(sequences.lengths)), tagged, queries)
