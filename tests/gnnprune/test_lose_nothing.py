"""No call or command touches a user's file, and each writes again over its own."""

import errno
import json
import shutil
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import gnnprune
from gnnprune.pipeline.search import files, searching
from graphs.runtime import kit
from graphs.runtime.latency import measure_table
from graphs.runtime.timing import Bench
from graphs.runtime.writing import conversion
from mlbase.errors import InputError
from tests import hub_folders
from tests.gnnprune.commands import EVALUATE, ROOT, TRAIN, WEIGHTS, command
from tests.helpers import convnet, images, program_of, run_onnx

SOURCE = f"--net lenet5 --data small.npz --weights {WEIGHTS}"


def network():
    """Small and plain, since exporting it is most of these tests' time."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 4)).eval()


def samples(batches=4):
    return list(torch.randn(batches, 32, 64, generator=torch.Generator().manual_seed(0)))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def plant(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


@pytest.fixture(scope="module")
def small():
    return gnnprune.prune(network(), samples(), ratio=0.3, scorer="l2")


@pytest.fixture(scope="module")
def stock():
    data = [{"input_ids": torch.randint(4, 18, (16, 8))}] * 2
    model = hub_folders.model("classifier")
    return gnnprune.prune(model, data, max_macs=0.8, portable=True, scorer="l2")


@pytest.fixture(scope="module")
def calls(small):
    found = gnnprune.inspect(network(), samples())
    return {
        "model.onnx": small.export_onnx,
        "report.html": small.write_report,
        "graph.png": found.draw,
        "graph.svg": found.draw,
        "graph.graphml": found.write_graphml,
        "trace.json": lambda path: gnnprune.profile(small, samples(), runtime="torch", trace=path),
    }


READERS = {
    "model.onnx": lambda path: onnx.checker.check_model(path),
    "report.html": Path.read_text,
    "graph.png": lambda path: Image.open(path).load(),
    "graph.svg": ET.parse,
    "graph.graphml": ET.parse,
    "trace.json": lambda path: json.loads(path.read_text())["traceEvents"],
}


@pytest.mark.parametrize("name", READERS)
def test_a_lone_file_replaces_only_its_like_and_stays_alone(name, calls, tmp_path):
    with pytest.raises(InputError, match=name):
        calls[name](path := plant(tmp_path / name))
    assert path.read_text() == "mine"
    path.unlink()
    calls[name](path)
    calls[name](path)
    READERS[name](path)
    assert list(tmp_path.iterdir()) == [path]
    assert str(tmp_path).encode() not in path.read_bytes()


def test_an_export_that_the_user_edited_and_their_data_file_stay(small, tmp_path, monkeypatch):
    small.export_onnx(path := tmp_path / "model.onnx")
    (edited := onnx.load(path)).graph.name = "mine"
    onnx.save(edited, path)
    with pytest.raises(InputError, match="changed since"):
        small.export_onnx(path)

    monkeypatch.setattr(conversion, "LARGEST_INLINE_BYTES", 1000)
    small.export_onnx(path := tmp_path / "large.onnx")
    small.export_onnx(path)
    x = samples()[0]
    torch.testing.assert_close(run_onnx(path, input=x), small.model(x))
    plant(tmp_path / "large.onnx.data")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"large\.onnx\.data"):
        small.export_onnx(path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("method", ["save", "save_pretrained"])
def test_the_originals_folder_is_left_as_it_is(method, stock, tmp_path):
    hub_folders.save("classifier", own := tmp_path / "own")
    (linked := tmp_path / "snapshot").mkdir()
    for file in own.iterdir():
        (linked / file.name).symlink_to(file)
    plant(tmp_path / "older/pytorch_model.bin")
    before = contents(tmp_path)
    for folder in (own, linked, tmp_path / "older"):
        with pytest.raises(InputError, match=str(folder)):
            getattr(stock, method)(folder)
    assert contents(tmp_path) == before

    getattr(stock, method)(tmp_path / "new")
    hub_folders.tokenizer().save_pretrained(tmp_path / "new")
    getattr(stock, method)((tmp_path / "new").rename(tmp_path / "moved"))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_released_result_is_saved_over(version, small, tmp_path):
    released = ROOT / "tests/formats" / version
    shutil.copytree(released / "evaluate/prune-0.7/pruned", tmp_path, dirs_exist_ok=True)
    shutil.copy(released / "exports/model.onnx", tmp_path)
    small.save(tmp_path)
    small.export_onnx(tmp_path / "model.onnx")
    x = samples()[0]
    expected = gnnprune.load(tmp_path, network())(x)
    torch.testing.assert_close(run_onnx(tmp_path / "model.onnx", input=x), expected)


def test_the_kit_and_its_script_keep_the_users_files(tmp_path, monkeypatch):
    theirs = tmp_path / "original.onnx"
    torch.onnx.export(network(), (samples()[0],), theirs, external_data=False, verbose=False)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"original\.onnx"):
        gnnprune.export_kit(network(), samples(), tmp_path)
    assert contents(tmp_path) == before
    theirs.unlink()
    for _ in range(2):
        gnnprune.export_kit(network(), samples(), tmp_path)

    monkeypatch.setattr(kit, "__file__", str(tmp_path / "kit.py"))
    monkeypatch.setattr(kit, "time_probes", lambda *_: {})
    monkeypatch.setattr(sys, "argv", ["kit.py", "measure"])
    assert kit.main() == kit.main() == 0
    table = tmp_path / "table.json"
    for theirs in (table.read_text().replace('"threads": 1', '"threads": 2'), "mine", "[1]"):
        table.write_text(theirs)
        with pytest.raises(SystemExit):
            kit.main()
        assert table.read_text() == theirs


def test_a_sweep_refuses_each_name_that_it_would_write_before_it_starts(home, tmp_path, capsys):
    written = [path.relative_to("swept") for path in contents("swept")]
    names = [x for x in written if x.parts[0] not in ("prune-0.3", "checkpoints", "tensorboard")]
    assert len(names) > 12
    for index, name in enumerate(x for x in names if x.name != ".gnnprune-checksums.json"):
        theirs = plant(tmp_path / str(index) / name)
        assert command(f"{EVALUATE} --prune 0.5 --calibration 4 --out {tmp_path}/{index}") == 2
        assert name.name in capsys.readouterr().err
        assert contents(tmp_path / str(index)) == {theirs: b"mine"}


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (TRAIN, "curves.csv"),
        (f"quantize {SOURCE} --precisions 8 --calibration 32", "quantized/model.onnx"),
        (f"quantize {SOURCE} --calibration 32", "sensitivity-4bit.csv"),
        (f"{EVALUATE} {SOURCE} --max-drop 1", "drop-1.0/quantized/model.onnx"),
        (f"kit {SOURCE}", "kit.py"),
    ],
)
def test_each_command_names_the_file_in_its_way(arguments, name, home, tmp_path, capsys):
    theirs = plant(tmp_path / name)
    assert command(f"{arguments} --out {tmp_path}") == 2
    assert name in capsys.readouterr().err
    assert contents(tmp_path) == {theirs: b"mine"}


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("inspect --net lenet5 --input-shape 1 28 28", "graph.png"),
        ("profile --net lenet5 --input-shape 1 28 28 --runtime torch", "layers.csv"),
        ("allocate swept/prune-0.5 --compression 0.2", "results.tsv"),
    ],
)
def test_a_command_without_a_run_writes_again_over_its_own(arguments, name, home, tmp_path):
    assert [command(f"{arguments} --out {tmp_path}") for _ in range(2)] == [0, 0]
    plant(tmp_path / name)
    before = contents(tmp_path)
    assert command(f"{arguments} --out {tmp_path}") == 2
    assert contents(tmp_path) == before


def test_a_search_and_its_resumption_leave_what_lies_among_their_files(home, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(searching, "next_step", interrupt)
    theirs = [plant(tmp_path / "drop-1.0/notes.txt"), plant(tmp_path / "drop-1.0/pruned/notes.txt")]
    assert command(f"{EVALUATE} {SOURCE} --max-drop 1 --out {tmp_path}") == 130
    later = (".partial-notes", "settings.yaml", "tensorboard/mine/events.out.tfevents.1.host")
    theirs += [plant(tmp_path / name) for name in later]
    monkeypatch.setattr(searching, "next_step", lambda *_, **__: searching.Stop.NO_GAIN)
    assert command(f"evaluate --resume {tmp_path}") == 0
    assert {path.read_text() for path in theirs} == {"mine"}
    assert {len(list(x.iterdir())) for x in (tmp_path / "tensorboard").iterdir()} == {1}


@pytest.mark.parametrize("exports", [0, 2])
def test_compress_gives_the_best_so_far_when_the_disk_fills(exports, tmp_path, monkeypatch):
    allowed, real = iter(range(exports)), files.FileJudge.export

    def export(*arguments):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*arguments)

    monkeypatch.setattr(files.FileJudge, "export", export)
    model, data = network(), samples(12)
    with pytest.warns(UserWarning, match="best so far: .*No space left"):
        best = gnnprune.compress(model, data[:4], max_drop=20, validation=data[8:], minimize="size")
    assert best.search.best.name == ("plain 8 bits" if exports else "original")
    assert best.search.best.name in repr(best)
    best.write_report(tmp_path / "report.html")


@pytest.mark.parametrize("cache", ["blocked", "damaged"])
def test_the_cache_of_layer_times_is_optional(cache, tmp_path):
    def table():
        program = program_of(convnet(), images()[0][0])
        return measure_table(program, Bench("torch"), lambda: 1.0).layer_ms

    probes = table().keys()
    [file] = (tmp_path / "cache/gnnprune").iterdir()
    if cache == "blocked":
        shutil.rmtree(file := file.parent)
    plant(file)
    with pytest.warns(UserWarning, match="no cache"):
        assert table().keys() == probes
    assert file.read_text() == "mine"
