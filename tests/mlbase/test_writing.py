"""One mechanism writes and deletes, and it touches only what gnnprune wrote."""

import ast
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from mlbase.errors import InputError
from mlbase.io import stamps
from mlbase.io.files import FORMAT, read_json, write_json, write_tensors
from mlbase.io.ownership import is_ours
from mlbase.io.tables import write_table
from mlbase.io.writing import remove_files, remove_leftovers, staged, write_text

ROOT = Path(__file__).parents[2]
WRITERS = {
    "json": lambda path, n: write_json(path, {"network": n}),
    "tensors": lambda path, n: write_tensors(path, "model", {"x": torch.full((9,), n)}),
    "page": lambda path, n: write_text(path, f"<p>{n}</p>", stamps.MARKUP),
    "table": lambda path, n: write_table(path, [("chart", "line", "step", "value"), (n,)]),
}


@pytest.fixture(params=WRITERS)
def write(request):
    return WRITERS[request.param]


def test_our_file_is_written_again_wherever_its_folder_went(write, tmp_path):
    write(tmp_path / "first/file", 1)
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copyfile)
    (tmp_path / "first").rename(tmp_path / "moved")
    write(tmp_path / "new/file", 2)
    for folder in ("copy", "moved"):
        write(tmp_path / folder / "file", 2)
        assert (tmp_path / folder / "file").read_bytes() == (tmp_path / "new/file").read_bytes()


