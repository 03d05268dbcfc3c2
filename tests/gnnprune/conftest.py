from contextlib import chdir

import numpy as np
import pytest

from gnnprune.bundled import DEMO_DATA
from tests.gnnprune.commands import EVALUATE, TRAIN, command, skip_exports


@pytest.fixture(scope="session")
def finished_runs(tmp_path_factory):
    """A working directory in which both commands have run."""
    folder = tmp_path_factory.mktemp("home")
    with np.load(DEMO_DATA) as demo, chdir(folder):
        np.savez("small.npz", **{k: v if k == "classes" else v[::7] for k, v in demo.items()})
        assert command(f"{TRAIN} --out runs/trained") == 0
        assert command(f"{EVALUATE} --prune 0.3 0.999 0.5 --out swept") == 0
    return folder


@pytest.fixture
def home(finished_runs, monkeypatch):
    monkeypatch.chdir(finished_runs)
    return finished_runs


@pytest.fixture
def no_exports(monkeypatch):
    return skip_exports(monkeypatch.setattr)
