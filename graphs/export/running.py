"""Running an exported file on a module's batches."""

from typing import Any

import torch
from torch import Tensor

from graphs.export.conversion import input_names
from trainloop.batches import Batch


def run_session(session: Any, batch: Batch) -> list[Tensor]:
    """ONNX Runtime's outputs, in the order of the module's `tensors_in`."""
    given = dict(zip(input_names(batch), batch.inputs, strict=True))
    feed = {x.name: given[x.name].cpu().numpy() for x in session.get_inputs()}
    return [torch.as_tensor(values) for values in session.run(None, feed)]
