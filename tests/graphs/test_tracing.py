"""Tracing keeps sizes free, and leaves the process's other threads alone."""

import builtins
import logging
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gnnprune
from graphs.ir.runner import run
from graphs.ir.signature import Signature
from graphs.ir.tracing.capture import capture
from graphs.runtime.onnx_files import Runtime
from mlbase.batches import Batch
from tests.helpers import convnet, images, program_of, run_onnx, same_weights


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(4, 6), nn.Linear(6, 2), function

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def sequences(samples, length):
    return torch.randn(samples, length, 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(len(x), -1, 2, 3).flatten(2),
        lambda x: x.reshape(len(x) * x.shape[1], 6).reshape(x.shape),
        lambda x: torch.cat([x, x]).reshape(2 * len(x), -1, 6)[: len(x)],
        lambda x: x + torch.ones(len(x) + 1, 1, 6).cumsum(0)[1:],
        lambda x: x + x.sum(0) / len(x),
        lambda x: x + torch.arange(len(x[0]))[:, None],
        lambda x: x[torch.arange(len(x))],
    ],
)
def test_a_size_that_len_reads_stays_free(function, tmp_path):
    model, x = Around(function).eval(), sequences(7, 9)
    signature = Signature.of([Batch((sequences(4, length),)) for length in (5, 8)])
    program = capture(model, signature)
    assert not program.fixed_batch
    torch.testing.assert_close(run(program, Batch((x,))), model(x))
    Runtime.write(model, signature, tmp_path / "model.onnx")
    torch.testing.assert_close(run_onnx(tmp_path / "model.onnx", input=x), model(x))


@pytest.mark.parametrize("power", [-1, -0.5])
def test_a_factor_from_len_stays_free(power):
    model, x = Around(lambda x: x * len(x) ** power).eval(), sequences(7, 3)
    torch.testing.assert_close(run(program_of(model, x), Batch((x,))), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.stack([x[row].sin() for row in range(len(x))]),
        lambda x: x * 1.5 ** len(x),
    ],
)
def test_a_use_of_len_that_cannot_be_followed_fixes_the_size(function):
    assert program_of(Around(function), sequences(4, 3)).fixed_batch


def test_another_thread_sees_nothing_of_a_trace(caplog, tmp_path):
    x = images()[0][0]
    quantized = gnnprune.quantize(convnet(), images(), precisions=(8,)).model
    expected, seen = quantized(x), []

    def state():
        backends = torch.backends.mha.get_fastpath_enabled()
        return builtins.len, sys.stderr, logging.root.manager.disable, backends

    def look():
        warnings.warn("from another thread", stacklevel=1)
        logging.getLogger("torch.mine").warning("from another thread")
        seen.append((state(), torch.equal(quantized(x), expected)))

    def interrupt(values):
        other.submit(look).result()
        return values.reshape(len(values), -1, values.shape[-1])

    before = state()
    logging.getLogger("torch.mine").addHandler(caplog.handler)
    with (
        ThreadPoolExecutor(1) as other,
        warnings.catch_warnings(record=True, action="always") as heard,
    ):
        small = gnnprune.prune(Around(interrupt), [sequences(8, 3)], ratio=0.5, scorer="l2")
        small.export_onnx(tmp_path / "model.onnx")
    assert set(seen) == {(before, True)}
    assert sum("another thread" in str(warning.message) for warning in heard) == len(seen)
    assert len({id(r) for r in caplog.records if "another thread" in r.message}) == len(seen)


def test_two_threads_prune_as_one_would():
    model, data = convnet(), images()
    alone, filters = gnnprune.prune(model, data, ratio=0.5), list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: gnnprune.prune(model, data, ratio=0.5), range(2)))
    assert all(same_weights(result.model, alone.model) for result in results)
    assert warnings.filters == filters


def test_a_trace_that_fails_prints_nothing(capfd):
    with pytest.raises(gnnprune.InputError, match="cannot capture"):
        program_of(Around(lambda x: x if x.sum() > 0 else -x), sequences(4, 3))
    assert capfd.readouterr() == ("", "")
