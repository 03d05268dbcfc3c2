"""The network, weights and data that a command works on."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from gnnprune import bundled
from gnnprune.data.images import ImageBatches, image_batch
from gnnprune.data.labels import ModelClasses
from gnnprune.data.rows import RowBatches
from gnnprune.data.sources import open_dataset
from gnnprune.data.splits import Dataset
from gnnprune.data.text.batches import TextBatches
from gnnprune.data.text.opening import open_texts
from gnnprune.data.text.tables import TEXT_SUFFIXES, find_tables
from gnnprune.pipeline.prune_stage import CutRules
from gnnprune.pipeline.sample import Sample, calibration_size, enough
from gnnprune.results.saved import Origin
from gnnprune.settings.common import IMAGE_OPTIONS, TEXT_OPTIONS, Common, hub_id, is_user_code
from gnnprune.zoo.catalog import Architecture, NetworkSpec, find_architecture
from gnnprune.zoo.companions import Companions
from gnnprune.zoo.preprocessing import choose_preprocessing, input_channels
from gnnprune.zoo.sizing import spec_from_weights
from gnnprune.zoo.text_models import text_use
from gnnprune.zoo.weights import Checkpoint
from mlbase.batches import Batch, float_outputs
from mlbase.devices import pick_device, seeded
from mlbase.errors import InputError, explain
from mlbase.modules import feed_copy, working_copy
from mlbase.quality.comparison import Source
from mlbase.quality.meter import Validation
from mlbase.tasks.evidence import run_or_explain
from mlbase.tasks.finding import find_task
from mlbase.tasks.kinds.classification import Classification
from mlbase.tasks.packing import with_packed_texts
from mlbase.tasks.task import Task
from pruning.core.set_aside import SET_ASIDE_TO_CHOOSE
from pruning.methods.channels.analysis import Analysis

Samples = TypeVar("Samples", bound=RowBatches)
Weights = tuple[Checkpoint | None, str]
"""The user's or bundled weights, or None for published ones, and where they came from."""

_GLANCED_SAMPLES, _CHECKED_SAMPLES = 16, 128
_VALIDATION_SHARE, _MOST_VALIDATION_SAMPLES = 5, 5000
# How far from chance to perfect a working classifier is sure to be.
_CLEARLY_ABOVE_CHANCE = 0.15
_WHY_CHANCE = {
    ImageBatches.unit: "The preprocessing is probably wrong: check --mean, --std, --image-size and "
    "--classes.",
    TextBatches.unit: "The labels are probably numbered in another order: check --classes and "
    "--label-column.",
}


