"""`--net hf:ID_OR_FOLDER`: a model that ships in `transformers`. No code of its own is ever run."""

import inspect
import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gnnprune.data.libraries import reading_with
from gnnprune.settings.common import HUB_PREFIX
from mlbase.errors import InputError

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_POOLER = "add_pooling_layer"


@dataclass(frozen=True)
class HubModel:
    """An id or a folder, its config, and the stock class that the config names."""

    source: str
    config: Any
    kind: Any

    @classmethod
    def find(cls, source: str) -> "HubModel":
        name, folder = HUB_PREFIX + source, Path(source)
        if (folder.is_absolute() or folder.exists()) and not (folder / "config.json").is_file():
            raise InputError(
                f"{name} is no folder with a config.json, as save_pretrained writes. A result of "
                "gnnprune's goes to --model."
            )
        failure = "cannot be read" if folder.is_dir() else "is no folder, and no id that opens"
        with reading_with("transformers", f"{name} {failure}") as transformers:
            stored, _ = transformers.PreTrainedConfig.get_config_dict(source)
            if "auto_map" in stored and stored.get("model_type") not in transformers.CONFIG_MAPPING:
                raise _needs_code(name, stored.get("model_type"))
            # A config can name an attention kernel, which would be fetched and run.
            config = transformers.AutoConfig.from_pretrained(
                source, trust_remote_code=False, attn_implementation=None
            )
            kind = _stock_class(transformers, config, name)
        if getattr(config, "quantization_config", None):
            raise InputError(f"{name} is quantized already. Give the model that it was made from.")
        return cls(source, config, kind)

    @property
    def name(self) -> str:
        return HUB_PREFIX + self.source

    @property
    def keyword(self) -> str:
        return self.kind.main_input_name

    @property
    def reads_text(self) -> bool:
        return self.keyword == "input_ids"

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(str(name) for _, name in sorted(self.config.id2label.items()))

    @property
    def reads_images(self) -> bool:
        return self.keyword == "pixel_values"

    def check_has_reader(self) -> None:
        if not (self.reads_text or self.reads_images):
            raise InputError(
                f"{self.name} reads {self.keyword}, and the commands have only text and images. "
                "gnnprune.prune, in Python, takes any batches."
            )

    def build(self) -> nn.Module:
        """With random weights."""
        with reading_with("transformers", f"{self.name} cannot be built") as transformers:
            kind, options = self._as_stored(transformers, download=False)
            return kind(self.config, **options).float().eval()

    def fetch(self) -> nn.Module:
        with reading_with("transformers", f"The weights of {self.name} cannot be read") as library:
            kind, options = self._as_stored(library, download=True)
            model, found = kind.from_pretrained(
                self.source,
                config=self.config,
                dtype=torch.float32,
                output_loading_info=True,
                # They are refused below, by name.
                ignore_mismatched_sizes=True,
                **options,
            )
        if lacking := sorted({*found["missing_keys"], *(x[0] for x in found["mismatched_keys"])}):
            raise InputError(
                f"{self.name} has no weights that fit {len(lacking)} tensor(s) of "
                f"{kind.__name__}, such as {lacking[0]}, so they would be random. Train the "
                "model first, or correct its config.json."
            )
        if not self.config.architectures and (unused := found["unexpected_keys"]):
            warnings.warn(
                f"The config of {self.name} names no architecture, so it is opened as "
                f"{kind.__name__}, which does not use {min(unused)}.",
                stacklevel=2,
            )
        return model.eval()

    def _as_stored(self, transformers: Any, *, download: bool) -> tuple[Any, dict[str, bool]]:
        """The class that the checkpoint has weights for, and its keywords. Encoders are published
        under the config that they were pretrained with, without its head or without a pooler."""
        kind, kind_of_config = self.kind, type(self.config)
        mappings = (
            transformers.MODEL_FOR_MASKED_LM_MAPPING,
            transformers.MODEL_FOR_PRETRAINING_MAPPING,
        )
        pretrains = not kind.can_generate() and kind in (
            x.get(kind_of_config, None) for x in mappings
        )
        if not (pretrains or _POOLER in inspect.signature(kind).parameters):
            return kind, {}
        if not (stored := _stored_names(transformers, self.source, download)):
            return kind, {}
        if pretrains:
            with torch.device("meta"):
                whole = kind(self.config)
            heads = {name for name, part in whole.named_children() if part is not whole.base_model}
            if heads.isdisjoint(name.partition(".")[0] for name in stored):
                kind = type(whole.base_model)
        lacks_pooler = not any("pooler" in name for name in stored)
        has_option = _POOLER in inspect.signature(kind).parameters
        return kind, {_POOLER: False} if lacks_pooler and has_option else {}

    def tokenizer(self) -> Any:
        with reading_with("transformers", f"{self.name} has no tokenizer that opens") as library:
            tokenizer = library.AutoTokenizer.from_pretrained(self.source, trust_remote_code=False)
        # Without its files a tokenizer still opens, and takes every word as unknown.
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise InputError(f"{self.name} has no tokenizer. Save one there, with save_pretrained.")
        return tokenizer

    def image_processor(self) -> Any:
        failure = f"{self.name} has no image processor that opens"
        with reading_with("transformers", failure) as library:
            return library.AutoImageProcessor.from_pretrained(self.source, trust_remote_code=False)


def _stored_names(transformers: Any, source: str, download: bool) -> list[str]:
    """The names of a checkpoint's tensors, or none if its files are not at hand."""
    for name in _WEIGHT_FILES:
        file = transformers.utils.cached_file(
            source,
            name,
            local_files_only=not download,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        if file and name.endswith(".json"):
            return list(json.loads(Path(file).read_bytes())["weight_map"])
        if file:
            return list(transformers.modeling_utils.load_state_dict(file, map_location="meta"))
    return []


def _stock_class(transformers: Any, config: Any, name: str) -> Any:
    if not config.architectures:
        return transformers.MODEL_MAPPING[type(config)]
    kind = getattr(transformers, config.architectures[0], None)
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        raise _needs_code(name, config.architectures[0])
    return kind


def _needs_code(name: str, architecture: object) -> InputError:
    return InputError(
        f"{name} is a {architecture}, which transformers does not ship, and the commands run no "
        "code from a model's files. Open it yourself, and pass it to gnnprune.prune in Python."
    )
