"""The network, weights and data that a command works on."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from gnnprune.bundled import DEMO_WEIGHTS
from gnnprune.data import Dataset, ImageBatches, Preprocessing, open_dataset
from gnnprune.data.images import COLOUR, GREY
from gnnprune.saved import Origin
from gnnprune.settings import Common
from gnnprune.zoo import Architecture, NetworkSpec, find_architecture, is_user_code, load_weights
from graphs import explain
from pruning import Analysis, analyse
from trainloop import Batch, InputError, draw_sample, label_loss, pick_device, seeded


@dataclass(frozen=True)
class Subject:
    """`weights` says where they came from, and is None while they are random."""

    model: nn.Module
    weights: str | None
    train: ImageBatches
    test: ImageBatches
    origin: Origin
    settings: Common

    def sample(self) -> list[Batch]:
        size, seed = self.settings.calibration, self.settings.seed
        return draw_sample(self.train.sample(size, seed), size, seed=seed)

    def analyse(self, max_layer_ratio: float | None = None) -> Analysis:
        keep, seed = self.settings.keep, self.settings.seed
        return analyse(
            self.model, self.sample(), keep=keep, max_layer_ratio=max_layer_ratio, seed=seed
        ).check_prunable()

    def describe_data(self) -> str:
        name = self.settings.data
        name = "demo, a sample of Fashion-MNIST (Zalando Research)" if name == "demo" else name
        return f"{name}: {len(self.train.rows):,} training and {len(self.test.rows):,} test images"


def open_subject(settings: Common, *, random_weights: bool = False) -> Subject:
    device = pick_device(settings.device)
    architecture = find_architecture(str(settings.net))
    dataset = open_dataset(str(settings.data), Path(settings.data_dir or "data"))
    preprocessing = _preprocessing(architecture, dataset, settings)
    train, test = dataset.batches(preprocessing)
    example = next(iter(train.sample(2, 0)))
    channels, height, width = example.inputs[0].shape[1:]
    spec = NetworkSpec(architecture.name, len(dataset.classes), (channels, height, width))
    with seeded(settings.seed):
        model, weights = architecture.build(spec), None
        if not random_weights:
            model, weights = _with_weights(model, architecture, spec, settings)
    _check_fits(model.float().eval(), example, spec)
    network = None if is_user_code(spec.name) else spec
    origin = Origin(network, dataset.classes, preprocessing)
    return Subject(model.to(device), weights, train, test, origin, settings)


def _preprocessing(architecture: Architecture, dataset: Dataset, settings: Common) -> Preprocessing:
    channels = len(dataset.train.images[0])
    own = architecture.preprocessing or (GREY if channels == 1 else COLOUR)
    if side := settings.image_size:
        margin = own.resize / own.crop if own.resize and own.crop else 1
        own = replace(own, resize=round(side * margin), crop=side)
    mean, std = settings.mean or own.mean, settings.std or own.std
    # A grey image is repeated to as many channels as there are means.
    width = max(len(mean), len(std), len(own.mean))
    if width not in (1, 3) or {len(mean), len(std)} - {1, width}:
        raise InputError("--mean and --std take one value, or one for each of three channels.")
    return replace(own, mean=mean * (width // len(mean)), std=std * (width // len(std)))


def _with_weights(
    model: nn.Module, architecture: Architecture, spec: NetworkSpec, settings: Common
) -> tuple[nn.Module, str | None]:
    if settings.weights:
        load_weights(model, Path(settings.weights))
        return model, settings.weights
    if spec.name == "WRN_40_2" and settings.data in ("demo", "fashion-mnist"):
        load_weights(model, DEMO_WEIGHTS)
        return model, "bundled, trained on all of Fashion-MNIST's training set"
    if architecture.published and architecture.published.classes == spec.classes:
        try:
            return architecture.published.fetch(), f"published for {spec.name}"
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"The published weights of {spec.name} could not be downloaded: {explain(error)}. "
                "Give them as --weights."
            ) from error
    return model, None


@torch.no_grad()
def _check_fits(model: nn.Module, example: Batch, spec: NetworkSpec) -> None:
    last_class = torch.full_like(example.target, spec.classes - 1)
    try:
        label_loss(example.feed(model), last_class)
    except Exception as error:  # The user's forward may raise anything.
        shape = "x".join(map(str, spec.input_shape))
        raise InputError(
            f"{spec.name} does not fit {shape} images in {spec.classes} classes: {explain(error)}"
        ) from error
