"""The network, weights and data that a command works on."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from gnnprune import bundled
from gnnprune.commands.terminal import warn
from gnnprune.data import Dataset, ImageBatches, Preprocessing, open_dataset
from gnnprune.pipeline.calibration import Calibration
from gnnprune.pipeline.prune_stage import analyse_model
from gnnprune.results.saved import Origin
from gnnprune.settings import Common, is_user_code
from gnnprune.zoo import (
    Architecture,
    Checkpoint,
    NetworkSpec,
    find_architecture,
    spec_from_weights,
)
from gnnprune.zoo.preprocessing import choose_preprocessing, input_channels
from graphs import explain
from pruning import Analysis
from trainloop import (
    Batch,
    Classification,
    InputError,
    Task,
    class_logits,
    find_task,
    pick_device,
    seeded,
    working_copy,
)

_CHECKED_IMAGES = 128
# How far from chance to perfect a working classifier is sure to be.
_CLEARLY_ABOVE_CHANCE = 0.15


@dataclass(frozen=True)
class NetworkAndData:
    """`weights` says where they came from, and is None while they are random."""

    model: nn.Module
    weights: str | None
    train: ImageBatches
    test: ImageBatches
    origin: Origin
    settings: Common
    task: Task = field(default_factory=Classification)

    def calibration(self, size: int | None = None) -> Calibration:
        size, seed = size or self.settings.calibration, self.settings.seed
        return Calibration.draw(self.model, self.train, size, task=self.task, seed=seed)

    def sample(self) -> list[Batch]:
        return self.calibration().sample

    def check_trained(self) -> "NetworkAndData":
        net, data = self.settings.net, self.settings.data
        if self.weights is None:
            raise InputError(
                f"There are no weights for {net} on {data}. Give --weights, or train them: "
                f"python train.py --net {net} --data {data}"
            )
        return self

    def analyse(self, max_layer_ratio: float | None = None) -> Analysis:
        calibration, keep = self.calibration(), self.settings.keep
        return analyse_model(self.model, calibration, keep, max_layer_ratio).check_prunable()

    def describe_data(self) -> str:
        name = self.settings.data
        name = "demo, a sample of Fashion-MNIST (Zalando Research)" if name == "demo" else name
        sizes = f"{len(self.train.rows):,} training and {len(self.test.rows):,} test images"
        if not isinstance(self.task, Classification):
            return f"{name}: {sizes}, for the task '{self.task.name}'"
        unlabelled = ", unlabelled: accuracy is agreement with the original"
        return f"{name}: {sizes}{unlabelled if self.test.labels is None else ''}"

    def labelled_by(self, model: nn.Module) -> "NetworkAndData":
        """Unlabelled images take the class that this model gives them."""
        labelled = self.train.labels is not None and self.test.labels is not None
        if labelled or not isinstance(task := self.task, Classification):
            return self
        teacher, device = working_copy(model), pick_device(self.settings.device)

        @torch.no_grad()
        def label(images: Tensor) -> Tensor:
            return task.logits(teacher(images.to(device, copy=True))).argmax(1).cpu()

        train, test = (replace(split, labeller=label) for split in (self.train, self.test))
        return replace(self, train=train, test=test)

    def warn_if_near_chance(self) -> None:
        if self.weights is None or self.train.labels is None:
            return
        few = self.train.sample(_CHECKED_IMAGES, self.settings.seed)
        accuracy, chance = (
            self.task.measure(self.model, few).value,
            100 / len(self.origin.classes or "1"),
        )
        if accuracy < chance + _CLEARLY_ABOVE_CHANCE * (100 - chance):
            warn(
                f"the original scores {accuracy:.0f}% on {len(few.rows)} training images, which is "
                "near chance. The preprocessing is probably wrong: check --mean, --std, "
                "--image-size and --classes."
            )


def open_inputs(settings: Common, *, random_weights: bool = False) -> NetworkAndData:
    device = pick_device(settings.device)
    architecture = find_architecture(str(settings.net))
    checkpoint, weights = (None, None) if random_weights else _checkpoint(architecture, settings)
    data_dir = Path(settings.data_dir or "data")
    dataset = open_dataset(str(settings.data), data_dir, settings.split_seed or 0, settings.classes)

    published = architecture.published
    classes = (
        len(dataset.classes) if len(dataset.classes) > 1 else published.classes if published else 2
    )
    spec = _spec(
        architecture, classes, dataset, choose_preprocessing(architecture, dataset, settings)
    )
    if checkpoint:
        spec = spec_from_weights(architecture, spec, checkpoint)
    with seeded(settings.seed):
        model = architecture.build(spec)
        if checkpoint:
            checkpoint.load_into(model)
        elif published and published.classes == classes and not random_weights:
            model, weights = _download(architecture), f"published for {spec.name}"

    preprocessing = choose_preprocessing(architecture, dataset, settings, input_channels(model))
    train, test = dataset.batches(preprocessing)
    spec = _spec(architecture, spec.classes, dataset, preprocessing)
    images = _first_image(dataset, preprocessing)
    task, names = _task_and_classes(model.float().eval(), images, dataset, spec, settings.task)
    if not isinstance(task, Classification):
        train, test = (replace(split, labels=None) for split in (train, test))
    origin = Origin(None if is_user_code(spec.name) else spec, names, preprocessing)
    inputs = NetworkAndData(model.to(device), weights, train, test, origin, settings, task)
    inputs.warn_if_near_chance()
    return inputs.labelled_by(model)


def _checkpoint(
    architecture: Architecture, settings: Common
) -> tuple[Checkpoint, str] | tuple[None, None]:
    """The user's weights or else bundled ones, and where they came from."""
    if path := settings.weights:
        return Checkpoint.read(Path(path), allow_pickle=settings.allow_pickle), path
    if found := bundled.WEIGHTS.get((architecture.name, str(settings.data))):
        return Checkpoint.read(found[0]), found[1]
    return None, None


