"""The caller's generators and TF32 settings neither get in the way nor change."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from mlbase.devices import seeded
from tests.graphs.networks import pruned


def test_no_seed_waits_for_a_gpu_that_has_not_started(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    torch.manual_seed(7)
    waiting = torch.cuda._lazy_seed_tracker.get_calls()
    with seeded(0):
        assert torch.initial_seed() == 0
    assert (torch.initial_seed(), torch.cuda._lazy_seed_tracker.get_calls()) == (7, waiting)


@pytest.mark.parametrize(("backend", "suffix"), [(torch.cuda, "_all"), (torch.mps, "")])
def test_a_gpus_generator_is_seeded_and_given_back(backend, suffix, monkeypatch):
    states = ["the caller's"]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: backend is torch.cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: backend is torch.mps)
    monkeypatch.setattr(backend, f"get_rng_state{suffix}", lambda: states[-1])
    for name in ("set_rng_state", "manual_seed"):
        monkeypatch.setattr(backend, name + suffix, states.append)
    with seeded(3):
        pass
    assert states == ["the caller's", 3, "the caller's"]


# In a process of its own, since torch has no way back to some of its defaults.
UNDER_EACH_SETTING = """
import sys, torch
from tests.graphs.networks import mlp, pruned

def settings():
    b = torch.backends
    kernels = (b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv)
    return [x.fp32_precision for x in (b, b.cudnn, b.mkldnn, *kernels)]

defaults = settings()
for precision in ("ieee", "tf32"):
    torch.backends.fp32_precision = precision
    before = settings()
    pruned(mlp(4, 16, 2), [torch.randn(32, 4)]).export_onnx(f"{sys.argv[1]}/{precision}.onnx")
    assert settings() == before, settings()
torch.backends.fp32_precision = "none"
assert settings() == defaults, settings()
"""


def test_the_whole_path_runs_under_any_fp32_precision(tmp_path):
    subprocess.run([sys.executable, "-c", UNDER_EACH_SETTING, tmp_path], check=True)


def test_a_right_cut_passes_its_check_where_products_are_coarse(monkeypatch):
    def coarse(layer, x):
        """As a GPU would, in modules alone: a program calls ATen."""
        y = nn.functional.linear(x, layer.weight, layer.bias)
        is_exact = torch.backends.cuda.matmul.fp32_precision != "tf32"
        return y if is_exact or torch.compiler.is_exporting() else y.bfloat16().float()

    monkeypatch.setattr(nn.Linear, "forward", coarse)
    kernels = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8))
    torch.set_float32_matmul_precision("high")
    try:
        assert pruned(model, [torch.randn(64, 4)]).model[0].out_features < 32
        assert torch.get_float32_matmul_precision() == "high"
        assert [kernel.fp32_precision for kernel in kernels] == ["tf32"] * 2
    finally:
        torch.set_float32_matmul_precision("highest")
        for kernel in kernels:
            kernel.fp32_precision = "none"
