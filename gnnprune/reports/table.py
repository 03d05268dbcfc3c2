"""The closing table of `evaluate.py`."""

from collections.abc import Callable

from gnnprune.reports.record import BudgetRun, Record, Stage
from gnnprune.reports.text import align

_COLUMNS: dict[str, Callable[[Stage], str]] = {
    "channels": lambda stage: f"{stage.channels:,}",
    "parameters": lambda stage: f"{stage.params:,}",
    "MACs": lambda stage: f"{stage.macs:,}",
    "kB": lambda stage: f"{stage.bytes / 1e3:,.0f}",
    "CPU ms": lambda stage: "" if stage.cpu_ms is None else f"{stage.cpu_ms:.3f}",
    "spread": lambda stage: "" if stage.cpu_ms_spread is None else f"{stage.cpu_ms_spread:.3f}",
    "GPU ms": lambda stage: "" if stage.gpu_ms is None else f"{stage.gpu_ms:.3f}",
    "energy uJ": lambda stage: f"{stage.energy_pj / 1e6:,.2f}",
}
# Of the share of the MACs that a cut removed, the part that should show as time.
_FAIR_RETURN = 0.6


def closing_table(record: Record) -> str:
    columns: dict[str, Callable[[Stage], str]] = {
        record.measure: lambda x: f"{x.accuracy:.2f}{record.unit}"
    }
    columns |= {name: show for name, show in _COLUMNS.items() if show(record.original)}
    stages = {"original": record.original}
    for run in record.runs:
        stages |= {f"{run.folder} {name}": stage for name, stage in run.stages.items()}
    rows = [[name, *(show(stage) for show in columns.values())] for name, stage in stages.items()]
    facts = (f"{name + ':':9}{text}" for name, text in sources(record).items())
    searches = (f"{run.search}\n" for run in record.runs if run.search)
    return "\n".join([*searches, align([["", *columns], *rows]), *remarks(record), "", *facts])


def sources(record: Record) -> dict[str, str]:
    left_out = f", without {', '.join(record.uncounted)}" if record.uncounted else ""
    return {
        "Network": record.network,
        "Weights": record.weights,
        "Data": record.data,
        "Task": f"{record.task}, measured by {record.measure}",
        "Scorer": record.scorer,
        "Machine": record.machine,
        "Time": record.timing,
        "Energy": f"an estimate per sample, by the {record.energy_model} model{left_out}",
    }


def remarks(record: Record) -> list[str]:
    """Budgets that were not met, those that were measured, and stages that gave little speed."""
    texts = [
        text for run in record.runs for text in (run.error, _measured(run), _not_retrained(run))
    ]
    return [text for text in (*texts, _slow_cuts(record), _slow_integers(record)) if text]


def _measured(run: BudgetRun) -> str:
    if run.achieved is None:
        return ""
    branches = f" {run.branches} residual branch(es) went." if run.branches else ""
    share = f"{run.achieved:.3f} of the original's {run.budget.unit}"
    return f"{run.folder} takes {share}, {run.basis}.{branches}"


def _not_retrained(run: BudgetRun) -> str:
    outcome = "did not help on held-out samples, so the pruned network was kept"
    return f"Retraining {run.folder} {outcome}." if run.kept_start else ""


def _slow_cuts(record: Record) -> str:
    original, slow = record.original, []
    for run in record.runs:
        pruned = run.stages.get("pruned")
        if run.achieved is None and pruned and pruned.cpu_ms and original.cpu_ms and original.macs:
            macs, time = pruned.macs / original.macs, pruned.cpu_ms / original.cpu_ms
            if macs <= 0.9 and 1 - time < _FAIR_RETURN * (1 - macs):
                slow.append(
                    f"{run.folder} has {macs:.0%} of the MACs, but takes {time:.0%} of the time."
                )
    if not slow:
        return ""
    others = f" {len(slow) - 1} more budget(s) save as little." if slow[1:] else ""
    return f"{slow[0]}{others} For speed, give --max-latency."


def _slow_integers(record: Record) -> str:
    def is_slower(run: BudgetRun) -> bool:
        pruned, quantized = run.stages.get("pruned"), run.stages.get("quantized")
        if not (pruned and quantized and pruned.cpu_ms and quantized.cpu_ms):
            return False
        noise = max(pruned.cpu_ms_spread or 0, quantized.cpu_ms_spread or 0)
        return quantized.cpu_ms > pruned.cpu_ms + noise

    names = ", ".join(str(run.folder) for run in record.runs if is_slower(run))
    return names and f"On this CPU, the quantized file is slower than the float one for {names}."
