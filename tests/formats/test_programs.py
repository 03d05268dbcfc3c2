"""A saved quantized model holds its program. Loading traces nothing, and trusts no name in it."""

import json
import shutil
import sys
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves, tree_structure

import gnnprune
from gnnprune.results.operators import operator_named
from mlbase.errors import InputError
from mlbase.io.files import read_tensors, write_tensors
from tests.graphs.networks import Net, mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*only its parts")


class Scores(NamedTuple):
    first: torch.Tensor
    rest: dict


class Announced(tuple):
    """It passes for a named tuple, and has a constructor of its own."""

    _fields = ("first", "rest")

    def __new__(cls, *items):
        pytest.fail("It was built.")


def quantized(model, batch):
    return gnnprune.quantize(model, [batch], precisions=(8,), no_reconstruction=True)


def forward(net, x):
    y = net.body(net.rnn(x)[0]).masked_fill(x[..., :1] > 9, -torch.inf)
    return Scores(y.sum(1), {"steps": x.shape[1] // 2, 3: [OrderedDict(y=y.double()), None]})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model = Net(forward, rnn=nn.LSTM(4, 8, batch_first=True), body=mlp(8, 16, 3))
    (result := quantized(model, torch.randn(64, 5, 4))).save(folder := tmp_path_factory.mktemp("s"))
    return result.model, folder


@pytest.fixture
def edited(saved, tmp_path):
    def edit(change):
        shutil.copytree(saved[1], tmp_path, dirs_exist_ok=True)
        recipe = json.loads((tmp_path / "recipe.json").read_text())
        change(recipe["program"])
        (tmp_path / "recipe.json").write_text(json.dumps(recipe))
        return tmp_path

    return edit


def forbid_tracing(monkeypatch):
    monkeypatch.setattr(torch.export, "export", lambda *_, **__: pytest.fail("It was traced."))


def assert_same(actual, expected):
    assert tree_structure(actual) == tree_structure(expected)
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), rtol=0, atol=0)


def test_it_opens_and_is_saved_again_with_no_instance_and_no_trace(saved, tmp_path, monkeypatch):
    forbid_tracing(monkeypatch)
    (model, folder), x = saved, torch.randn(3, 9, 4)
    gnnprune.open(folder).save(tmp_path)
    assert_same((loaded := gnnprune.load(tmp_path))(x), model(x))
    assert loaded.float_params == model.float_params


def test_the_sample_of_format_3_opens_with_no_trace(monkeypatch):
    forbid_tracing(monkeypatch)
    assert gnnprune.load(Path(__file__).with_name("v3") / "evaluate/prune-0.7/quantized").plan


def test_a_stock_model_gives_its_own_outputs_whatever_becomes_of_its_classes(tmp_path, monkeypatch):
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=16, n_layers=1, n_heads=2, hidden_dim=16
    )
    model = transformers.DistilBertForSequenceClassification(config).eval()
    (result := quantized(model, batch := {"input_ids": torch.randint(20, (64, 6))})).save(tmp_path)
    forbid_tracing(monkeypatch)
    monkeypatch.setattr(type(model), "__init__", lambda *_: pytest.fail("It was built."))
    assert_same(gnnprune.load(tmp_path)(**batch), expected := result.model(**batch))
    monkeypatch.delattr(transformers.modeling_outputs, type(expected).__name__)
    with pytest.warns(UserWarning, match="named tuple"):
        assert torch.equal(gnnprune.load(tmp_path)(**batch).logits, expected.logits)


