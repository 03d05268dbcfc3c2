"""What a Hugging Face model has beside its weights: config, tokenizer, processor and pooling."""

import base64
import json
import re
import tempfile
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from gnnprune.data.libraries import reading_with
from gnnprune.zoo.sentence_modules import ENCODER, MODULES, SETTINGS, sentence_files
from graphs.ir.generation.step import CacheShape
from graphs.ir.generation.stepwise import Generating
from mlbase.errors import InputError
from mlbase.modules import unwrapped
from mlbase.tasks.published import Unreachable, published_file

CONFIG, GENERATION = "config.json", "generation_config.json"
TOKENIZER, PROCESSOR = "tokenizer_config.json", "preprocessor_config.json"
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "tokenizer.model")
# A saved recipe names these files, so no name may lead elsewhere, or be code.
_PLAIN_NAME = re.compile(r"(\w[\w-]*/)?\w[\w.-]*\.(json|txt|jinja|model|spm|codes|safetensors)")
_LOCAL_KEY = re.compile(
    r"_?name_or_path|auto_map|custom_pipelines|is_local|local_files_only|.*_file"
)
_SPECIAL_TOKEN = re.compile(r"(bos|eos|unk|sep|pad|cls|mask)_token")
# Tokenizers state a huge length to say that they know of none.
_NO_LIMIT, _USUAL_LONGEST = 10**9, 512


@dataclass(frozen=True)
class Companions:
    """The `files` by their paths in a model's folder. `hub_id` is where it was published. If they
    are `pending`, all but the configs are still to be read from there. `unread` says why a
    folder's could not be."""

    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    hub_id: str = ""
    pending: bool = False
    first_input: str = ""
    generating: Generating | None = None
    unread: str = ""

    @classmethod
    def of(cls, module: nn.Module, tokenizer: Any = None, source: str = "") -> "Companions | None":
        """None for a plain module with no `tokenizer`. The hub is not asked yet."""
        model: Any = unwrapped(module)
        files = _saved_tokenizer(tokenizer) if tokenizer is not None else {}
        config: Any = getattr(model, "config", None)
        if not hasattr(config, "to_diff_dict"):
            return cls(files) if files else None
        stated = {"architectures": [type(model).__name__], "dtype": "float32"}
        files[CONFIG], generating = _cleaned(config.to_diff_dict() | stated), None
        if getattr(model, "can_generate", bool)():
            files[GENERATION] = _cleaned(model.generation_config.to_diff_dict())
            generating = generating_of(model)
        source = source or config.name_or_path
        found = cls(files, "", False, getattr(model, "main_input_name", ""), generating)
        if Path(source).is_absolute() or (source and Path(source).exists()):
            try:
                return found._with_published(source)
            except InputError as error:  # Batches need none of those files, until an export.
                return replace(found, unread=str(error).replace(source, Path(source).name))
        return replace(found, hub_id=source, pending=bool(source))

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Companions":
        if odd := [name for name in content["files"] if not _PLAIN_NAME.fullmatch(name)]:
            raise ValueError(f"{odd[0]!r} is no name of a config or a vocabulary")
        files = {n: zlib.decompress(base64.b64decode(x)) for n, x in content["files"].items()}
        if generating := content["generating"]:
            generating = Generating(**generating | {"cache": CacheShape(**generating["cache"])})
        return cls(**{**content, "files": files, "generating": generating})

    def to_json(self) -> dict[str, Any]:
        files = {n: base64.b64encode(zlib.compress(x)).decode() for n, x in self.files.items()}
        return asdict(self) | {"files": files}

    def fetched(self) -> "Companions":
        if self.unread and TOKENIZER not in self.files:
            raise InputError(self.unread)
        return replace(self._with_published(self.hub_id), pending=False) if self.pending else self

    def with_tokenizer(self, tokenizer: Any) -> "Companions":
        return replace(self, files={**self.files, **_saved_tokenizer(tokenizer)})

    def stated(self, name: str) -> Any:
        return json.loads(self.files.get(name, b"{}"))

    @property
    def pools(self) -> bool:
        return any(x["type"].endswith("Pooling") for x in self.stated(MODULES))

    @property
    def max_length(self) -> int | None:
        """The tokens to which a sentence encoder cuts a text."""
        return self.stated(ENCODER).get("max_seq_length")

    def as_encoded(self, texts: list[str]) -> list[str]:
        """With a sentence encoder's default prompt. If it has none, the texts take each of its
        prompts in turn, and no prompt."""
        stated = self.stated(SETTINGS)
        named, default = stated.get("prompts") or {}, stated.get("default_prompt_name")
        prompts = [named[default]] if default else list(dict.fromkeys(["", *named.values()]))
        texts = [(prompts[i % len(prompts)] or "") + text for i, text in enumerate(texts)]
        return [x.lower() for x in texts] if self.stated(ENCODER).get("do_lower_case") else texts

    def tokenizer(self) -> Any:
        if TOKENIZER not in self.files:
            raise InputError("The data is text, and the model has no tokenizer. Give tokenizer=.")
        with tempfile.TemporaryDirectory() as folder:
            self.write(Path(folder))
            with reading_with("transformers", "The model's tokenizer does not open") as library:
                return library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def write(self, scratch: Path) -> None:
        files = dict(self.files)
        if stated := self.stated(TOKENIZER):
            # sentence-transformers has a length of its own, and other loaders read this one.
            known = (
                self.max_length,
                longest_of(self.stated(CONFIG).get, stated.get("model_max_length")),
            )
            longest = next((x for x in known if x), None)
            files[TOKENIZER] = _cleaned(stated | ({"model_max_length": longest} if longest else {}))
        for name, content in files.items():
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_bytes(content)

    def _with_published(self, source: str) -> "Companions":
        def has(name: str) -> bool:
            try:
                return published_file(source, name) is not None
            except Unreachable:
                unknown.append(name)
                return False

        files, unknown = dict(self.files), list[str]()
        options = {"trust_remote_code": False}
        with reading_with("transformers", f"The files of {source} cannot be read") as library:
            reads_text = self.first_input == "input_ids" or self.generating
            if reads_text and TOKENIZER not in self.files and any(map(has, _VOCABULARIES)):
                files |= _saved_tokenizer(library.AutoTokenizer.from_pretrained(source, **options))
            if self.first_input != "input_ids" and has(PROCESSOR):
                is_image = self.first_input == "pixel_values"
                kind = library.AutoImageProcessor if is_image else library.AutoFeatureExtractor
                files |= _saved(kind.from_pretrained(source, **options).save_pretrained)
            if not self.generating and has(MODULES):
                own = sentence_files(source, self.stated(CONFIG))
                if odd := [name for name in own if not _PLAIN_NAME.fullmatch(name)]:
                    raise InputError(
                        f"{source} lists a module at {odd[0]}, which is no plain path."
                    )
                files |= own
        if MODULES in unknown and "For" not in self.stated(CONFIG)["architectures"][0]:
            warnings.warn(
                f"The hub does not answer, so any pooling of {source} is unknown.", stacklevel=2
            )
        return replace(self, files=files)


