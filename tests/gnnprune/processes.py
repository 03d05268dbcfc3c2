"""Commands in processes of their own, which are forked from one that has done the imports."""

import multiprocessing
import os
import signal
import socket
import tempfile
from pathlib import Path
from unittest import mock

import torch

from tests.gnnprune.commands import ROOT, command, skip_exports

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "gnnprune.commands.evaluate"])
_PATIENCE = 600


def run_ranks(arguments, count=1, *, kill_at=None):
    """The exit codes, and all that was printed. `kill_at` is a file's name and a number n: the
    process kills itself just before it would put that file in place for the n-th time."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    place |= {"WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo"}
    # The same thread count as here, since it decides how sums are rounded.
    threads = torch.get_num_threads()
    with tempfile.NamedTemporaryFile() as log, mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
        shared = (arguments, kill_at, threads, log.name)
        environments = ({**os.environ, **place, "RANK": str(rank)} for rank in range(count))
        processes = [_PROCESSES.Process(target=_run, args=(x, *shared)) for x in environments]
        for process in processes:
            process.start()
        for process in processes:
            process.join(_PATIENCE)
            process.kill()
        return [process.exitcode for process in processes], log.read().decode()


def _run(environment, arguments, kill_at, threads, log):
    os.environ.update(environment)
    torch.set_num_threads(threads)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    skip_exports(setattr)
    moved, real = [], Path.replace

    def replace(self, target):
        moved.append(target.name)
        if kill_at == (target.name, moved.count(target.name)):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(self, target)

    Path.replace = replace
    raise SystemExit(command(arguments))
