"""The same as `gnnprune train`. See `--help`."""

import sys

from gnnprune.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
