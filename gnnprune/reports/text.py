"""Plain-text reports."""

from collections.abc import Sequence

from tabulate import tabulate

from graphs.ir.program import Part
from mlbase.batches import Batch
from mlbase.tasks.measurement import Measurement


def unit_of(measure: str) -> str:
    return "" if measure.endswith(("perplexity", "RMSE")) else "%"


def describe_quality(quality: Measurement) -> str:
    """A figure that is no percentage comes with its name, as the further ones do."""
    unit = unit_of(quality.name)
    others = (f"{name} {value:.2f}{unit_of(name)}" for name, value in quality.others.items())
    return ", ".join([f"{'' if unit else quality.name + ' '}{quality.value:.2f}{unit}", *others])


def describe_sizes_timed(timed: Batch, counted: Batch) -> str:
    """After a semicolon, the samples that costs are given for. Nothing for those of one size."""

    def size(batch: Batch) -> str:
        first = batch.inputs[0]
        shape = "x".join(map(str, first.shape[1:]))
        return f"size {shape}" if first.is_floating_point() else f"{shape} tokens"

    if size(timed) != size(counted):
        return (
            f"; at the median of {size(timed)}, while MACs, energy, the layers' times and budgets "
            f"are at the largest, {size(counted)}"
        )
    return "" if timed.inputs[0].is_floating_point() else f"; at {size(timed)}"


def align(rows: Sequence[Sequence[str]]) -> str:
    """A table under its titles. The first column goes to the left, and the others to the right."""
    sides = ["left", *["right"] * (len(rows[0]) - 1)]
    return tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=sides)


def describe_parts(parts: Sequence[Part], why: str) -> list[str]:
    """A line on the parts that were captured, if the whole could not be."""
    names = ", ".join(dict.fromkeys(part.module for part in parts))
    return [f"{why}. So these parts are handled on their own: {names}."] if parts else []
