from types import SimpleNamespace

import pytest
import torch

import gnnprune
from graphs.ir import memory
from mlbase.batches import tensors_in
from mlbase.least_squares import NormalEquations
from tests.helpers import convnet, images, relative_error, same_weights


def ridge(x, y, damping, centred):
    x, y = (part.double() - centred * part.double().mean(-2, keepdim=True) for part in (x, y))
    return torch.linalg.solve(x.mT @ x + damping * torch.eye(x.shape[-1]), x.mT @ y).float()


def streamed(x, y, centred, at_once=700):
    equations = NormalEquations(centred=centred)
    for rows in zip(x.split(at_once, -2), y.split(at_once, -2), strict=True):
        equations.add(*rows)
    return equations


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("shape", [(10_000, 12), (30, 200), (3, 5000, 7)])
def test_streamed_rows_give_the_ridge_solution(shape, centred):
    x = torch.randn(shape) + 1
    y, other = (x @ torch.randn(shape[-1], 3) + torch.randn(*shape[:-1], 3) + 2 for _ in range(2))
    equations = streamed(x, y, centred)
    solve = equations.solver(5.0)
    assert relative_error(solve(), ridge(x, y, 5.0, centred)) < 1e-4
    equations.retarget(zip(x.split(900, -2), other.split(900, -2), strict=True))
    assert relative_error(solve(), ridge(x, other, 5.0, centred)) < 1e-4
    torch.testing.assert_close(equations.means()[1], centred * other.mean(-2, keepdim=True))


def test_a_small_variance_beside_a_large_mean_is_kept():
    x = 1000 + 0.1 * torch.randn(20_000, 4)
    y = (x - 1000) @ torch.randn(4, 2)
    assert relative_error(streamed(x, y, True).solver(1e-3)(), ridge(x, y, 1e-3, True)) < 1e-2


def test_memory_grows_neither_with_the_rows_nor_with_the_square_of_a_wide_layer():
    for rows, columns, most in ((100_000, 8, 5000 * 9), (20, 3000, 20 * 3001)):
        equations = streamed(torch.randn(rows, columns), torch.randn(rows, 1), True)
        assert sum(tensor.numel() for tensor in tensors_in(vars(equations))) <= most


def test_samples_beyond_memory_are_used_all_the_same(monkeypatch):
    def compressed():
        small = gnnprune.prune(model, images(), ratio=0.5, scorer="l2")
        return gnnprune.quantize(small, images(), precisions=(4,)).model

    model = convnet()
    in_memory = compressed()
    monkeypatch.setattr(memory, "_CACHE_BYTES", 1000)
    assert same_weights(compressed(), in_memory)

    monkeypatch.setattr(memory.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.warns(UserWarning, match="only 32 of the 64 calibration samples"):
        assert not same_weights(compressed(), in_memory)
