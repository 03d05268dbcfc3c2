import subprocess
import sys
from pathlib import Path

import pytest
import torch

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["simulated", pytest.param("cuda:0", marks=needs_a_gpu)])
def test_the_pipeline_runs_on_a_second_device(tmp_path, device):
    command = [sys.executable, "-m", "tests.devices.pipeline", tmp_path, device]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
