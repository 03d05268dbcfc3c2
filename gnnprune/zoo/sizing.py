"""The class count and the input channels that a checkpoint was trained with."""

from dataclasses import replace

import torch

from gnnprune.settings.common import is_user_code
from gnnprune.zoo.catalog import Architecture, NetworkSpec
from gnnprune.zoo.weights import Checkpoint
from mlbase.devices import seeded


def spec_from_weights(
    architecture: Architecture, guess: NetworkSpec, checkpoint: Checkpoint
) -> NetworkSpec:
    """Each is read off the axis that changes when the network is built with another value."""
    if is_user_code(guess.name):
        return guess
    channels, *size = guess.input_shape

    def shapes(spec: NetworkSpec) -> dict[str, torch.Size]:
        with seeded(0):
            return {name: t.shape for name, t in architecture.build(spec).state_dict().items()}

    with seeded(0):
        model = architecture.build(guess)
    state, built = checkpoint.state_for(model), model.state_dict()
    if all(state[name].shape == t.shape for name, t in built.items() if name in state):
        return guess

    def read(other: NetworkSpec, default: int) -> int:
        for name, shape in shapes(other).items():
            if name in state and state[name].ndim == len(shape):
                for axis, (first, second) in enumerate(zip(built[name].shape, shape, strict=True)):
                    if first == default != second:
                        return state[name].shape[axis]
        return default

    classes = read(replace(guess, classes=guess.classes + 1), guess.classes)
    channels = read(replace(guess, input_shape=(4 - channels, size[0], size[1])), channels)
    return NetworkSpec(guess.name, classes, (channels, size[0], size[1]))
