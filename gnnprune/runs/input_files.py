"""The files that a run reads. It resumes only while they are as they were, or it would mix the
results of two networks or two sets of data."""

import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gnnprune.data.folders import images_under
from gnnprune.data.libraries import hf_library
from gnnprune.data.text.roles import may_be_used
from gnnprune.data.text.tables import text_files
from gnnprune.results.saved import RECIPE_FILE, WEIGHTS_FILE
from gnnprune.settings.common import hub_id, is_user_code
from mlbase.errors import InputError
from mlbase.io.files import read_json, reading, write_json
from mlbase.io.stamps import file_checksum

INPUTS_FILE = "gnnprune-inputs.json"
_FILE_OPTIONS = (
    "weights",
    "data",
    "validation",
    "scorer",
    "init",
    "hardware",
    "overrides",
    "latency_table",
)
_MODEL_FILES = (
    *("config.json", "*_config.json", "modules.json", "*_Pooling/config.json"),
    *("model*.safetensors*", "pytorch_model*.bin*"),
    *("tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt", "*.model"),
)
_SAVED_DATA = ("**/data-*.arrow", "**/dataset_info.json")
# torchvision checks the other named data sets itself.
_UNCHECKED_DATA = {"mnist": "MNIST/raw/*-ubyte", "fashion-mnist": "FashionMNIST/raw/*-ubyte"}
_MOST_IMAGE_BYTES = 2**31


def check_inputs(folder: Path, settings: Mapping[str, Any]) -> None:
    """Note them at a run's start, and compare when it resumes. The network is open by then."""
    found = _checksums(settings)
    for network in settings.get("others", ()):
        found |= _checksums({**settings, **network})
    if not (path := folder / INPUTS_FILE).exists():
        write_json(path, {"checksums": found})
        return
    with reading(path):
        noted = dict(read_json(path)["checksums"])
    for name in sorted(noted.keys() | found.keys()):
        # A network may import more of its code in one process than it has so far in another.
        is_code = name.endswith(".py") and Path(name).is_file()
        now = file_checksum(Path(name)) if is_code else found.get(name)
        if now != noted.get(name, now if is_code else None):
            what = "is gone" if now is None else "has changed" if name in noted else "is new"
            raise InputError(
                f"{folder} cannot resume: {name} {what} since the run began. Put it back as it "
                "was, or start a new run."
            )


def _checksums(settings: Mapping[str, Any]) -> dict[str, int]:
    net, data = str(settings["net"]), str(settings["data"])
    # Options hold names too, such as --scorer measured. Their files have absolute paths.
    paths = [Path(str(settings.get(option))) for option in _FILE_OPTIONS]
    files = [path for path in paths if path.is_absolute()]
    found = _revision(net, "model", "config.json") | _revision(data, "dataset", "README.md")
    if len(classes := settings["classes"]) == 1 and "," not in Path(classes[0]).name:
        files.append(Path(classes[0]).resolve())
    if settings.get("run") and settings["scorer"].lower() in ("auto", "gnn"):
        files += Path(settings["run"]).glob("scorer.safetensors")
    if settings.get("model"):
        files += [Path(settings["model"], name) for name in (WEIGHTS_FILE, RECIPE_FILE)]
    if is_user_code(net):
        files += _code(Path(net.rpartition(":")[0]))
    elif (folder := Path(hub_id(net) or "")).is_absolute():
        files += _matching(folder, _MODEL_FILES)
    if data in _UNCHECKED_DATA:
        files += Path(settings["data_dir"] or "data").resolve().glob(_UNCHECKED_DATA[data])
    elif (folder := Path(hub_id(data) or data)).is_absolute() and folder.is_dir():
        found |= _image_checksums(list(images_under(folder)))
        if hub_id(net):
            splits = [settings["train_split"], settings["test_split"]]
            files += [*may_be_used(text_files(folder), splits), *_matching(folder, _SAVED_DATA)]
    return found | {str(file): file_checksum(file) for file in files if file.is_file()}


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _code(file: Path) -> Iterator[Path]:
    """A network's file, and the neighbours that it imported."""
    yield file
    for name, module in list(sys.modules.items()):
        stem = file.parent.joinpath(*name.split("."))
        source = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if source in (Path(f"{stem}.py"), stem / "__init__.py"):
            yield source


def _image_checksums(images: list[Path]) -> dict[str, int]:
    """One for each folder. Where reading all images would take too long, their sizes stand in."""
    sizes = [path.stat().st_size for path in images]
    are_read = sum(sizes) <= _MOST_IMAGE_BYTES
    found: dict[str, int] = defaultdict(int)
    for path, size in zip(images, sizes, strict=True):
        entry = repr((path.name, file_checksum(path) if are_read else size))
        found[str(path.parent)] = zlib.crc32(entry.encode(), found[str(path.parent)])
    return found


def _revision(name: str, kind: str, known_file: str) -> dict[str, int]:
    """The commit of a model or a data set from the hub, which names its folder in the cache."""
    repository = (hub_id(name) or "").partition(":")[0]
    if not repository or Path(repository).is_absolute():
        return {}
    hub = hf_library("huggingface_hub")
    cached = hub.try_to_load_from_cache(repository, known_file, repo_type=kind)
    return {name: zlib.crc32(Path(cached).parent.name.encode())} if isinstance(cached, str) else {}
