"""A program as a module."""

import copy
import re
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from graphs.ir.program import Program
from graphs.ir.runner import run
from mlbase.devices import without_autocast
from mlbase.modules import named_tensors

UNSPELLABLE = re.compile(r'["\\\n]')
"""torch writes the names of attributes into source code, and does not escape these."""


class ProgramModule(nn.Module):
    """Runs the operators in fp32, and is called like the module that they came from. It shares the
    program's tensors. It is for inference: the modes make no difference."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._operators = replace(program, tensors={})
        self._names = {
            UNSPELLABLE.sub(lambda x: quote(x[0]), name.replace(".", "/")): name
            for name in program.tensors
        }
        for attribute, name in self._names.items():
            own = program.tensors[name].detach()
            if own.is_floating_point():
                self.register_parameter(attribute, nn.Parameter(own, requires_grad=False))
            else:
                self.register_buffer(attribute, own)
        self.eval()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ProgramModule":
        """Operators never change, so copies share them. They are most of the work of copying."""
        memo.update({id(x): x for x in vars(self).values() if isinstance(x, Program)})
        memo[id(self)] = copied = object.__new__(type(self))
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    @property
    def program(self) -> Program:
        tensors = {self._names[own]: t for own, t in named_tensors(self).items()}
        return self._operators.with_tensors(tensors)

    def running(self, program: Program) -> "ProgramModule":
        """A module of this kind for another program over the same tensors."""
        other = copy.copy(self)
        ProgramModule.__init__(other, program)
        return other

    def for_runtime(self) -> Program:
        """The program to export. A value that keeps its name keeps its meaning."""
        return self.program

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch = self._operators.signature.arrange(args, kwargs)
        self._operators.signature.check_constants(batch)
        self._operators.signature.check_sizes(batch)
        with without_autocast():
            output = run(self.program, batch.cast(torch.float32))
        dtype = next((x.dtype for x in batch.inputs if x.is_floating_point()), torch.float32)
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, output)
