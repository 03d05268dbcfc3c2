"""The columns of a JSON or JSON Lines file of texts."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlbase.errors import InputError
from mlbase.io.tables import column_key

_NEXT_VALUE = re.compile(r"\S")


def names_words(column: str) -> bool:
    """Whether a list in this column is the words of one text, whatever the model."""
    return column_key(column) in ("tokens", "words")


def json_columns(text: str, path: Path) -> dict[str, list[Any]]:
    """From one object after another, a list of objects or of texts, or one object of lists."""
    values = list(_values(text, path))
    if len(values) == 1 and _holds_columns(values[0]):
        return values[0]
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if not rows:
        raise InputError(f"{path} is empty.")
    if all(isinstance(row, str) for row in rows):
        return {"text": rows}
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f'{path}, row {number} is not an object, such as {{"text": "..."}}.')
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _values(text: str, path: Path) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False), 0
    while following := _NEXT_VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start := following.start())
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, start) + 1
            # In JSON Lines, a row that is left open shows only on the line after it.
            if isinstance(error, json.JSONDecodeError) and path.suffix.lower() == ".json":
                line = line if end else error.lineno
            reason = str(getattr(error, "msg", error)).removesuffix(" at")
            raise InputError(f"{path}, line {line} is not valid JSON: {reason}.") from error
        yield value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return row


def _holds_columns(value: Any) -> bool:
    """As `Dataset.to_dict` gives them. One sentence's words and tags look the same."""
    if not isinstance(value, dict) or not all(isinstance(x, list) for x in value.values()):
        return False
    words = [word for name, cells in value.items() if names_words(name) for word in cells]
    is_one_text = any(isinstance(word, str) for word in words)
    return len({len(cells) for cells in value.values()}) == 1 and not is_one_text
