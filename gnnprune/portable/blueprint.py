"""What `transformers` needs to build one of its own models, as plain data."""

import copy
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn

from gnnprune.data.libraries import hf_library
from mlbase.devices import seeded
from mlbase.errors import InputError, explain
from mlbase.modules import named_tensors
from mlbase.threads import muted
from pruning.methods.catalog import replaced_layers

FieldPath = tuple[str, ...]
"""The names that lead to a field, through any sub-configs."""

_KINDS = ("attn_implementation", "experts_implementation")
# Any other name may stand for a kernel that `transformers` would download and run.
_BUILT_IN = {None, "auto", "eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm"}
_NAMES_CODE = ("auto_map", "custom_pipelines", *_KINDS)


class RejectedConfig(InputError):
    """`transformers` builds no model from it, or not the one that was meant."""


@dataclass(frozen=True)
class Blueprint:
    """`architecture` names a class of `transformers`, and `switches` are the boolean arguments of
    its constructor. `implementations` gives each kind's, by sub-config, with "" for the main one.
    """

    architecture: str
    config: dict[str, Any]
    implementations: dict[str, dict[str, str | None]]
    generation: dict[str, Any] | None
    switches: dict[str, bool]

    @classmethod
    def of(cls, model: nn.Module) -> "Blueprint | None":
        """None unless `transformers` builds these very layers, at any widths, from its config."""
        if not _ships_in_transformers(type(model)):
            return None
        config: Any = model.config
        configs = {"": config, **{key: getattr(config, key) for key in config.sub_configs}}
        generation = getattr(model, "generation_config", None)
        try:
            fields, generating = (
                x and json.loads(x.to_json_string(use_diff=False)) for x in (config, generation)
            )
        except TypeError:  # The user has put an object in it, which no file could hold.
            return None
        implementations = {
            kind: {key: getattr(x, f"_{kind}", None) for key, x in configs.items() if x}
            for kind in _KINDS
        }
        plain = cls(type(model).__name__, _without_code(fields), implementations, generating, {})
        replaced = tuple(f"{name}." for name in replaced_layers(model))
        flips = ({name: not default} for name, default in _switches(type(model)).items())
        for candidate in (replace(plain, switches=switches) for switches in ({}, *flips)):
            skeleton = candidate.skeleton_if_valid()
            if skeleton is not None and _layers(skeleton, replaced) == _layers(model, replaced):
                return candidate
        return None

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Blueprint":
        """Refuses one that names code."""
        found = cls(**content)
        for key in filter(_names_code, _keys(found.config)):
            raise InputError(f"The saved config has '{key}', which names code. It is not loaded.")
        for kind, names in found.implementations.items():
            if kind not in _KINDS or not _BUILT_IN.issuperset(names.values()):
                raise InputError(
                    f"The saved {kind} is {', '.join(map(str, names.values()))}, which may be code "
                    "from outside transformers. Build the model yourself, and pass it as `model=`."
                )
        return found

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def with_fields(self, changes: Mapping[FieldPath, Any]) -> "Blueprint":
        config = copy.deepcopy(self.config)
        for (*parents, name), value in changes.items():
            section = config
            for parent in parents:
                section = section[parent]
            section[name] = value
        return replace(self, config=config)

    def build(self) -> nn.Module:
        """With random weights."""
        kind = _architecture(self.architecture)
        if unknown := self.switches.keys() - _switches(kind).keys():
            raise InputError(f"{self.architecture} has no switch '{min(unknown)}'.")
        with self._explained(), seeded(0):
            model = kind(self._config(), **{name: bool(x) for name, x in self.switches.items()})
        if self.generation is not None:
            model.generation_config = hf_library("transformers").GenerationConfig.from_dict(
                self.generation
            )
        return model.eval()

    def skeleton(self) -> nn.Module:
        """On the meta device, where tensors have shapes and take no memory."""
        with torch.device("meta"), muted("transformers"):
            return self.build()

    def skeleton_if_valid(self) -> nn.Module | None:
        try:
            return self.skeleton()
        except RejectedConfig:
            return None

    def is_valid(self) -> bool:
        """By the config's own checks, which are far quicker than a skeleton."""
        try:
            with self._explained(), muted("transformers"):
                self._config()
        except RejectedConfig:
            return False
        return True

    def _config(self) -> Any:
        kind = _architecture(self.architecture).config_class
        config = kind.from_dict(kind._decode_special_floats(copy.deepcopy(self.config)))
        for name, by_config in self.implementations.items():
            setattr(config, f"_{name}", dict(by_config))
        return config

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each architecture checks its config in its own way.
            message = f"{self.architecture} cannot be built from its config: {explain(error)}"
            raise RejectedConfig(message) from error


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in named_tensors(model).items()}


def _ships_in_transformers(kind: object) -> bool:
    """A subclass, or a model with remote code, is defined in some other module."""
    if not isinstance(kind, type) or not kind.__module__.startswith("transformers.models."):
        return False
    library = hf_library("transformers")
    return issubclass(kind, library.PreTrainedModel) and getattr(library, kind.__name__, 0) is kind


def _architecture(name: str) -> Any:
    library = hf_library("transformers")
    if not _ships_in_transformers(kind := getattr(library, name, None)):
        raise InputError(f"'{name}' is not an architecture of transformers {library.__version__}.")
    return kind


def _switches(kind: type) -> dict[str, bool]:
    parameters = inspect.signature(kind).parameters.values()
    return {p.name: p.default for p in parameters if isinstance(p.default, bool)}


def _layers(model: nn.Module, replaced: tuple[str, ...]) -> dict[str, type]:
    """The class of every module, and the name of every tensor, outside those `replaced`."""
    found: dict[str, type] = {name: type(part) for name, part in model.named_modules()}
    found |= dict.fromkeys(named_tensors(model), torch.Tensor)
    return {name: kind for name, kind in found.items() if not f"{name}.".startswith(replaced)}


def _names_code(key: str) -> bool:
    return key.strip("_").removesuffix("_internal") in _NAMES_CODE


def _keys(content: Any) -> Iterator[str]:
    if isinstance(content, dict):
        yield from content
        content = list(content.values())
    for item in content if isinstance(content, list) else ():
        yield from _keys(item)


def _without_code(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _without_code(item) for key, item in content.items() if not _names_code(key)}
    return list(map(_without_code, content)) if isinstance(content, list) else content