@pytest.mark.parametrize(
    "change",
    [
        lambda _: b"mine",
        lambda content: content + b"my note",
        lambda content: content + b"my long note" * 50,
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    ],
)
def test_a_file_that_the_user_changed_is_theirs(write, change, tmp_path):
    write(path := tmp_path / "file", 1)
    path.write_bytes(theirs := change(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path} is a file that gnnprune did not write"):
        write(path, 2)
    remove_files(tmp_path, ["file"])
    assert path.read_bytes() == theirs


def test_other_tensors_under_our_header_are_the_users(tmp_path):
    WRITERS["tensors"](path := tmp_path / "file", 1)
    with safe_open(path, "pt") as file:
        header = file.metadata()
    save_file({"x": torch.full((9,), 5)}, path, header)
    assert not is_ours(path)


@pytest.mark.parametrize("target", ["ours", "gone"])
def test_a_link_is_never_replaced(write, target, tmp_path):
    write(tmp_path / "ours", 1)
    (link := tmp_path / "link").symlink_to(tmp_path / target)
    with pytest.raises(InputError, match="is a link"):
        write(link, 2)
    assert link.is_symlink()


def test_a_name_that_tempfile_reserved_is_used_and_the_stamp_is_no_content(tmp_path):
    (path := tmp_path / "file").touch()
    write_json(path, {"a": 1})
    assert read_json(path) == {"format": FORMAT, "a": 1}
    assert list(tmp_path.iterdir()) == [path]


def test_no_file_arrives_if_one_may_not(tmp_path):
    (tmp_path / "z").write_text("mine")
    with pytest.raises(InputError, match="z is a file"), staged(tmp_path) as scratch:
        for name in "az":
            (scratch / name).write_text("ours")
    assert [path.name for path in tmp_path.iterdir()] == ["z"]
    with pytest.raises(InputError, match="z is not a folder"):
        write_text(tmp_path / "z/inner/file", "ours")


@pytest.mark.parametrize("moves", range(3))
def test_every_file_is_still_ours_after_a_stop_between_two_moves(moves, tmp_path, monkeypatch):
    def write_both(text):
        with staged(tmp_path) as scratch:
            for name in "ab":
                (scratch / name).write_text(text)

    def stopping(self, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        os.rename(self, target)  # noqa: PTH104

    write_both("first")
    for text in ("second", "third"):
        allowed = iter(range(moves))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "replace", stopping)
            write_both(text)
    write_both("last")
    assert (tmp_path / "b").read_text() == "last"


def test_only_our_leftovers_are_removed(tmp_path):
    for name in (".partial-download", ".partial-gnnprune-x81k"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "half").write_text("half")
    remove_leftovers(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".partial-download"]


def test_what_the_releases_wrote_is_ours():
    samples = [path for path in ROOT.glob("tests/formats/v*/**/*") if path.is_file()]
    # A run never writes its settings a second time.
    samples = [path for path in samples if path.suffix not in (".py", ".pyc", ".yaml")]
    assert len(samples) > 30
    assert [path for path in samples if not is_ours(path)] == []


CHANGES_FILES = {
    *("write_text", "write_bytes", "touch", "unlink", "rmdir", "rename", "symlink_to", "truncate"),
    *("os.remove", "os.replace", "os.open", "rmtree", "move", "copyfile", "copytree", "copy2"),
    *("shutil.copy", "torch.save", "np.save", "onnx.save", "ir.save", "savez", "savez_compressed"),
    *("save_file", "savefig", "export_chrome_trace", "nx.write_graphml", "to_csv", "save_to_disk"),
    *("save_pretrained", "SummaryWriter"),
}
# These write to memory, or where their caller's `atomic` tells them. The kit runs without gnnprune.
EXEMPT = {
    # Their callers hand them a temporary folder.
    "gnnprune/deploy/files.py: (scratch / GENAI_FILE).write_text",
    "gnnprune/zoo/companions.py: (scratch / name).write_bytes",
    "gnnprune/reports/charts.py: figure.savefig",
    "graphs/ir/memory.py: torch.save",
    "gnnprune/reports/picture.py: figure.savefig",
    "graphs/runtime/writing/conversion.py: ir.save",
    "gnnprune/pipeline/sweep.py: pruned.save_pretrained",
    "gnnprune/results/networks.py: (self.unrounded or self.made).save_pretrained",
    "graphs/runtime/kit.py: out.write_text",
}


def changes_files(call):
    name = ast.unparse(call.func)
    method, arguments = name.rpartition(".")[2], [*call.args, *(x.value for x in call.keywords)]
    if method == "open":
        modes = [str(x.value) for x in arguments if isinstance(x, ast.Constant)]
        return name == "os.open" or any(x.strip("bt") in ("w", "a", "r+", "w+") for x in modes)
    if method == "replace" and "." in name:
        return name == "os.replace" or (len(call.args), len(arguments)) == (1, 1)
    # Our own functions of these names are called bare.
    is_own = name in ("write_text", "save_pretrained")
    return not is_own and not CHANGES_FILES.isdisjoint([name, method])


def unguarded(node, scratch=frozenset()):
    """The calls that change a file, but for those that name a temporary path of the mechanism."""
    for item in node.items if isinstance(node, ast.With) else ():
        if ast.unparse(item.context_expr).startswith(("atomic(", "staged(", "whole_folder(")):
            scratch |= {ast.unparse(item.optional_vars)}
    if isinstance(node, ast.Call) and changes_files(node):
        named = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
        yield from [] if named & scratch else [ast.unparse(node.func)]
    for child in ast.iter_child_nodes(node):
        yield from unguarded(child, scratch)


def test_no_other_code_writes_or_deletes():
    packages = [path.parent for path in ROOT.glob("*/py.typed")]
    found = {
        f"{path.relative_to(ROOT).as_posix()}: {call}"
        for package in packages
        for path in package.rglob("*.py")
        if path.parent != ROOT / "mlbase/io"
        for call in unguarded(ast.parse(path.read_text()))
    }
    assert found - EXEMPT == set()
    assert found


@pytest.mark.parametrize(
    ("code", "is_found"),
    [
        ("(folder / 'a').write_text('b')", True),
        ("shutil.rmtree(folder)", True),
        ("open(path, mode='wb')", True),
        ("temporary.replace(path)", True),
        ("with atomic(path) as temporary: torch.save(x, path)", True),
        ("with atomic(path) as temporary: torch.save(x, temporary)", False),
        ("path.open('rb'), text.replace('a', 'b')", False),
    ],
)
def test_the_check_knows_a_write(code, is_found):
    assert bool(list(unguarded(ast.parse(code)))) == is_found
