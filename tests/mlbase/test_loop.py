import pytest
import torch

from mlbase.batches import Batches
from mlbase.errors import InputError
from mlbase.io.files import read_json, read_tensors, write_tensors
from mlbase.loop import fit
from mlbase.modules import clone
from mlbase.optimizing.schedule import Schedule
from mlbase.tasks.kinds.class_scores import cross_entropy
from mlbase.tasks.kinds.classification import Classification
from tests.helpers import convnet, images, same_weights

from corpus.muon import Muon, orthogonalise


def train(model, schedule, **options):
    def objective(batch, _):
        noisy = batch.args[0] + 0.1 * torch.randn_like(batch.args[0])
        return {"loss": cross_entropy(model(noisy), batch.target)}

    return fit(model, objective, Batches(images()), schedule, **options)


def test_training_learns_and_restores_the_mode():
    model = convnet()
    train(model, Schedule(15, 0.1))
    assert Classification().measure(model, Batches(images())).value > 90
    assert not model.training


@pytest.mark.parametrize("optimizer", ["adam", "sgd", Muon, "soap"])
def test_a_resumed_run_ends_with_the_same_weights(optimizer, tmp_path):
    start, schedule = convnet(), Schedule(4, 0.01, optimizer)
    unbroken, resumed, checkpoint = clone(start), clone(start), tmp_path / "state"
    history = train(unbroken, schedule)

    def interrupt(epoch, _):
        if epoch == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(start, schedule, checkpoint=checkpoint, on_epoch=interrupt)
    assert train(resumed, schedule, checkpoint=checkpoint) == history
    assert same_weights(resumed, unbroken)


def test_muon_learns_and_keeps_each_weights_norm():
    model = convnet()
    norms = {name: p.norm().item() for name, p in model.named_parameters() if p.ndim > 1}
    train(model, Schedule(15, 0.1, Muon))
    assert Classification().measure(model, Batches(images())).value > 90
    assert {n: model.get_parameter(n).norm().item() for n in norms} == pytest.approx(norms, 1e-4)


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalising_brings_every_singular_value_near_one(shape):
    values = torch.linalg.svdvals(orthogonalise(100 * torch.randn(shape)))
    assert 0.6 < values.min() <= values.max() < 1.25


def test_a_loss_that_is_not_finite_stops_training():
    with pytest.raises(InputError, match="Lower the learning rate"):
        train(convnet(), Schedule(5, 1e30, decay="constant"))


def test_the_stepped_rate_drops_at_30_60_and_80_percent():
    rates = [Schedule(10, 1.0, decay="steps").rate(epoch, 0) for epoch in range(10)]
    assert rates == pytest.approx([1, 1, 1, 0.2, 0.2, 0.2, 0.04, 0.04, 0.008, 0.008])


def test_newer_damaged_and_foreign_files_are_told_apart(tmp_path):
    path = tmp_path / "file"
    path.write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade gnnprune"):
        read_json(path)
    with pytest.raises(InputError, match="damaged"):
        read_tensors(path, "scorer")
    write_tensors(path := tmp_path / "checkpoint", "checkpoint", {})
    with pytest.raises(InputError, match="not a gnnprune scorer file"):
        read_tensors(path, "scorer")


def test_muon_takes_no_step_on_a_gradient_of_zeros():
    layer = torch.nn.Linear(4, 3)
    before = [parameter.clone() for parameter in layer.parameters()]
    optimizer = Schedule(1, 0.1, Muon).build_optimizer(layer.parameters())
    (0 * layer(torch.ones(4))).sum().backward()
    optimizer.step()
    torch.testing.assert_close(list(layer.parameters()), before)
