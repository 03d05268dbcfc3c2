"""The one way to run a program, with hooks on its operators and pauses between them.

Module hooks miss functional calls such as a residual addition. These hooks see every operator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_unflatten

from graphs.ir.program import Op, Program, Ref, names_in
from mlbase.batches import Batch
from mlbase.products import linear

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
            later._call(program, op, override, hook)
            for name in program.last_reads[op.name]:
                later.values.pop(name, None)
        return later

    def ahead(self, program: Program, argument: Any, override: Override | None = None) -> Any:
        """What `argument` will be, by running only those later operators that it needs."""
        needed, pending = set[str](), names_in(argument)
        while pending:
            name = pending.pop()
            if not (name in self.values or name in program.tensors or name in needed):
                needed.add(name)
                pending += program.op(name).reads
        later = Execution(dict(self.values), self.device)
        for name in sorted(needed, key=program.position.__getitem__):
            later._call(program, program.op(name), override, None)
        return later.resolve(program, argument)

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

    def _call(self, program: Program, op: Op, override: Override | None, hook: Hook | None) -> None:
        args = self.resolve(program, op.args)
        if op.kind == "conv2d" and args[0].ndim == 4 and not torch.compiler.is_exporting():
            args = (args[0].to(memory_format=torch.channels_last), *args[1:])
        kwargs = self.resolve(program, dict(op.kwargs)) if op.kwargs else {}
        result = override(op, args, kwargs) if override else op.target(*args, **kwargs)
        if hook:
            hook(op, args, result)
        self.values[op.name] = result


def run(
    program: Program, batch: Batch, override: Override | None = None, hook: Hook | None = None
) -> Any:
    return Execution.start(program, batch).finish(program, override, hook)


def quickly(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The override for runs that only measure: they take the fastest matrix product there is."""
    return (
        linear(*args) if op.target is torch.ops.aten.linear.default else op.target(*args, **kwargs)
    )
