"""The same as `gnnprune evaluate`. See `--help`."""

import sys

from gnnprune.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
