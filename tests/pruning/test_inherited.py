"""What refit does with the error that earlier cuts pass on."""

import pytest
import torch
from torch import nn

from gnnprune.zoo.resnet import CifarResNet
from graphs.channels.gating import gated
from graphs.ir.branches import find_branches, without_branches
from graphs.ir.runner import run
from pruning.recovery.inherited import inherited_shares
from pruning.recovery.refitting import refit
from tests.helpers import analysed, images
from tests.tiny_transformers import batches, tiny


class Block(nn.Module):
    def __init__(self, width, units):
        super().__init__()
        self.up, self.down = nn.Linear(width, units), nn.Linear(units, width)

    def forward(self, x):
        return x + self.down(self.up(x))


def blocks(shape, count=2):
    model = nn.Sequential(*(Block(shape[-1], 8) for _ in range(count)))
    return analysed(model, list(torch.randn(shape)))


def by_layer(program, shortened):
    shares = inherited_shares(program, shortened)
    return {program.op(name).layer: share for name, share in shares.items()}


def test_a_branch_makes_up_for_its_own_lost_units_and_half_of_the_error_before_it():
    analysis = blocks((4, 32, 6, 4))
    program, coupling = analysis.program, analysis.coupling
    first, second = (coupling.axes[f"{index}.up.weight"][0] for index in "01")
    # One unit cannot do its block's work. Four span the second block's input, and so can.
    kept = torch.zeros(coupling.count, dtype=torch.bool)
    kept[first[:1]] = kept[second[:6]] = True
    fitted = refit(analysis.calibration, analysis.edits(kept), analysis.layers)
    changed = {name for name, x in fitted.tensors.items() if x is not program.tensors[name]}
    assert {name.rpartition(".")[0] for name in changed} == {"0.down", "1.down"}

    x = analysis.sample[0]
    early = program.with_tensors({n: t for n, t in fitted.tensors.items() if n.startswith("0.")})
    inherited = run(gated(early, coupling, kept.index_fill(0, second, True)), x) - run(program, x)
    left = run(fitted, x) - run(program, x)
    assert float((left - inherited / 2).norm() / inherited.norm()) < 0.05


@pytest.mark.parametrize("kind", ["distilbert", "gpt2", "llama", "vit"])
def test_only_the_last_matrix_of_a_transformers_branch_cancels_inherited_error(kind):
    model = tiny(kind, layers=1)
    program = analysed(model, batches(model)).program
    shares = inherited_shares(program, program)
    for branch in (branches := find_branches(program)):
        *inside, last = (
            shares[op.name] for op in program.ops if op.name in branch.names & {*shares}
        )
        assert (set(inside), last) == ({0}, 0.5)
    assert len(branches) == 2


def test_the_layers_next_to_a_removed_branch_cancel_all_of_the_error():
    program = blocks((2, 8, 6, 4), count=4).program
    shares = by_layer(program, without_branches(program, find_branches(program)[1:2]))
    assert {"0.up", "3.up", "3.down"} == shares.keys() - {"1.up", "1.down"}


def test_convolutions_and_layers_with_one_row_for_each_sample_cancel_all_of_it():
    for analysis in (analysed(CifarResNet(1), images(2)), blocks((2, 8, 4))):
        assert find_branches(analysis.program)
        assert not by_layer(analysis.program, analysis.program)
