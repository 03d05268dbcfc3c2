"""How images are prepared, from the options, the network and the data, in that order."""

from dataclasses import replace

from torch import nn

from gnnprune.data.images import COLOUR, GREY, Preprocessing
from gnnprune.data.splits import Dataset
from gnnprune.settings.common import Common
from gnnprune.zoo.catalog import Architecture
from gnnprune.zoo.image_processors import gives_same_colours
from mlbase.errors import InputError


def input_channels(model: nn.Module) -> int | None:
    first = next((part for part in model.modules() if isinstance(part, nn.Conv2d)), None)
    return first.in_channels if first and first.in_channels in (1, 3) else None


def choose_preprocessing(
    architecture: Architecture, dataset: Dataset, settings: Common, channels: int | None = None
) -> Preprocessing:
    """Images get as many channels as there are means."""
    own, stored = architecture.preprocessing, dataset.train.samples[0].shape
    is_stated = dataset.normalised or (settings.mean and settings.std)
    hub = None if is_stated else architecture.hub
    if hub and own and not gives_same_colours(hub.image_processor(), own):
        raise InputError(
            f"The image processor of {hub.name} changes colours by more than a mean and a "
            "deviation, so the model would get wrong images. Give its outputs as an .npz, or "
            "state --mean and --std."
        )
    channels = channels or max(len(own.mean) if own else stored[0], len(settings.mean or ()))
    own = own or (GREY if channels == 1 else COLOUR)
    if len(own.mean) != channels:
        own = replace(own, mean=(sum(own.mean) / 3,), std=(sum(own.std) / 3,))
    if dataset.normalised:
        own = replace(own, mean=(0.0,), std=(1.0,))
    side = settings.image_size
    needs_side = dataset.mixed_sizes or max(stored[1:]) > architecture.largest_side
    if needs_side and not (side or own.crop):
        if architecture.usual_side is None:
            raise InputError(f"The images of {settings.data} differ in size. Give --image-size.")
        side = architecture.usual_side
    if side:
        margin = own.resize / own.crop if own.resize and own.crop else 1
        own = replace(own, resize=round(side * margin), crop=side)
    mean, std = settings.mean or own.mean, settings.std or own.std
    if channels not in (1, 3) or {len(mean), len(std)} - {1, channels}:
        raise InputError(
            "--mean and --std take one value, or one for each of the network's channels."
        )
    return replace(own, mean=mean * (channels // len(mean)), std=std * (channels // len(std)))
