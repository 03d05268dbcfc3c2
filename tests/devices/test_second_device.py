import subprocess
import sys
from pathlib import Path


def test_the_pipeline_runs_on_a_device_that_refuses_mixing_and_float64(tmp_path):
    command = [sys.executable, "-m", "tests.devices.pipeline", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
