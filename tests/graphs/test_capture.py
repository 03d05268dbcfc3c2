import pytest
import torch
from torch import nn

from gnnprune.zoo.resnet import CifarResNet
from graphs.ir.runner import Execution, run
from mlbase.batches import Batch
from mlbase.errors import InputError
from tests.helpers import as_if_trained, program_of


def test_the_program_equals_the_module_at_another_batch_size():
    model, x = as_if_trained(CifarResNet(1)), torch.randn(5, 3, 16, 16)
    torch.testing.assert_close(run(program_of(model, x), Batch((x,))), model(x))


def test_a_paused_run_can_be_finished_twice():
    model, x = as_if_trained(CifarResNet(1)), torch.randn(3, 3, 16, 16)
    program = program_of(model, x)
    paused = Execution.start(program, Batch((x,))).advance(program, len(program.ops) // 2)
    for _ in range(2):
        torch.testing.assert_close(paused.finish(program), model(x))


def test_inputs_that_do_not_fit_are_named():
    with pytest.raises(InputError, match=r"fails on inputs of shape \(2, 5\)"):
        program_of(nn.Linear(4, 2), torch.ones(3, 5))


def test_a_forward_whose_sizes_cannot_be_followed_says_why():
    class Strict(nn.Linear):
        def forward(self, x):
            if type(self.in_features) is not int:
                raise TypeError("only an exact int will do")
            return super().forward(x)

    with pytest.warns(UserWarning, match="cannot be followed.*only an exact int will do"):
        program_of(Strict(4, 2), torch.randn(3, 4))
