"""Constructs that break pruning tools. `prune` itself compares each cut with the gated network."""

import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import gnnprune
from graphs.channels.following import couple
from graphs.channels.gating import gated
from graphs.ir.runner import run
from mlbase.batches import Batch, float_outputs
from pruning.core.budget import Budget
from pruning.core.costs import Cost
from pruning.core.edits import applied
from pruning.methods.channels.edits import RemoveChannels
from pruning.search.choice import choose
from tests.awkward import CASES
from tests.helpers import as_if_trained, program_of, relative_error
from tests.spellings import BLOCKS, Composed, chain

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm` is deprecated|oneDNN)")


def macs_by_torch(model, inputs):
    """For one sample. The fused attention and LSTM kernels are off, as the counter misses them."""
    with (
        torch.backends.mkldnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        model(*inputs)
    return counter.get_total_flops() // 2 // len(inputs[0])


@pytest.mark.parametrize("name", CASES)
def test_an_awkward_network_is_pruned_trained_and_reloaded(name, tmp_path):
    build, shapes = CASES[name]

    def inputs(size):
        return tuple(torch.randn(size, *shape[1:]) for shape in shapes)

    model, data, x = as_if_trained(build()), [(inputs(8), None), (inputs(8), None)], inputs(5)
    small = gnnprune.prune(model, data, max_macs=0.6)
    assert type(small.model) is build
    assert small.cut.macs == (macs_by_torch(model, x), macs_by_torch(small.model, x))
    assert small.cut.macs[1] <= 0.6 * small.cut.macs[0]
    assert not any("trial cut" in pin.reason for pin in small.cut.pins)

    trained = gnnprune.retrain(small, data)
    sum(y.sum() for y in float_outputs(trained.model.train()(*x))).backward()
    assert all(p.grad is not None for p in trained.model.parameters() if p.requires_grad)
    trained.save(tmp_path)
    again = gnnprune.load(tmp_path, model=build())
    torch.testing.assert_close(again(*x), trained.model.eval()(*x))
    assert repr(again) == repr(trained.model)


def check_cut_equals_gated(model):
    """With the rules alone: no trial cut may pin what they get wrong."""
    x = torch.randn(5, 3, 4, 4)
    program = program_of(model, x)
    coupling = couple(program)
    cost = Cost.of("prune", model, program, coupling)
    for _ in range(3):
        kept = choose(torch.rand(coupling.count), coupling, cost, Budget("prune", 0.35))
        masked = run(gated(program, coupling, kept), Batch((x,)))
        smaller = applied(model, [RemoveChannels(coupling, kept)])
        assert relative_error(smaller(x), masked) < 1e-4
        assert relative_error(model(x), masked) > 1e-3
    return coupling


@pytest.mark.parametrize("name", BLOCKS)
def test_channels_are_cut_through_each_spelling(name):
    coupling = check_cut_equals_gated(as_if_trained(chain(name)))
    pinned = {pin.layer: pin.channels for pin in coupling.pins}
    assert pinned == ({"2": 5, "1.inner": 4} if name == "literal slice" else {"2": 5})


@pytest.mark.parametrize("seed", range(25))
def test_a_random_composition_equals_its_gated_network(seed):
    check_cut_equals_gated(as_if_trained(Composed(random.Random(seed))))
