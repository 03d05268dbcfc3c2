"""`--net hf:ID_OR_FOLDER`: a model that ships in `transformers`. No code of its own is ever run."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gnnprune.data.libraries import reading_with
from gnnprune.settings.common import HUB_PREFIX
from trainloop.errors import InputError

_INPUTS = ("input_ids", "pixel_values")
_NOT_ONE_CLASS = ("regression", "multi_label_classification")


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
        if kind.main_input_name not in _INPUTS:
            raise InputError(
                f"{name} reads {kind.main_input_name}, and the commands have only text and images. "
                "gnnprune.prune, in Python, takes any batches."
            )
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
    def task(self) -> str | None:
        """Scores that exclude no others look like a classifier's, and only the config tells."""
        return "outputs" if getattr(self.config, "problem_type", None) in _NOT_ONE_CLASS else None

    def build(self) -> nn.Module:
        """With random weights."""
        with reading_with("transformers", f"{self.name} cannot be built"):
            return self.kind(self.config).float().eval()

    def fetch(self) -> nn.Module:
        with reading_with("transformers", f"The weights of {self.name} cannot be read"):
            model, found = self.kind.from_pretrained(
                self.source,
                config=self.config,
                dtype=torch.float32,
                output_loading_info=True,
                # They are refused below, by name.
                ignore_mismatched_sizes=True,
            )
        if lacking := sorted({*found["missing_keys"], *(x[0] for x in found["mismatched_keys"])}):
            raise InputError(
                f"{self.name} has no weights that fit {len(lacking)} tensor(s) of "
                f"{self.kind.__name__}, such as {lacking[0]}, so they would be random. Train the "
                "model first, or correct its config.json."
            )
        if not self.config.architectures and (unused := found["unexpected_keys"]):
            warnings.warn(
                f"The config of {self.name} names no architecture, so it is opened as "
                f"{self.kind.__name__}, which does not use {min(unused)}.",
                stacklevel=2,
            )
        return model.eval()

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
