"""Small networks and data that many tests share."""

from functools import partial

import onnxruntime
import torch
from torch import nn

from graphs.ir.signature import Signature
from graphs.ir.tracing.capture import capture
from mlbase.batches import Batch, Batches
from mlbase.data.readers import unpack_for
from mlbase.data.sampling import draw_sample
from mlbase.devices import seeded
from mlbase.modules import working_copy
from mlbase.quality.meter import QualityMeter, Validation
from mlbase.tasks.finding import find_task
from pruning.methods.channels.analysis import analyse
from pruning.search.cutting import prune_by
from pruning.search.planning import Planner, WidthRules


def convnet(width=8, classes=4):
    """Two convolutions and a classifier, for 3x8x8 images. It has 3 * width prunable channels."""
    model = nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(8 * width, classes),
    )
    return as_if_trained(model)


def as_if_trained(model):
    """Fresh norms treat all channels alike, which would hide a cut of the wrong ones."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim == 1 and tensor.std(correction=0) == 0:
                tensor += 0.3 * (torch.rand_like(tensor) - (0 if "var" in name else 0.5))
    return model.eval()


def images(batches=4, size=16, classes=4, shape=(3, 8, 8)):
    """Labelled batches in which each class is a pattern of its own, plus noise."""
    with seeded(1):
        patterns = torch.randn(classes, *shape)
        labels = torch.randint(classes, (batches, size))
        return [(patterns[y] + torch.randn(size, *shape), y) for y in labels]


def trained(model, x, labels, steps=100):
    optimizer = torch.optim.Adam(model.train().parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    return model.eval()


def trained_convnet():
    """With 2,048 other images, which are so noisy that it gets some wrong."""
    with seeded(2):
        data = [(x + 4 * torch.randn_like(x), y) for x, y in images(batches=128, size=64)]
        model = convnet(16).train()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for x, y in data[32:]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model.eval(), data[:32]


def analysed(model, data=None, **options):
    return analyse(model, draw_sample(data or images(), 256), **options)


def program_of(model, *inputs):
    return capture(working_copy(model), Signature.of([Batch(inputs)]))


class Then(nn.Module):
    """A function as a network."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def compared(original, changed, data, task=None):
    batches = list(Batches(data, unpack_for(original, None)))
    found = find_task(original, batches, task)
    return QualityMeter(original.eval(), found, Validation(batches)).of_module(changed.eval())


def relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def same_weights(first, second):
    one, other = first.state_dict(), second.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[n], other[n]) for n in one)


def run_onnx(path, **inputs):
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, feed)[0])


def prune_to(analysis, scores, budget, *, refit=True):
    """A smaller module and its report, at free widths."""
    choose = partial(Planner(analysis, scores, WidthRules(1)).choose, budget)
    return prune_by(analysis, choose, budget, refits=refit)
