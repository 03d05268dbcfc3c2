"""Taking a sample through a network layer by layer, in a time that is linear in its depth."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphs.ir.memory import Store
from graphs.ir.program import Program
from graphs.ir.runner import Execution, quickly
from mlbase.batches import Batch


class Walk:
    """For each batch of the `sample`, a run that waits at some operator.

    The program may change between two stops, at and after the operator where the runs wait.
    """

    def __init__(self, sample: Sequence[Batch]) -> None:
        self.sample, self._values = sample, Store()
        self._runs: dict[int, Execution] = {}

    def at(self, program: Program, position: int) -> Iterator[Execution]:
        """Each run, paused before this operator. One that is past it starts again."""
        for index, batch in enumerate(self.sample):
            if position and (run := self._runs.get(index)) and run.position <= position:
                run = replace(run, values=self._values[index])
            else:
                run = Execution.start(program, batch)
            if run.position < position:
                run = run.advance(program, position, quickly)
                self._runs[index], self._values[index] = replace(run, values={}), run.values
            yield run
