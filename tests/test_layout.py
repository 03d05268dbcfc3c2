import ast
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from gnnprune import bundled

ROOT = Path(__file__).parent.parent
LEVELS = {
    "gnnprune": 5,
    "gnn": 4,
    "quant": 4,
    "pruning": 3,
    "energy": 2,
    "graphs": 1,
    "trainloop": 0,
}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield node.module.split(".")[0]


@pytest.mark.parametrize("package", LEVELS)
def test_imports_point_down_the_layout(package):
    files = list((ROOT / package).rglob("*.py"))
    upward = [
        f"{path} imports {name}"
        for path in files
        for name in imported_packages(path)
        if name != package and LEVELS.get(name, -1) >= LEVELS[package]
    ]
    assert files
    assert upward == []


@pytest.mark.parametrize("package", LEVELS)
def test_every_public_name_exists(package):
    module = import_module(package)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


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
    assert bundled.SCORER.stat().st_size < 1_000_000
