"""The one way to run a program, with hooks on its operators and pauses between them.

Module hooks miss functional calls such as a residual addition. These hooks see every operator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_unflatten

from graphs.ir.program import Op, Program, Ref
from mlbase.batches import Batch

Override = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]
"""Called in an operator's place, with its arguments and keywords. Returns its result."""

Hook = Callable[[Op, tuple[Any, ...], Any], None]
"""Called after an operator with its arguments and its result."""


@dataclass(frozen=True)
class Execution:
    """A run paused before the operator at `position`, with the values that are still needed."""

    values: dict[str, Any]
    device: torch.device
    position: int = 0

    @classmethod
    def start(cls, program: Program, batch: Batch) -> "Execution":
        batch = program.signature.arrange(batch.args, batch.kwargs)
        device = next(iter(program.tensors.values()), batch.inputs[0]).device
        inputs = (tensor.to(device) for tensor in batch.inputs)
        return cls(dict(zip(program.inputs, inputs, strict=True)), device)

    def advance(
        self,
        program: Program,
        stop: int | None = None,
        override: Override | None = None,
        hook: Hook | None = None,
    ) -> "Execution":
        """Run up to the operator at `stop`, or to the end. This execution stays reusable."""
        stop = len(program.ops) if stop is None else stop
        later = Execution(dict(self.values), self.device, stop)
        for op in program.ops[self.position : stop]:
            args = later.resolve(program, op.args)
            if op.kind == "conv2d" and args[0].ndim == 4 and not torch.compiler.is_exporting():
                args = (args[0].to(memory_format=torch.channels_last), *args[1:])
            kwargs = later.resolve(program, dict(op.kwargs))
            result = override(op, args, kwargs) if override else op.target(*args, **kwargs)
            if hook:
                hook(op, args, result)
            later.values[op.name] = result
            for name in program.last_reads[op.name]:
                later.values.pop(name, None)
        return later

    def resolve(self, program: Program, argument: Any) -> Any:
        def value_of(item: Any) -> Any:
            if isinstance(item, Ref):
                return (self.values if item.name in self.values else program.tensors)[item.name]
            # The trace records the device that it ran on.
            return self.device if isinstance(item, torch.device) else item

        return map_aggregate(argument, value_of)

    def finish(
        self, program: Program, override: Override | None = None, hook: Hook | None = None
    ) -> Any:
        """Run to the end, and return what the module would."""
        end = self.advance(program, None, override, hook)
        return tree_unflatten(end.resolve(program, program.outputs), program.output_structure)


def run(
    program: Program, batch: Batch, override: Override | None = None, hook: Hook | None = None
) -> Any:
    return Execution.start(program, batch).finish(program, override, hook)
