"""Rebuild the bundled scorer: `train.py` with its defaults, on the demo."""

import shutil
import tempfile
from pathlib import Path

from gnnprune.bundled import SCORER
from gnnprune.cli import main
from gnnprune.commands.runs import SCORER_FILE

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if status := main(["train", "--net", "WRN_40_2", "--data", "demo", "--out", folder]):
            raise SystemExit(status)
        shutil.copyfile(Path(folder) / SCORER_FILE, SCORER)