@dataclass(frozen=True)
class NetworkAndData(Generic[Samples]):
    """`weights` says where they came from, and is None while they are random. `unit` says what a
    sample is, and `place` where in the data the splits lie. `third` opens the data's own validation
    split, if it has one besides the two, and `validation` is what a search chooses on. Unless the
    data `names_a_test`, a search that is tested no further may choose on `test`. `other` opens
    all of another `--data` for the same network."""

    model: nn.Module
    weights: str | None
    train: Samples
    test: Samples
    origin: Origin
    settings: Common
    task: Task = field(default_factory=Classification)
    unit: str = ImageBatches.unit
    place: str = ""
    third: Callable[[], Samples] | None = None
    validation: Validation | None = None
    names_a_test: bool = True
    other: Callable[[str], Samples] | None = None

    def to_choose_on(self, given: str | None) -> "NetworkAndData":
        """With the `given` validation data, or else with any that is not for testing."""
        train, chosen = self.train, self.test
        source: Source = "validation"
        if given and self.other:
            train, chosen = train.joined(chosen), self.other(given)
        elif self.third or self.names_a_test:
            wanted = enough(SET_ASIDE_TO_CHOOSE, self.task, train)
            train, chosen, source = self._validation_split(min(wanted, len(train.rows) // 2))
        elif chosen.samples is train.samples:
            source = "set-aside"
        most = self.settings.test_samples or enough(SET_ASIDE_TO_CHOOSE, self.task, chosen)
        chosen = chosen.apart(most, self.settings.split_seed or 0)
        place = f"{len(train.rows):,} {self.unit} to fit on, and {len(chosen.rows):,} to choose on"
        return replace(self, train=train, validation=self._judged(chosen, source), place=place)

    def with_validation(self) -> "NetworkAndData":
        train, chosen, source = self._validation_split()
        place = ", ".join(filter(None, [self.place, f"and {len(chosen.rows):,} to choose on"]))
        return replace(self, train=train, validation=self._judged(chosen, source), place=place)

    def _judged(self, chosen: Samples, source: Source) -> Validation:
        if not (isinstance(chosen, TextBatches) and chosen.is_plain):
            return Validation(chosen, source)
        return Validation(with_packed_texts(self.model, chosen.in_runs(), self.task), source)

    def _validation_split(self, least: int = 0) -> tuple[Samples, Samples, Source]:
        """The training split, and the data's own validation split or else a part taken from it."""
        if self.third:
            return self.train, self.third(), "validation"
        count = min(len(self.train.rows) // _VALIDATION_SHARE, _MOST_VALIDATION_SAMPLES)
        if count < 2:
            raise InputError(
                f"The {len(self.train.rows)} training {self.unit} are too few to set some aside "
                "and choose on. Add a split called validation."
            )
        chosen = self.train.set_aside(max(count, least), self.settings.split_seed or 0)
        return self.train.without(chosen), chosen, "set-aside"

    def calibration(self, size: int | None = None) -> Sample:
        size = size or calibration_size(self.settings.calibration, self.task, self.train)
        seed = self.settings.seed
        return Sample.draw(self.model, self.train, size, task=self.task, seed=seed)

    def sample(self) -> list[Batch]:
        return self.calibration().batches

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
        return (
            CutRules(keep=keep, max_layer_ratio=max_layer_ratio)
            .analyse(self.model, calibration)
            .check_prunable()
        )

    def describe_data(self) -> str:
        name, train, test = self.settings.data, len(self.train.rows), len(self.test.rows)
        name = "demo, a sample of Fashion-MNIST (Zalando Research)" if name == "demo" else name
        drawn = " drawn at random" if test == self.settings.test_samples else ""
        parts = [f"{name}: {train:,} training and {test:,} test {self.unit}{drawn}", self.place]
        if not isinstance(self.task, Classification):
            parts.append(f"for the task '{self.task.name}'")
        elif self.test.labels is None:
            parts.append("unlabelled: accuracy is agreement with the original")
        return ", ".join(filter(None, parts))

    def labelled_by(self, model: nn.Module) -> "NetworkAndData":
        """Unlabelled images take the class that this model gives them."""
        train, test, task = self.train, self.test, self.task
        if not (isinstance(train, ImageBatches) and isinstance(test, ImageBatches)):
            return self
        labelled = train.labels is not None and test.labels is not None
        if labelled or not isinstance(task, Classification):
            return self
        teacher, keyword = working_copy(model), train.keyword

        @torch.no_grad()
        def label(images: Tensor) -> Tensor:
            return task.logits(feed_copy(teacher, image_batch(images, keyword))).argmax(1).cpu()

        train, test = (replace(split, labeller=label) for split in (train, test))
        return replace(self, train=train, test=test)

    def warn_if_near_chance(self) -> None:
        if self.weights is None or self.train.labels is None or not self.origin.classes:
            return
        chance, seed = 100 / len(self.origin.classes), self.settings.seed
        least = chance + _CLEARLY_ABOVE_CHANCE * (100 - chance)
        # A large network takes a minute for them all, and a good one shows itself on a few.
        glance = self.task.measure(self.model, self.train.sample(_GLANCED_SAMPLES, seed))
        if glance.value > (least + 100) / 2:
            return
        few = self.train.sample(_CHECKED_SAMPLES, seed)
        if (accuracy := self.task.measure(self.model, few).value) < least:
            if not self.settings.task:
                # With real labels, this stops at an encoder that only looked like a classifier.
                find_task(self.model, list(few))
            warnings.warn(
                f"the original scores {accuracy:.0f}% on {len(few.rows)} training {few.unit}, "
                f"which is near chance. {_WHY_CHANCE[few.unit]}",
                stacklevel=2,
            )


def open_inputs(settings: Common, *, random_weights: bool = False) -> NetworkAndData:
    device, architecture = pick_device(settings.device), find_architecture(str(settings.net))
    reads_text = bool(architecture.hub and architecture.hub.reads_text)
    _check_options(settings, reads_text=reads_text)
    weights = None if random_weights else _find_weights(architecture, settings)
    inputs = (_with_text if reads_text else with_images)(architecture, weights, settings)
    inputs.model.to(device)
    if settings.test_samples and settings.test_samples < len(inputs.test.rows):
        test = inputs.test.apart(settings.test_samples, settings.split_seed or 0)
        inputs = replace(inputs, test=test)
    inputs.warn_if_near_chance()
    return inputs.labelled_by(inputs.model)


def _check_options(settings: Common, *, reads_text: bool) -> None:
    reads, unused = ("text", IMAGE_OPTIONS) if reads_text else ("images", TEXT_OPTIONS)
    if given := settings.changed(unused):
        raise InputError(f"{given[0]} has no use: {settings.net} reads {reads}.")
    data = str(settings.data)
    if not reads_text and (hub_id(data) or Path(data).suffix.lower() in TEXT_SUFFIXES):
        raise InputError(
            f"{settings.net} reads images, which come from a folder or an .npz. --data {data} is "
            "for a model of text, --net hf:ID_OR_FOLDER."
        )


def _find_weights(architecture: Architecture, settings: Common) -> Weights:
    if path := settings.weights:
        return Checkpoint.read(Path(path), allow_pickle=settings.allow_pickle), path
    if found := bundled.WEIGHTS.get((architecture.name, str(settings.data))):
        return Checkpoint.read(found[0]), found[1]
    return None, f"published for {architecture.name}"


def _build(
    architecture: Architecture, spec: NetworkSpec, weights: Weights | None, seed: int
) -> tuple[nn.Module, str | None]:
    """The network, and where its weights came from, unless they are random."""
    checkpoint, source = weights or (None, None)
    with seeded(seed):
        if checkpoint:
            checkpoint.load_into(model := architecture.build(spec))
            return model, source
        if not (source and architecture.fetch and architecture.published_classes == spec.classes):
            return architecture.build(spec), None
        try:
            return architecture.fetch(), source
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"The published weights of {architecture.name} could not be downloaded: "
                f"{explain(error)}. Give them as --weights."
            ) from error


def _with_text(
    architecture: Architecture, weights: Weights | None, settings: Common
) -> NetworkAndData:
    hub = architecture.hub
    assert hub
    spec = NetworkSpec(hub.name, len(hub.classes), ())
    model, source = _build(architecture, spec, weights, settings.seed)
    tokenizer = hub.tokenizer()
    companions = (Companions.of(model, tokenizer, hub.source) or Companions()).fetched()
    use = text_use(hub.name, model, tokenizer, companions, settings)
    splits = open_texts(settings, use, find_tables(str(settings.data)))
    train, test = splits.train, splits.test
    # A model may read fewer tokens than its files say, and that must not show only at the test.
    longest = max((train, test), key=lambda split: split.longest)
    run_or_explain(model, longest.batch(longest.samples.lengths.argmax()[None]))
    length = use.tokenizing.length
    spec = NetworkSpec(hub.name, len(use.classes), (int(length),) if length < math.inf else ())
    origin, task = Origin(spec, use.classes or None, None, companions), use.task
    if use.one_score and not settings.task:
        # Only the data shows whether one score ranks, classifies or measures.
        task = find_task(model, list(test.apart(_CHECKED_SAMPLES, settings.seed)))
    found = NetworkAndData(
        model, source, train, test, origin, settings, task, use.unit, splits.place
    )

    def other(data: str) -> TextBatches:
        unsplit = replace(settings, data=data, train_split=None, test_split=None)
        return open_texts(unsplit, use, find_tables(data), whole=True).test

    return replace(found, third=splits.third, names_a_test=splits.names_a_test, other=other)


def with_images(
    architecture: Architecture, weights: Weights | None, settings: Common
) -> NetworkAndData:
    data_dir = Path(settings.data_dir or "data")
    dataset = open_dataset(str(settings.data), data_dir, settings.split_seed or 0, settings.classes)

    def prepared(channels: int | None) -> tuple[Dataset, Batch, tuple[int, ...]]:
        """With two images as the network gets them, and the shape of one."""
        preprocessing = choose_preprocessing(architecture, dataset, settings, channels)
        ready = dataset.prepared(preprocessing, keyword=architecture.keyword)
        images = ready.train.batch(torch.zeros(2, dtype=torch.long))
        return ready, images, tuple(images.inputs[0].shape[1:])

    hub, classes = architecture.hub, len(dataset.classes)
    if hub or classes < 2:
        classes = architecture.classes(2)
    spec = NetworkSpec(architecture.name, classes, prepared(None)[2])
    if weights and weights[0]:
        spec = spec_from_weights(architecture, spec, weights[0])
    model, source = _build(architecture, spec, weights, settings.seed)
    dataset, images, shape = prepared(input_channels(model))
    spec = replace(spec, input_shape=shape)
    task, names = _task_and_classes(model.float().eval(), images, dataset, spec, settings.task)
    if not names:
        dataset = dataset.map(lambda split: replace(split, labels=None))
    elif hub and not settings.classes:
        names, own = hub.classes, dataset.classes if len(dataset.classes) > 1 else ()
        dataset = dataset.renumbered(ModelClasses(names).of_ordered(own, str(settings.data)), names)
    train, test, third = dataset.train, dataset.test, dataset.validation
    companions = Companions.of(model, source=hub.source) if hub else None
    network = None if is_user_code(spec.name) else spec
    origin = Origin(network, names, train.preprocessing, companions)

    def other(data: str) -> ImageBatches:
        held = replace(architecture, build=lambda _: model)
        found = with_images(held, None, replace(settings, data=data)).labelled_by(model)
        return found.test.joined(found.train)

    found = NetworkAndData(model, source, train, test, origin, settings, task, third=third)
    return replace(found, names_a_test=dataset.names_a_test, other=other)


@torch.no_grad()
def _task_and_classes(
    model: nn.Module, images: Batch, dataset: Dataset, spec: NetworkSpec, named: str | None
) -> tuple[Task, tuple[str, ...]]:
    """An image's only label is its class, so no other task has labels or class names."""
    images = replace(images, target=None)
    try:
        output = feed_copy(model, images)
    except Exception as error:  # The user's forward may raise anything.
        shape = "x".join(map(str, spec.input_shape))
        raise InputError(f"{spec.name} does not fit {shape} images: {explain(error)}") from error
    # Images without labels take the original's, so class scores are enough to show a classifier.
    shapes = [x.shape[1:] for x in float_outputs(output)]
    is_binary = shapes in ([()], [(1,)]) and len(dataset.classes) == 2
    labels = torch.zeros(len(images), dtype=torch.long)
    has_scores = is_binary or (list(map(len, shapes)) == [1] and shapes[0][0] > 1)
    sample = [replace(images, target=labels if has_scores and not named else None)]
    task = find_task(model, sample, named)
    names = dataset.classes if len(dataset.classes) > 1 else ()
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
