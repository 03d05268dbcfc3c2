"""Weight codes at their true width on disk."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def pack(codes: Tensor, bits: int) -> Tensor:
    """int8 codes to ceil(n * bits / 8) bytes: two's complement, least significant bit first."""
    if bits == 8:
        return codes.cpu().flatten().view(torch.uint8)
    columns = codes.cpu().numpy().view(np.uint8).reshape(-1, 1)
    digits = np.unpackbits(columns, axis=1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(digits, bitorder="little"))


def unpack(packed: Tensor, bits: int, shape: Sequence[int]) -> Tensor:
    count = torch.Size(shape).numel()
    if packed.shape != (math.ceil(count * bits / 8),):
        raise ValueError(f"{packed.numel()} bytes are not {count} codes of {bits} bits")
    if bits == 8:
        return packed.view(torch.int8).reshape(tuple(shape))
    digits = np.unpackbits(packed.numpy(), count=count * bits, bitorder="little")
    unsigned = np.packbits(digits.reshape(count, bits), axis=1, bitorder="little")
    # Shifting up and back down extends the sign.
    codes = (unsigned << (8 - bits)).view(np.int8) >> (8 - bits)
    return torch.from_numpy(codes).reshape(tuple(shape))
