"""What was done to each layer, as a result prints it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gnnprune.reports.text import align, describe_parts
from graphs.ir.program import Part
from pruning.core.methods import CHANNELS
from pruning.search.cutting import PruningReport
from quant.bits.sensitivity import Sensitivities
from quant.report import BitReport

ConfigChanges = Mapping[str, tuple[int, int]]


def describe_cut(
    cut: PruningReport,
    metric: tuple[float, float] | None,
    parts: Sequence[Part],
    config_changes: ConfigChanges | None,
) -> str:
    """The totals, each method's savings, the widths, and what was removed or left whole."""
    counts = {"channels": cut.channels, "MACs": cut.macs, "parameters": cut.params}
    totals = [
        [name, f"{before:,}", f"{after:,}", f"{after / max(before, 1):.1%}"]
        for name, (before, after) in counts.items()
    ]
    if metric:
        totals.append(["metric", *(f"{value:.4g}" for value in metric), ""])
    widths = [
        [x.layer, str(x.before), str(len(x.kept)), "yes" if x.refitted else "no"]
        for x in cut.layers
    ]
    notes = [*describe_parts(parts, cut.why_parts), *_removed(cut, config_changes), *cut.pins]
    paragraphs = [
        align([["", "before", "after", "kept"], *totals]),
        *_savings(cut),
        align([["layer", "before", "after", "refitted"], *widths]),
        "\n".join(map(str, notes)),
    ]
    return "\n\n".join(paragraphs).rstrip()


def describe_bits(report: BitReport, found: Sensitivities) -> str:
    trials = {layer.layer: layer.outcomes for layer in found.layers}
    rows = [["layer", "weights", "weight bits", "input bits", "rise in loss"]]
    for layer in report.layers:
        widths = (str(bits or "float") for bits in (layer.bits.weights, layer.bits.activations))
        trial = trials.get(layer.layer, {}).get(layer.bits.weights or 0)
        rise = f"{trial.loss - found.baseline.loss:.2g}" if trial else ""
        rows.append([layer.layer, f"{layer.elements:,}", *widths, rise])
    return f"{align(rows)}\n\n{report.note}".rstrip()


def _savings(cut: PruningReport) -> list[str]:
    """What each method saved, in all and by layer. Nothing where only channels were tried."""
    passed_over = (f"Passed over {name}: {why}." for name, why in cut.passed_over.items())
    paragraphs, totals = ["\n".join(passed_over)], Counter[str]()
    for saving in cut.savings:
        totals[saving.method] += saving.macs
    if totals.keys() - {CHANNELS}:
        shares = (f"{name} {macs / cut.macs[0]:.1%}" for name, macs in totals.items())
        rows = [[x.layer or "forward", x.method, f"{x.macs:,}", x.note] for x in cut.savings]
        table = align([["layer", "method", "MACs saved", ""], *rows])
        paragraphs += [f"Of the MACs, each method saved: {', '.join(shares)}.", table]
    return list(filter(None, paragraphs))


def _removed(cut: PruningReport, config_changes: ConfigChanges | None) -> list[str]:
    stubs, count = ", ".join(cut.stubs), len(cut.choice.branches)
    if config_changes is None:
        return [f"Removed with {count} residual branch(es): {stubs}."] if stubs else []
    changes = (f"{name} from {old} to {new}" for name, (old, new) in config_changes.items())
    lines = [f"Portable. The config changes {', '.join(changes) or 'nothing'}."]
    return lines + [f"Removed, by their names in the original: {stubs}."] * bool(stubs)
