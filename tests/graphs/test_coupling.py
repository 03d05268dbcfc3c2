import torch
from torch import nn

from gnn.features.channels import basic_features
from gnnprune.zoo.lenet import LeNet5
from gnnprune.zoo.resnet import CifarResNet
from gnnprune.zoo.wrn import WideResNet
from graphs.channels.following import couple
from graphs.pyg.graph import build_graph
from tests.helpers import program_of

IMAGES = torch.randn(2, 3, 32, 32)


def filters(coupling, layer):
    return coupling.axes[f"{layer}.weight"][0]


def test_a_residual_stream_is_one_family_of_sets():
    coupling = couple(program_of(WideResNet(16, 1, 10, 3), IMAGES))
    streams, inside_blocks = 16 + 32 + 64, 2 * (16 + 32 + 64)
    assert coupling.count == streams + inside_blocks


def test_a_padded_shortcut_couples_the_channels_between_its_zeros_and_keeps_both_sides_equal():
    coupling = couple(program_of(CifarResNet(1), IMAGES))
    widened = filters(coupling, "layer2.0.conv2")
    assert torch.equal(widened[8:24], filters(coupling, "conv1"))
    assert torch.equal(widened[:8], widened[24:])
    assert len(widened.unique()) == 24


def test_a_flattened_channel_owns_a_run_of_inputs():
    coupling = couple(program_of(LeNet5(10, 3), IMAGES))
    expected = filters(coupling, "conv2").repeat_interleave(25)
    assert torch.equal(coupling.axes["fc1.weight"][1], expected)


def test_a_concatenation_lines_sets_up():
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.out = nn.Linear(4, 3), nn.Linear(4, 5), nn.Linear(8, 2)

        def forward(self, x):
            return self.out(torch.cat([self.right(x), self.left(x)], 1))

    coupling = couple(program_of(Joined(), torch.ones(2, 4)))
    expected = torch.cat([filters(coupling, "right"), filters(coupling, "left")])
    assert torch.equal(coupling.axes["out.weight"][1], expected)


def test_an_operator_without_a_rule_pins_its_channels_and_says_where():
    class Spectral(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](torch.fft.fft(self[0](x)).real))

    model = Spectral(nn.Linear(4, 6), nn.Linear(6, 5), nn.Linear(5, 2))
    coupling = couple(program_of(model, torch.ones(2, 4)))
    assert coupling.count == 5
    assert "0 keeps 6 channels: they reach fft_fft in test_coupling.py:" in str(coupling.pins[0])


def test_the_six_basic_features_describe_each_filter():
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 1))
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0] = torch.tensor([0.0, 0, 0, 4]), 0.5
    program = program_of(model, torch.ones(2, 4))
    coupling = couple(program)
    features = basic_features(program, coupling)[filters(coupling, "0")[0]]
    torch.testing.assert_close(features, torch.tensor([1, 3**0.5, 6, 21, 4, 0.5]))


def test_edges_grow_linearly_with_the_width():
    def edges(width):
        program = program_of(WideResNet(10, width, 10, 3), IMAGES)
        coupling = couple(program)
        return build_graph(program, coupling, basic_features(program, coupling)).num_edges

    assert edges(2) < edges(8) < 4 * edges(2)
