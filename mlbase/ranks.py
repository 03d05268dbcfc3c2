"""Several processes under `torchrun`. Outside `joined`, everything here acts as one process."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from mlbase.errors import InputError
from mlbase.threads import bound

Value = TypeVar("Value")
# Not torch's own state: a user's process group must not turn our library calls into collectives.
_PLACE: ContextVar[tuple[int, int]] = ContextVar("rank_and_count", default=(0, 1))
# The other ranks wait while rank 0 exports and times.
_PATIENCE = timedelta(hours=12)
_FROM_TORCHRUN = ("RANK", "MASTER_ADDR", "MASTER_PORT")


def launched_ranks() -> int:
    count = os.environ.get("WORLD_SIZE", "").strip() or "1"
    if not count.isdecimal() or not int(count):
        raise InputError(f"WORLD_SIZE is '{count}', and must be a number of processes.")
    missing = [name for name in _FROM_TORCHRUN if not os.environ.get(name)]
    if int(count) > 1 and missing:
        raise InputError(
            f"WORLD_SIZE is {count}, but {missing[0]} is not set. Start the processes with "
            "torchrun, or unset WORLD_SIZE."
        )
    return int(count)


@contextmanager
def joined() -> Iterator[None]:
    """Join the processes that `torchrun` started, if any: NCCL on GPUs, and gloo on CPUs."""
    if launched_ranks() == 1:
        yield
        return
    # If these were first imported later, their default arguments would hold on to the group.
    for name in ("torch.distributed.nn", "torch._dynamo"):
        import_module(name)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, timeout=_PATIENCE)
    token = _PLACE.set((dist.get_rank(), dist.get_world_size()))
    try:
        yield
        total(torch.zeros(1))
    finally:
        _PLACE.reset(token)
        # Whatever still holds the group keeps its threads alive, and they abort Python's exit.
        gc.collect()
        dist.destroy_process_group()


def rank_count() -> int:
    return _PLACE.get()[1]


def is_leader() -> bool:
    """Rank 0 alone writes and prints."""
    return _PLACE.get()[0] == 0


def own_rows(count: int, *, at_least: int = 0) -> Tensor:
    """This rank's share of `count` rows. Rows are repeated only to reach `at_least`."""
    rank, ranks = _PLACE.get()
    padded = max(count, at_least * ranks) if ranks > 1 else count
    return torch.arange(padded)[rank::ranks] % max(count, 1)


def total(values: Tensor) -> Tensor:
    """The sum of a CPU tensor over all ranks."""
    if rank_count() > 1:
        dist.all_reduce(values := values.clone())
    return values


def gathered(items: list[Value]) -> list[Value]:
    """Every rank's items, in the order of the ranks."""
    if rank_count() == 1:
        return items
    shares: list[Any] = [None] * rank_count()
    dist.all_gather_object(shares, items)
    return [item for share in shares for item in share]


def agreed(decide: Callable[[], Value]) -> Value:
    """What `decide` gives on rank 0. If it refuses the input there, every rank does."""
    if rank_count() == 1:
        return decide()
    outcome: list[Any] = [None]
    if is_leader():
        try:
            outcome[0] = decide()
        except (InputError, OSError) as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, device=torch.device("cpu"))
    if isinstance(outcome[0], InputError | OSError):
        raise outcome[0]
    return outcome[0]


def alone() -> AbstractContextManager[None]:
    """The block acts as one process, and waits for no other rank."""
    return bound(_PLACE, (0, 1))


def led(decide: Callable[[], Value]) -> Value:
    """As `agreed`, for work that would otherwise wait for the other ranks: it sees only its own."""
    return agreed(bound(_PLACE, (0, 1))(decide))


@torch.no_grad()
def adopt_leaders_tensors(module: nn.Module) -> None:
    """A GPU's sums are not reproducible, so ranks that did the same work may still differ."""
    for tensor in (*module.parameters(), *module.buffers()) if rank_count() > 1 else ():
        shared = tensor.cpu().contiguous()
        dist.broadcast(shared, 0)
        tensor.copy_(shared)
