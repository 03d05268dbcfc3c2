import ast
import subprocess
import sys
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import gnnprune
from gnnprune import bundled

ROOT = Path(__file__).parent.parent
# Each list runs from the top down. Names in one string may not import each other, and `*` stands
# for the files that lie beside the folders.
LAYOUT = {
    "": ["gnnprune", "gnn quant", "pruning", "energy", "graphs", "mlbase"],
    "gnnprune": [
        *(
            "*",
            "commands",
            "opening",
            "runs",
            "pipeline",
            "results",
            "deploy portable",
            "reports",
            "zoo",
        ),
        *("data", "settings bundled"),
    ],
    "gnnprune.pipeline": ["search", "*"],
    "gnnprune.data": ["text", "*"],
    "gnn": ["*", "features"],
    "quant": ["*", "bits", "rounding", "network"],
    "pruning": ["search", "methods", "recovery", "core", "*"],
    "pruning.methods": ["*", "channels factors tokens resolution"],
    "pruning.recovery": ["training", "*"],
    "graphs": ["pyg", "channels runtime", "ir"],
    "graphs.runtime": [
        "latency",
        "timing",
        "generating onnx_files",
        "running probes",
        "writing",
        "*",
    ],
    "graphs.ir": ["generation", "tracing", "*"],
    "graphs.ir.tracing": ["free_axes parts", "capture", "flat", "limits", "*"],
    "graphs.channels": ["following", "rules", "*"],
    "mlbase": ["quality", "tasks loop", "checkpoints data optimizing", "io", "*"],
    "mlbase.tasks": ["finding packing user_loss", "kinds", "*"],
}
PACKAGES = " ".join(LAYOUT[""]).split()
SOURCES = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                place = ROOT / inner.replace(".", "/")
                yield inner if place.is_dir() or place.with_suffix(".py").exists() else node.module


def points_up(importer, imported):
    """Judged in the innermost folder that holds both. An `__init__` is above its folder."""
    ours, theirs = importer.split("."), imported.split(".")
    depth = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    if depth is None:
        return len(theirs) < len(ours)
    folder = ".".join(ours[:depth])
    if theirs[0] not in PACKAGES or folder not in LAYOUT:
        return False
    levels = {name: level for level, names in enumerate(LAYOUT[folder]) for name in names.split()}
    own, other = (name[depth] if name[depth] in levels else "*" for name in (ours, theirs))
    return own != other and levels[own] >= levels[other]


def test_imports_point_down_the_layout():
    upward = [
        f"{module_of(path)} imports {name}"
        for path in SOURCES
        for name in imports_of(path)
        if points_up(module_of(path), name)
    ]
    assert upward == []


@pytest.mark.parametrize(
    ("importer", "imported", "is_upward"),
    [
        ("graphs.ir.program", "graphs.channels.coupling", True),
        ("graphs.channels.coupling", "graphs.ir.program", False),
        ("gnnprune.pipeline.sweep", "gnnprune.commands.terminal", True),
        ("gnnprune.reports.page", "gnnprune.api", True),
        ("quant.planning", "gnn", True),
        ("pruning.recovery.ridge", "pruning", True),
    ],
)
def test_the_check_knows_up_from_down(importer, imported, is_upward):
    assert points_up(importer, imported) == is_upward


def circle_in(imports):
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_no_import_goes_in_a_circle_within_a_folder_either():
    assert circle_in({module_of(path): set(imports_of(path)) for path in SOURCES}) is None
    assert circle_in({"a.x": {"a.y"}, "a.y": {"a.x"}})


def test_one_folder_imports_onnx_runtime():
    users = (x for x in SOURCES if any(n.split(".")[0] == "onnxruntime" for n in imports_of(x)))
    assert {path.parent for path in users} == {ROOT / "graphs/runtime"}


def test_no_two_classes_share_a_name():
    nodes = (node for path in SOURCES for node in ast.parse(path.read_text()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_every_folder_has_its_place_and_no_more_than_a_dozen_files():
    rooms = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert {room: files for room, files in rooms.items() if files > 12} == {}
    for room in rooms:
        parent, _, name = module_of(room / "__init__.py").rpartition(".")
        assert name in " ".join(LAYOUT[parent]).split()


def test_every_public_name_exists():
    assert [name for name in dir(gnnprune) if not hasattr(gnnprune, name)] == []


def test_options_are_parsed_without_torch():
    code = (
        "import sys; from gnnprune.cli import main\n"
        "assert main(['evaluate', '--prune', '2']) == 2\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_users_file_that_hides_a_package_is_named(tmp_path):
    (tmp_path / "pruning.py").write_text("")
    code = f"import sys; sys.path.append({str(ROOT)!r}); import gnnprune; gnnprune.prune"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert b"pruning.py hides gnnprune's package 'pruning'" in done.stderr


def test_the_demo_stays_under_ten_megabytes_and_the_scorer_under_one():
    assert bundled.DEMO_DATA.stat().st_size + bundled.DEMO_WEIGHTS.stat().st_size <= 10_000_000
    assert sum(x.stat().st_size for x in (bundled.SCORER, bundled.WEIGHTS_SCORER)) < 1_000_000