def generating_of(model: Any) -> Generating:
    """If its config states no attention, the check of its step says what stands in the way."""
    config = model.config.get_text_config(decoder=True)
    queries, hidden = (getattr(config, x, None) for x in ("num_attention_heads", "hidden_size"))
    queries = getattr(model.config, "decoder_attention_heads", queries)
    if not (isinstance(queries, int) and hidden):
        return Generating(CacheShape(1, 1), _USUAL_LONGEST, model.main_input_name)
    width = getattr(config, "head_dim", None) or getattr(config, "d_kv", hidden // queries)
    heads = getattr(config, "num_key_value_heads", None) or queries
    cache = CacheShape(queries if model.config.is_encoder_decoder else heads, width)
    longest = longest_of(lambda name: getattr(config, name, None)) or _USUAL_LONGEST
    return Generating(cache, longest, model.main_input_name, hidden // queries)


def longest_of(config: Callable[[str], Any], of_tokenizer: Any = None) -> int | None:
    """The most tokens that a model reads, if its config or its tokenizer says."""
    stated = (of_tokenizer, *map(config, ("max_position_embeddings", "max_target_positions")))
    return min((int(x) for x in stated if x and 0 < x < _NO_LIMIT), default=None)


def _saved_tokenizer(tokenizer: Any) -> dict[str, bytes]:
    if not hasattr(tokenizer, "save_pretrained"):
        raise InputError(f"tokenizer= is one of transformers, not a {type(tokenizer).__name__}.")
    files = _saved(tokenizer.save_pretrained)
    stated = json.loads(files[TOKENIZER])
    # Optimum needs transformers 4, which has another name for the plain class, and for this list.
    if stated.get("tokenizer_class") == "TokenizersBackend":
        stated["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(stated.get("extra_special_tokens"), list):
        stated["additional_special_tokens"] = stated.pop("extra_special_tokens")
    # fastembed would take a last call's length for the model's.
    stated.pop("max_length", None)
    stated["model_input_names"] = list(tokenizer.model_input_names)
    if "tokenizer.json" in files:
        # They are as the last call left them.
        reset = json.loads(files["tokenizer.json"]) | {"truncation": None, "padding": None}
        files["tokenizer.json"] = json.dumps(reset, ensure_ascii=False).encode()
    special = {key: x for key, x in stated.items() if x and _SPECIAL_TOKEN.fullmatch(key)}
    return files | {TOKENIZER: _cleaned(stated), "special_tokens_map.json": _cleaned(special)}


def _saved(save: Callable[[str], Any]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        paths = {x.relative_to(folder).as_posix(): x for x in Path(folder).rglob("*")}
        files = {name: x.read_bytes() for name, x in paths.items() if _PLAIN_NAME.fullmatch(name)}
    return files | {n: _cleaned(json.loads(x)) for n, x in files.items() if n == PROCESSOR}


def _cleaned(config: Mapping[str, Any]) -> bytes:
    """Without paths of this machine, and without names of code."""

    def clean(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        is_local = (
            isinstance(x, str | bool | dict | None) and _LOCAL_KEY.fullmatch(str(k))
            for k, x in value.items()
        )
        return {
            k: clean(x) for (k, x), local in zip(value.items(), is_local, strict=True) if not local
        }

    return json.dumps(clean(config), indent=2, ensure_ascii=False, default=str).encode()