def test_quantized_parts_open_with_no_trace(tmp_path, monkeypatch):
    model = Net(lambda net, x: net.body(x if x.sum() > 0 else -x), body=mlp(4, 16, 3))
    (result := quantized(model, x := torch.randn(64, 4))).save(tmp_path)
    forbid_tracing(monkeypatch)
    assert_same(gnnprune.load(tmp_path, model)(x), result.model(x))


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda y: y.as_strided((y.shape[0], 2), (3, 1)), "calls aten.as_strided"),
        (lambda y: defaultdict(list, y=y), "returns a defaultdict"),
    ],
)
def test_what_no_file_may_name_comes_from_the_instance(after, reason, tmp_path):
    model = Net(lambda net, x: after(net.body(x)), body=mlp(4, 16, 3))
    (result := quantized(model, x := torch.randn(64, 4))).save(tmp_path)
    assert_same(gnnprune.load(tmp_path, model)(x), result.model(x))
    with pytest.raises(InputError, match=f"{reason}.*model="):
        gnnprune.load(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        *("from_file.default", "save.default", "_print.default", "warn.default", "add.t"),
        *("empty.memory_format", "empty_like.default", "as_strided.default", "set_.source_Tensor"),
        *("_unsafe_index.Tensor", "resize_.default", "relu_.default", "add.out", "lstm.input"),
        *(
            "eval",
            "getattr",
            "os.system",
            "__class__.default",
            "relu",
            "relu.op",
            "relu.default.op",
        ),
    ],
)
def test_an_operator_that_is_not_listed_is_refused(name, edited):
    with pytest.raises(InputError, match="which no file may"):
        gnnprune.load(edited(lambda program: program["ops"][-1].update(operator=name)))


def test_no_listed_operator_takes_a_file_a_storage_or_an_object():
    names = (x.removeprefix("aten::") for x in torch._C._dispatch_get_all_op_names())
    listed = filter(None, (operator_named(x if "." in x else f"{x}.default") for x in names))
    arguments = {f"{x.type} {x.name}" for op in listed for x in op._schema.arguments}
    suspects = ("file", "str path", "Storage", "Any", "__torch__", "Stream", "storage_offset")
    assert len(arguments) > 100 and not [x for x in arguments if any(s in x for s in suspects)]


@pytest.mark.parametrize(
    ("module", "name"),
    [("planted", "Scores"), (__name__, "Announced"), ("pathlib", "Path"), (__name__, "quantized")],
)
def test_an_output_class_is_neither_imported_nor_called(module, name, edited, monkeypatch):
    folder = edited(lambda program: program["structure"].update({"module": module, "class": name}))
    (folder / "planted.py").write_text("")
    monkeypatch.syspath_prepend(folder)
    output = gnnprune.load(folder)(torch.randn(2, 5, 4))
    assert output._fields == ("first", "rest") and "planted" not in sys.modules


def op_of(program, operator):
    return next(op for op in program["ops"] if op["operator"].startswith(operator))


DAMAGE = {
    "out of place": lambda program: program["ops"].reverse(),
    "outputs are not": lambda program: program["outputs"].pop(),
    "inputs are not": lambda program: program["inputs"].append("more"),
    "other arguments": lambda program: op_of(program, "linear")["args"].pop(),
    "no argument": lambda program: op_of(program, "linear")["args"].append({"import": "os"}),
    "lacks 'torch.load'": lambda program: program["outputs"].append({"constant": "torch.load"}),
    "lacks 'deque'": lambda program: program["structure"].update(container="deque"),
    "other keys": lambda program: program["structure"]["keys"].pop(),
    "identifiers": lambda program: program["structure"].update(keys=["a", "b=print()"]),
    "differs .* at body.0.bias": lambda program: program["values"]["body.0.bias"].update(shape=[3]),
    "bytes are not": lambda program: program["values"]["body.0.weight"].update(shape=[16, 9]),
    "lacks 'ops'": lambda program: program.pop("ops"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_program_is_refused_with_the_cause(cause, edited):
    with pytest.raises(InputError, match=cause):
        gnnprune.load(edited(DAMAGE[cause]))


def test_a_missing_scale_is_named(edited):
    path = edited(lambda _: None) / "model.safetensors"
    tensors, _ = read_tensors(path, "model")
    del tensors["body.0.weight:scale"]
    write_tensors(path, "model", tensors)
    with pytest.raises(InputError, match=r"lacks the tensor body\.0\.weight:scale"):
        gnnprune.load(path.parent)


def test_a_recurrence_reads_nothing_past_its_weights(edited):
    def with_a_short_bias(program):
        op_of(program, "lstm")["args"][2][3] = {"ref": "body.2.bias"}

    with pytest.raises(RuntimeError, match="do not fit"):
        gnnprune.load(edited(with_a_short_bias))(torch.randn(2, 5, 4))
