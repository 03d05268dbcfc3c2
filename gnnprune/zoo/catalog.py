"""From a `--net` name to a network, its published weights and its preprocessing."""

import importlib.util
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from gnnprune.data.images import Preprocessing
from gnnprune.data.sources import canonical_hub_name
from gnnprune.settings.common import HUB_PREFIX, hub_id, is_user_code
from gnnprune.settings.options import did_you_mean
from gnnprune.zoo.hub import HubModel
from gnnprune.zoo.image_processors import preprocessing_of
from gnnprune.zoo.lenet import LeNet5
from gnnprune.zoo.resnet import CifarResNet
from gnnprune.zoo.wrn import WideResNet
from mlbase.errors import InputError, explain

_CIFAR_RESNETS = {f"resnet{depth}": (depth - 2) // 6 for depth in (20, 32, 44, 56, 110)}
_SMALL_SIDE = 32
# About a billion parameters.
_DEEPEST_WRN, _LARGEST_WRN = 2000, 60_000
# torchvision builds these two differently when it loads their weights.
_AS_PUBLISHED = {
    "googlenet": {"transform_input": True, "aux_logits": False, "init_weights": True},
    "inception_v3": {"transform_input": True, "init_weights": True},
}


@dataclass(frozen=True)
class NetworkSpec:
    """All that is needed to build a network again. The shape of text is its most tokens, if
    there is such a limit."""

    name: str
    classes: int
    input_shape: tuple[int, ...]


@dataclass(frozen=True)
class Architecture:
    """`name` is the one spelling under which runs and saved files know it.

    `fetch` downloads any published weights, which are for `published_classes`.
    A network with no preprocessing of its own takes images as they are. If their sizes differ, or
    exceed `largest_side`, they are brought to its `usual_side`. A model from the `hub` has the
    sizes of its config, whatever `build` is asked for.
    """

    name: str
    build: Callable[[NetworkSpec], nn.Module]
    preprocessing: Preprocessing | None = None
    published_classes: int | None = None
    fetch: Callable[[], nn.Module] | None = None
    usual_side: int | None = None
    largest_side: float = math.inf
    hub: HubModel | None = None

    def classes(self, unpublished: int) -> int:
        return unpublished if self.published_classes is None else self.published_classes

    @property
    def keyword(self) -> str | None:
        """The name under which the network takes its input, if it goes by one."""
        return self.hub.keyword if self.hub else None


def build_network(spec: NetworkSpec) -> nn.Module:
    """A zoo network with random weights. This never runs code from a file."""
    if is_user_code(spec.name):
        raise InputError(f"{spec.name} is not a zoo network. Pass an instance as `model=`.")
    return find_architecture(spec.name).build(spec)


def canonical_network(name: str) -> str:
    """The architecture's `name`, found without opening a hub's model."""
    source = None if is_user_code(name) else hub_id(name)
    return find_architecture(name).name if source is None else canonical_hub_name(source)


def network_named(model: str) -> str:
    """The `--net` for a hub id or a folder, or for anything that `--net` takes."""
    if is_user_code(model) or model.lower().startswith((HUB_PREFIX, "timm:")):
        return model
    is_folder = Path(model).expanduser().is_dir()
    if model.startswith("timm/") and not is_folder:
        return model.replace("/", ":", 1)
    if "/" in model or (Path(model) / "config.json").is_file():
        return HUB_PREFIX + model
    try:
        return find_architecture(model).name
    except InputError as unknown:
        try:
            return HubModel.find(model).name
        except InputError as error:
            raise InputError(f"{unknown} {error}") from error


def find_architecture(name: str) -> Architecture:
    """Look a name up. A user's file is only run by `build`."""
    key = name.lower()
    if is_user_code(name):
        return _from_file(name)
    if hub_id(name) is not None:
        (hub := HubModel.find(str(hub_id(canonical_network(name))))).check_has_reader()
        return from_hub(hub)
    if key.startswith("timm:"):
        return _from_timm(key.removeprefix("timm:"))
    if match := re.fullmatch(r"wrn[_-](\d+)[_-](\d+)", key):
        depth, width = map(int, match.groups())
        if depth > _DEEPEST_WRN or depth * width**2 > _LARGEST_WRN:
            raise InputError(
                f"{name} is too large: the limits are d {_DEEPEST_WRN} and d k^2 {_LARGEST_WRN}."
            )
        return _small(f"WRN_{depth}_{width}", lambda n, c, _: WideResNet(depth, width, n, c))
    if key == "lenet5":
        return _small("LeNet5", LeNet5)
    if blocks := _CIFAR_RESNETS.get(key):
        resnet = _small(key.replace("resnet", "ResNet"), lambda n, c, _: CifarResNet(blocks, n, c))
        return replace(resnet, largest_side=_SMALL_SIDE)
    return _from_torchvision(name)


def _small(name: str, make: Callable[[int, int, Any], nn.Module]) -> Architecture:
    """`make` takes the classes, the channels and the size."""
    return Architecture(
        name, lambda s: make(s.classes, s.input_shape[0], s.input_shape[1:]), usual_side=_SMALL_SIDE
    )


def _unknown(name: str, known: list[str], advice: str) -> InputError:
    return InputError(f"There is no network called '{name}'.{did_you_mean(name, known, advice)}")


def _from_torchvision(name: str) -> Architecture:
    from torchvision import models

    key, known = name.lower(), models.list_models(module=models)
    if key not in known:
        advice = "Others are named as timm:NAME, hf:ID_OR_FOLDER or path/file.py:Class."
        raise _unknown(name, ["wrn_40_2", "lenet5", *_CIFAR_RESNETS, *known], advice)
    weights = models.get_model_weights(key).DEFAULT
    preset = weights.transforms()
    sizes = preset.resize_size[0], preset.crop_size[0], preset.interpolation.value
    preprocessing = Preprocessing(tuple(preset.mean), tuple(preset.std), *sizes)

    def build(spec: NetworkSpec) -> nn.Module:
        # A vision transformer has a table of positions for one size of image.
        sized = {"image_size": spec.input_shape[-1]} if key.startswith("vit_") else {}
        options = sized | _AS_PUBLISHED.get(key, {})
        return models.get_model(key, num_classes=spec.classes, **options)

    fetch = partial(models.get_model, key, weights=weights)
    return Architecture(key, build, preprocessing, len(weights.meta["categories"]), fetch)


def _from_timm(name: str) -> Architecture:
    if importlib.util.find_spec("timm") is None:
        raise InputError(f"timm:{name} needs the timm package: pip install timm")
    import timm

    if not timm.is_model(name):
        raise _unknown(name, timm.list_models(), "timm.list_models() gives the names.")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"timm:{name}: {error}") from error

    def build(spec: NetworkSpec) -> nn.Module:
        return timm.create_model(name, num_classes=spec.classes, in_chans=spec.input_shape[0])

    if config is None:
        return Architecture(f"timm:{name}", build)
    side, mode = config.input_size[1], config.crop_mode
    sizes = int(side / config.crop_pct), side, config.interpolation
    images = Preprocessing(config.mean, config.std, *sizes, mode == "squash", mode == "border")
    classes = config.num_classes if config.has_weights else None
    fetch = partial(timm.create_model, name, pretrained=True)
    return Architecture(f"timm:{name}", build, images, classes, fetch)


def from_hub(hub: HubModel) -> Architecture:
    preprocessing = None
    if hub.reads_images:
        channels = getattr(hub.config, "num_channels", 3)
        preprocessing = preprocessing_of(hub.image_processor(), hub.name, channels)
    classes = len(hub.classes)
    return Architecture(hub.name, lambda _: hub.build(), preprocessing, classes, hub.fetch, hub=hub)


def _from_file(name: str) -> Architecture:
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser().resolve()

    def build(_: NetworkSpec) -> nn.Module:
        spec = importlib.util.spec_from_file_location(f"gnnprune_user_{path.stem}", path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise InputError(f"--net: the file {file} does not exist.")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        # The file may import its neighbours. They go last, so that they hide nothing of ours.
        sys.path.append(str(path.parent))
        try:
            spec.loader.exec_module(module)
            model = getattr(module, attribute)()
        except Exception as error:  # The user's code may raise anything.
            raise InputError(
                f"--net: {attribute}() from {file} failed: {explain(error)}"
            ) from error
        if not isinstance(model, nn.Module):
            raise InputError(f"--net: {attribute}() gave a {type(model).__name__}, not a module.")
        return model

    return Architecture(f"{path}:{attribute}", build)
