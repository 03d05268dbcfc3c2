"""Finding where a quantized network parts from its float one."""

from typing import Any

import torch
from torch import Tensor

from graphs.channels.coupling import layer_of
from graphs.ir.layers import weight_layout
from graphs.ir.padding import real_rows
from graphs.ir.program import Op, Program
from graphs.ir.runner import Execution, run
from graphs.ir.tracing.agreement import difference
from trainloop.batches import Batch, float_outputs
from trainloop.devices import seeded
from trainloop.tasks.task import Task

_FAR = 0.3


@torch.no_grad()
def describe_drift(quantized: Program, exact: Program, batch: Batch, task: Task) -> str:
    """A sentence that names the layer where it starts, or nothing if the outputs are near."""
    batch = batch.to(Execution.start(exact, batch).device)
    with seeded(0):
        expected = float_outputs(run(exact, batch))
    with seeded(0):
        pairs = zip(float_outputs(run(quantized, batch)), expected, strict=True)
    errors = [difference(task.counted(new, batch), task.counted(old, batch)) for new, old in pairs]
    if (worst := max(errors, default=0)) < _FAR:
        return ""
    by_layer = _errors_by_layer(quantized, exact, batch)
    # The outputs may magnify an error that is smaller in every layer.
    threshold = min(_FAR, max(by_layer.values(), default=0)) / 2
    size = "are no numbers" if worst == torch.inf else f"are {worst:.0%} off"
    sentence = f"The quantized network is far from the float one: its outputs {size}."
    for op, error in by_layer.items():
        if error >= threshold:
            name = layer_of(op, op.args[1].name) or op.args[1].name
            sentence += f" That starts at {name}, which is {error:.0%} off."
            return f"{sentence} Give it more bits, or none, in the overrides."
    return sentence


def _errors_by_layer(quantized: Program, exact: Program, batch: Batch) -> dict[Op, float]:
    errors, paused = {}, Execution.start(exact, batch)

    def compare(op: Op, _: Any, value: Tensor) -> None:
        nonlocal paused
        is_comparable = op.name in exact.position and op.name not in exact.routed
        if is_comparable and (layout := weight_layout(op, quantized)):
            paused = paused.advance(exact, exact.position[op.name] + 1)
            new, old = (x.movedim(layout.channel_axis, -1) for x in (value, paused.values[op.name]))
            real = real_rows(exact, batch, op.name, layout.channel_axis, old)
            errors[op] = difference(new, old) if real is None else difference(new[real], old[real])

    run(quantized, batch, hook=compare)
    return errors
