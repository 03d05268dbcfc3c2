"""Rebuild the bundled scorer: `train.py` on the demo's WRN_40_2, ResNet-20 and ResNet-32.

ResNet-56 and ResNet-18 stay out of its training and its selection, since they measure transfer.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from gnnprune.bundled import DEMO_WEIGHTS, SCORER
from gnnprune.cli import main
from gnnprune.runs.folders import SCORER_FILE

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--cifar10", "--resnet20", "--resnet32"):
        parser.add_argument(name, required=True, metavar="PATH")
    paths = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options = [
            *("--net", "WRN_40_2", "ResNet20", "ResNet32"),
            *("--weights", str(DEMO_WEIGHTS), paths.resnet20, paths.resnet32),
            *("--data", "demo", paths.cifar10, paths.cifar10),
        ]
        if status := main(["train", *options, "--epochs", "4", "--out", folder]):
            raise SystemExit(status)
        shutil.copyfile(Path(folder) / SCORER_FILE, SCORER)
