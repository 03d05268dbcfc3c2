"""The machine that a result was measured on."""

import platform
import re
from pathlib import Path

import onnxruntime
import torch


def describe_machine(device: torch.device) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    parts = [
        model[1] if model else platform.processor() or platform.machine(),
        f"{torch.get_num_threads()} threads",
        *([torch.cuda.get_device_name(device)] if device.type == "cuda" else []),
        platform.system(),
        f"torch {torch.__version__}",
        f"ONNX Runtime {onnxruntime.__version__}",
    ]
    return ", ".join(parts)
