"""Programs written against a release keep working. The two lists were taken from db743d8."""

import inspect
import pickle
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

import gnnprune
import pruning
import quant
from gnnprune import former_names
from gnnprune.parser import parse
from gnnprune.settings import SettingsError
from tests.helpers import convnet, images, same_weights

NAMES, FLAGS = (
    Path(__file__).with_name(name).read_text().splitlines() for name in ("names.txt", "flags.txt")
)


def broken_promises(line):
    """A line is `package:name.member(arguments)`, with `...` for each default."""
    package, path, arguments = re.fullmatch(r"([\w.]+):([\w.]+)(\(.*\))?", line).groups()
    module = import_module(package)
    if path.partition(".")[0] not in module.__all__:
        yield "is not public"
    found = reduce(getattr, path.split("."), module)
    if arguments is None:
        return
    then = inspect.signature(eval(f"lambda {arguments[1:-1]}: None")).parameters
    now = inspect.signature(found).parameters
    for position, (name, old) in enumerate(then.items()):
        if (new := now.get(name)) is None or new.kind != old.kind:
            yield f"lost {name}"
        elif old.kind == old.POSITIONAL_OR_KEYWORD and list(now).index(name) != position:
            yield f"moved {name}"
        elif old.default is not old.empty and new.default is new.empty:
            yield f"now needs {name}"
    for name, new in now.items():
        if name not in then and new.default is new.empty and new.kind != new.VAR_KEYWORD:
            yield f"now needs {name}"


def test_every_released_name_imports_and_takes_its_arguments():
    assert len(NAMES) > 400
    assert [f"{line} {fault}" for line in NAMES for fault in broken_promises(line)] == []


def test_the_check_notices_a_changed_signature():
    faults = broken_promises("pruning:choose(coupling, scores, cost, gone)")
    assert list(faults) == ["moved coupling", "moved scores", "lost gone", "now needs budget"]


@pytest.mark.parametrize("line", FLAGS, ids=lambda line: line.split()[0])
def test_every_released_flag_parses(line):
    command, *flags = line.split()
    files = ["a.csv"] * (command == "allocate")
    for flag in flags:
        try:
            _, given = parse([command, *files, flag])
        except SettingsError:
            _, given = parse([command, *files, flag, "4"])
        assert flag[2:].replace("from-", "").replace("-", "_") in given


def test_former_names_are_their_successors():
    from gnnprune.commands.subject import Subject
    from gnnprune.quantizing import QuantizationJob
    from gnnprune.stages import Target

    former = (pruning.Cut, pruning.Shape, quant.Quantization, quant.Quantizing)
    former += (Subject, QuantizationJob, Target)
    names = "Cut Shape Quantization Quantizing Subject QuantizationJob Target"
    assert former == tuple(getattr(former_names, name) for name in names.split())
    for old, new in former_names.MOVED.items():
        name = next(name for name in vars(import_module(new)) if name[0] != "_")
        assert getattr(import_module(old), name) is getattr(import_module(new), name)


def test_a_moved_module_is_an_attribute_of_its_package():
    import gnnprune.commands.runs
    import gnnprune.stages

    assert gnnprune.stages.Target is former_names.Target
    assert gnnprune.commands.runs.RUN_FILE == "gnnprune-run.json"


def test_a_result_can_be_pickled():
    result = gnnprune.prune(convnet(), images(), ratio=0.5, scorer="l2")
    assert same_weights(pickle.loads(pickle.dumps(result)).model, result.model)


def test_a_pickled_module_still_finds_its_stubs():
    assert pruning.Stub.__module__ == "pruning.stubs"
