"""What the files beside a Hugging Face model say of its outputs: its pooling, and its words."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mlbase.errors import InputError

# The keys of a pooling's config, in the order in which their vectors are joined.
POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Unreachable(Exception):
    """The hub does not answer, and the cache does not know whether it has the file."""


@dataclass(frozen=True)
class Pooling:
    """How a sample's tokens become one vector: the results of the `modes`, side by side."""

    modes: tuple[str, ...] = ("mean",)
    normalizes: bool = False


def pooling_of(source: str) -> Pooling | None:
    """What `modules.json` states, in the folder or under the hub id that a model came from."""
    if not (listing := published_file(source, "modules.json")):
        return None
    try:
        modules = {x["type"].rpartition(".")[2]: x["path"] for x in _json(listing)}
        if "Pooling" not in modules:
            return None
        if not (path := published_file(source, name := f"{modules['Pooling']}/config.json")):
            raise FileNotFoundError(f"{name} is missing")
        config = _json(path)
        modes = config.get("pooling_mode") or [
            x for key, x in POOLING_KEYS.items() if config.get(key)
        ]
        modes = (modes,) if isinstance(modes, str) else tuple(modes)
        if not modes or not set(modes) <= set(POOLING_KEYS.values()):
            raise ValueError(f"{name} states none of {', '.join(POOLING_KEYS.values())}")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"The pooling in {listing} cannot be read: {error}.") from error
    return Pooling(modes, "Normalize" in modules)


@cache
def words_of(source: str) -> Callable[[list[int]], list[str]] | None:
    """From token ids to words, if the model came with a `tokenizer.json` that can be reached."""
    try:
        if not (path := published_file(source, "tokenizer.json")):
            return None
    except Unreachable:
        return None
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    return lambda ids: tokenizer.decode(ids).split()


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def published_file(source: str, name: str) -> Path | None:
    """In a model's folder, or under its hub id."""
    if not source:
        return None
    if (folder := Path(source)).is_dir() or folder.is_absolute():
        return folder / name if (folder / name).is_file() else None
    import huggingface_hub as hub

    try:
        known = hub.try_to_load_from_cache(source, name)
        if known is not None:
            return Path(known) if isinstance(known, str) else None
        # A name that the cache has never served is no hub id, and is not sent anywhere.
        if not isinstance(hub.try_to_load_from_cache(source, "config.json"), str):
            return None
        return Path(hub.hf_hub_download(source, name))
    except (hub.errors.HFValidationError, hub.errors.RemoteEntryNotFoundError):
        return None
    except OSError as error:
        raise Unreachable(f"the hub does not give {name}: {error}") from error
