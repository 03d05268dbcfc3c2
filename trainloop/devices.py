"""Where tensors live, and the random state that goes with it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainloop.errors import InputError
from trainloop.ranks import launched_ranks


def pick_device(name: str | None) -> torch.device:
    """The named device, or a GPU where there is one. Under `torchrun`, each rank has its own."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda" and launched_ranks() > 1:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"'{name}' is not a device. Try cpu, cuda or cuda:1.") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"Device '{name}' is not supported. Use cpu or cuda.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"Device '{name}' is not here: {torch.cuda.device_count()} GPUs found.")
    if device.index is not None and device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and give the caller's random state back afterwards."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        torch.manual_seed(seed)
        yield
