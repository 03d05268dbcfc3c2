"""Which split calibrates and trains, and which one is tested on."""

import re
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

from gnnprune.settings.common import Common
from gnnprune.settings.options import did_you_mean
from mlbase.errors import InputError

_TRAIN, _TEST = {"train", "training"}, {"test", "testing"}
_VALIDATION = {"validation", "valid", "val", "dev"}
# It is the test split, unless there is one besides.
_EVALUATION = {"eval", "evaluation"}


def choose_splits(
    names: Collection[str], settings: Common, has_labels: Callable[[str], bool]
) -> tuple[str, str]:
    """The training and the test split. They are the same if a part of it must be held out."""
    train = _given(names, settings.train_split, "--train-split", settings)
    test = _given(names, settings.test_split, "--test-split", settings)

    def called(words: set[str]) -> list[str]:
        return _called(words, names, (train, test))

    def only(found: list[str], option: str) -> str | None:
        if len(found) > 1:
            raise InputError(
                f"{settings.data} holds {' and '.join(found)}. Choose one with {option}."
            )
        return next(iter(found), None)

    train = train or only(called(_TRAIN), "--train-split")
    if test is None:
        tests = called(_TEST) or called(_EVALUATION)
        validations = called(_VALIDATION) or [x for x in called(_EVALUATION) if x not in tests]
        # Benchmarks keep the labels of their test splits secret.
        secret = bool(tests) and not any(map(has_labels, tests))
        if secret and any(map(has_labels, validations)):
            test = only(validations, "--test-split")
            warnings.warn(f"{tests[0]} has no labels, so {test} is tested on.", stacklevel=2)
        else:
            test = only(tests or validations, "--test-split")
    train = train or only(
        called(_VALIDATION) or called(_EVALUATION) or called(_TEST), "--train-split"
    )
    if lone := train or test or (min(names) if len(names) == 1 else None):
        return train or lone, test or lone
    raise InputError(
        f"{settings.data} holds {', '.join(names)}, and none is called train, validation or test. "
        "Give --train-split and --test-split, or one file."
    )


def validation_split(names: Collection[str], taken: Collection[str]) -> str | None:
    """The first, if there are several."""
    found = _called(_VALIDATION, names, taken) or _called(_EVALUATION, names, taken)
    return min(found, default=None)


def is_for_testing(name: str) -> bool:
    return bool(_called(_TEST, [name], ()))


def may_be_used(files: Collection[Path], given: Collection[str | None]) -> list[Path]:
    """Of a folder's files, those that are a split by their names or by the `given` options."""
    named = _called(_TRAIN | _TEST | _VALIDATION | _EVALUATION, [x.name for x in files], ())
    stems = tuple(Path(name).stem for name in given if name)
    return [x for x in files if x.name in named or x.name.startswith(stems)] or list(files)


def _called(words: set[str], names: Collection[str], taken: Collection[str | None]) -> list[str]:
    free = (name for name in names if name not in taken)
    return [name for name in free if words & set(re.findall("[a-z]+", name.lower()))]


def _given(names: Collection[str], given: str | None, option: str, settings: Common) -> str | None:
    """A file goes by its name, with or without the suffix."""
    if given is None:
        return None
    if len(found := [name for name in names if given in (name, name.rpartition(".")[0])]) == 1:
        return found[0]
    hint = did_you_mean(given, names, f"It holds {', '.join(names)}.")
    raise InputError(f"{settings.data} has no one split '{given}' for {option}.{hint}")
