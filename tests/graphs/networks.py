"""Small networks for the tests of capture, and the whole path that each must survive."""

import onnxruntime
import torch
from torch import nn

import gnnprune
from mlbase.batches import tensors_in
from tests.helpers import relative_error


class Net(nn.Module):
    """Holds the given parts, and runs `function(self, *inputs)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(inputs, hidden, outputs):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def calls(make, count=4):
    return [(make(), None) for _ in range(count)]


def pruned(model, data):
    return gnnprune.prune(model, data, max_macs=0.7, scorer="l2")


def quantized(model, data):
    return gnnprune.quantize(model, data, precisions=(8,))


def run_file(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    pairs = zip(session.get_inputs(), tensors_in(inputs), strict=True)
    return [torch.as_tensor(x) for x in session.run(None, {i.name: x.numpy() for i, x in pairs})]


def assert_file_equals(path, module, inputs, tolerance=1e-4):
    expected = tensors_in(module(*inputs))
    for new, old in zip(run_file(path, *inputs), expected, strict=True):
        assert new.shape == old.shape
        assert relative_error(new.float(), old.float()) < tolerance


def assert_survives(stage, model, data, others, folder):
    """Saved, opened and exported, the result gives its own outputs on the `others` inputs."""
    result = stage(model, data)
    result.save(folder / "saved")
    gnnprune.open(folder / "saved", model).export_onnx(path := folder / "model.onnx")
    for inputs in others:
        assert_file_equals(path, result.model, inputs, 1e-4 if stage is pruned else 0.05)
        if stage is quantized:
            assert_file_equals(path, model, inputs, 0.1)
    return result
