"""The pipeline on a GPU or the simulated device. `test_second_device.py` gives it a process."""

import sys
from pathlib import Path

import pytest
import torch

import gnnprune
from mlbase.modules import device_of
from tests import tiny_transformers
from tests.helpers import convnet, images, relative_error, run_onnx

if IS_SIMULATED := sys.argv[2] == "simulated":
    from tests.devices.simulated import DEVICE
else:
    DEVICE = torch.device(sys.argv[2])
    # ONNX Runtime on the CPU is the reference, and TF32 is a thousandth away from it.
    torch.backends.cudnn.allow_tf32 = False


def check_the_device():
    x = torch.ones(2).to(DEVICE)
    assert (x + x).cpu().tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="both"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="float64"):
        x.double()


def check_a_convnet(folder):
    model, data = convnet(16), images(8)
    x, expected = data[0][0], gnnprune.prune(model, data, max_macs=0.6)
    model.to(DEVICE)
    small = gnnprune.prune(model, data, max_macs=0.6)
    assert device_of(small.model) == DEVICE
    if IS_SIMULATED:  # A GPU draws other random numbers.
        assert relative_error(small.model(x.to(DEVICE)).cpu(), expected.model(x)) < 1e-3
    gnnprune.train_scorer(model, data, epochs=1, steps=2)
    gnnprune.retrain(small, data, lr=0.01)
    small = gnnprune.retrain(small, data)
    assert gnnprune.profile(small, data).macs == small.cut.macs[1]
    tiny = gnnprune.quantize(small, data, qat_epochs=1)
    for result in (small, tiny):
        wanted = result.model(x.to(DEVICE)).cpu()
        result.save(folder)
        loaded = gnnprune.load(folder, convnet(16).to(DEVICE))
        assert relative_error(loaded(x.to(DEVICE)).cpu(), wanted) < 1e-5
        result.export_onnx(folder / "model.onnx")
        assert relative_error(run_onnx(folder / "model.onnx", input=x), wanted) < 0.05


def check_a_transformer(folder):
    model = tiny_transformers.tiny("llama").to(DEVICE)
    data = tiny_transformers.batches(model)
    small = gnnprune.retrain(gnnprune.prune(model, data, max_macs=0.7, align=8), data)
    tiny = gnnprune.quantize(small, data, precisions=(8, 4), compression=0.2)
    assert device_of(tiny.model) == DEVICE
    if not IS_SIMULATED:
        assert tiny.model.generate(data[0]["input_ids"].to(DEVICE), max_new_tokens=2).is_cuda
        tiny.export(folder / "generating")
    tiny.export_onnx(folder / "model.onnx")


def check_every_method(folder):
    model = tiny_transformers.tiny("vit", patch_size=1).to(DEVICE)
    data = tiny_transformers.batches(model)
    for method in ("tokens", "resolution", "factors"):
        small = gnnprune.prune(model, data, max_macs=0.85, methods=method)
        assert device_of(small.model) == DEVICE
    small = gnnprune.prune(convnet(16).to(DEVICE), images(8), max_macs=0.6, methods="factors")
    gnnprune.quantize(small, images(8), precisions=(8,)).export_onnx(folder / "model.onnx")


class WithTable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = convnet().to(DEVICE)
        self.table = torch.rand(4).to(DEVICE)

    def forward(self, x):
        return self.layers(x) * self.table


def check_a_plain_tensor_attribute(folder):
    small, x = gnnprune.prune(WithTable(), images(), max_macs=0.7), images()[0][0]
    small.export_onnx(folder / "model.onnx")
    wanted = small.model(x.to(DEVICE)).cpu()
    assert relative_error(run_onnx(folder / "model.onnx", input=x), wanted) < 1e-4
    assert small.model.table.device == DEVICE


if __name__ == "__main__":
    torch.manual_seed(0)
    if IS_SIMULATED:
        check_the_device()
    check_a_convnet(Path(sys.argv[1]))
    check_a_transformer(Path(sys.argv[1]))
    check_a_plain_tensor_attribute(Path(sys.argv[1]))
    check_every_method(Path(sys.argv[1]))