def _download(architecture: Architecture) -> nn.Module:
    assert architecture.published
    try:
        return architecture.published.fetch()
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"The published weights of {architecture.name} could not be downloaded: "
            f"{explain(error)}. Give them as --weights."
        ) from error


def _first_image(dataset: Dataset, preprocessing: Preprocessing) -> Tensor:
    return dataset.batches(preprocessing)[0].images(torch.zeros(2, dtype=torch.long))


def _spec(
    architecture: Architecture, classes: int, dataset: Dataset, preprocessing: Preprocessing
) -> NetworkSpec:
    channels, height, width = _first_image(dataset, preprocessing).shape[1:]
    return NetworkSpec(architecture.name, classes, (channels, height, width))


@torch.no_grad()
def _task_and_classes(
    model: nn.Module, images: Tensor, dataset: Dataset, spec: NetworkSpec, named: str | None
) -> tuple[Task, tuple[str, ...]]:
    """An image's only label is its class, so no other task has labels or class names."""
    try:
        output = model(images.clone())
    except Exception as error:  # The user's forward may raise anything.
        shape = "x".join(map(str, spec.input_shape))
        raise InputError(f"{spec.name} does not fit {shape} images: {explain(error)}") from error
    # Images without labels take the original's, so class scores are enough to show a classifier.
    labels = torch.zeros(len(images), dtype=torch.long)
    sample = [
        Batch((images,), target=None if class_logits(output, labels) is None or named else labels)
    ]
    task, names = (
        find_task(model, sample, named),
        dataset.classes if len(dataset.classes) > 1 else (),
    )
    if not isinstance(task, Classification):
        if names and not named:
            raise InputError(
                f"The images have classes, and {spec.name} does not return one tensor of class "
                f"scores. Say what it is for with --task, such as --task {task.name}."
            )
        return task, ()
    if (count := task.logits(output).shape[1]) < len(dataset.classes):
        raise InputError(f"{spec.name} has {count} classes, and the data {len(dataset.classes)}.")
    return task, names + tuple(map(str, range(len(names), count)))
