"""Where tensors live, and the random state that goes with it."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from mlbase.errors import InputError
from mlbase.ranks import launched_ranks
from mlbase.threads import exclusive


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
    if device.type == "cuda":
        # This also starts it, so that `seeded` reaches it.
        torch.cuda.set_device(torch.cuda.current_device() if device.index is None else device)
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def in_float64(tensor: Tensor) -> Tensor:
    """On the CPU, if its own device may lack the type, as Apple's does."""
    return (tensor if tensor.is_cuda else tensor.cpu()).double()


@contextmanager
def plain_torch() -> Iterator[None]:
    """torch as it starts, whatever the caller has set: fp32 on the CPU by default, with gradients,
    without autocast, and with compiled modules run as they were written."""
    with ExitStack() as stack:
        stack.enter_context(exclusive())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(without_autocast())
        if (dtype := torch.get_default_dtype()) != torch.float32:
            torch.set_default_dtype(torch.float32)
            stack.callback(torch.set_default_dtype, dtype)
        if torch.empty(0).device.type != "cpu":
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def full_float32() -> Iterator[None]:
    """Without the TF32 or bfloat16 products that the caller may allow, for comparing outputs. They
    differ by more than a small wiring fault would."""
    backends: Any = torch.backends
    mkldnn = backends.mkldnn
    kernels = (backends.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    with ExitStack() as stack:
        if any(kernel.fp32_precision not in ("none", "ieee") for kernel in kernels):
            for kernel in kernels:
                stack.callback(_set_precision, kernel, kernel.fp32_precision)
            # torch's older setting has to agree with these, and has no value if they overrule it.
            with suppress(RuntimeError):
                older = torch.get_float32_matmul_precision()
                stack.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
            for kernel in kernels:
                kernel.fp32_precision = "ieee"
        if torch.cuda.is_initialized():
            # Its own precision, once set, cannot be put back to the default.
            stack.enter_context(switched_off(backends.cudnn))
        yield


def _set_precision(kernel: Any, precision: str) -> None:
    """Where its backend's setting gives that, it follows the backend again."""
    kernel.fp32_precision = "none"
    if kernel.fp32_precision != precision:
        kernel.fp32_precision = precision


@contextmanager
def switched_off(backend: Any) -> Iterator[None]:
    """The backend's own `flags` would also read and write its TF32 settings."""
    enabled, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = enabled


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and give the caller's random state back afterwards."""
    # `torch.manual_seed` would also leave its seed waiting for a GPU that has not started yet.
    started = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_initialized()]
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        for backend in (getattr(torch, kind) for kind in started):
            stack.callback(backend.set_rng_state_all, backend.get_rng_state_all())
            backend.manual_seed_all(seed)
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        yield
