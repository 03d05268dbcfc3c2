"""The machine that a result was measured on."""

import platform

import torch

from graphs.runtime.kit import describe_processor
from graphs.runtime.onnx_files import Runtime


def describe_machine(device: torch.device) -> str:
    parts = [
        describe_processor(),
        f"{torch.get_num_threads()} thread(s)",
        *([torch.cuda.get_device_name(device)] if device.type == "cuda" else []),
        platform.system(),
        f"torch {torch.__version__}",
        f"ONNX Runtime {Runtime.version}",
    ]
    return ", ".join(parts)
