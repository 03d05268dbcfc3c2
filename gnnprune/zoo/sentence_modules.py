"""The files in which sentence-transformers states what comes before and after a network.

Only its version 5 runs beside Optimum, and version 6 spells them in a new way. Both read the
old one.
"""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from mlbase.errors import InputError
from mlbase.tasks.published import POOLING_KEYS, Unreachable, pooling_of, published_file

MODULES, ENCODER = "modules.json", "sentence_bert_config.json"
SETTINGS = "config_sentence_transformers.json"
_PACKAGE = "sentence_transformers."
_WITH_WEIGHTS = ("Dense", "LayerNorm")


def sentence_files(source: str, config: Mapping[str, Any]) -> dict[str, bytes]:
    """By name, for the model in a folder or under a hub id. A cross-encoder's is its `config`."""

    def read(name: str) -> Any:
        return json.loads(path.read_bytes()) if (path := published_file(source, name)) else {}

    modules, settings, weights = read(MODULES), {}, {}
    try:
        settings = read(SETTINGS)
    except Unreachable:  # Older models have none, and a mirror may not say so.
        message = f"The hub does not give {source}'s {SETTINGS}, so it is taken to have no prompts."
        warnings.warn(message, stacklevel=2)
    if settings.get("model_type") == "CrossEncoder" and len(modules) == 1:
        activation = {key: settings[key] for key in ("activation_fn",) if settings.get(key)}
        return {"config.json": _as_json({**config, "sentence_transformers": activation})}
    settings.pop("__version__", None)
    encoder = {k: x for k, x in read(ENCODER).items() if k in ("max_seq_length", "do_lower_case")}
    stated = {MODULES: modules, SETTINGS: settings, ENCODER: encoder}
    for place, module in enumerate(modules):
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        known = ("Pooling", "Normalize", "Dropout", *_WITH_WEIGHTS) if place else ("Transformer",)
        if not module["type"].startswith(_PACKAGE) or kind not in known:
            raise InputError(f"{source} has the module {module['type']}, which no folder can hold.")
        module["type"] = f"{_PACKAGE}models.{kind}"
        if kind not in ("Transformer", "Normalize"):
            own = {k: x for k, x in read(f"{folder}/config.json").items() if "module_" not in k}
            stated[f"{folder}/config.json"] = _pooling(own, source) if kind == "Pooling" else own
        if kind in _WITH_WEIGHTS:
            weights[f"{folder}/model.safetensors"] = _weights(source, folder)
    return {name: _as_json(content) for name, content in stated.items()} | weights


def _pooling(stated: Mapping[str, Any], source: str) -> dict[str, Any]:
    pooling = pooling_of(source)
    assert pooling
    if [x for x in POOLING_KEYS.values() if x in pooling.modes] != list(pooling.modes):
        raise InputError(f"{source} joins its poolings in an order that its loaders cannot state.")
    return {
        "word_embedding_dimension": stated.get("word_embedding_dimension")
        or stated.get("embedding_dimension"),
        **{key: mode in pooling.modes for key, mode in POOLING_KEYS.items()},
        "include_prompt": stated.get("include_prompt", True),
    }


def _weights(source: str, folder: str) -> bytes:
    if path := published_file(source, f"{folder}/model.safetensors"):
        return path.read_bytes()
    if not (path := published_file(source, f"{folder}/pytorch_model.bin")):
        raise InputError(f"{source} has no weights for its module {folder}.")
    return safetensors.torch.save(torch.load(path, "cpu", weights_only=True))


def _as_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode()
