"""The manual's table and picture, from the folder of an `evaluate.py` sweep."""

import argparse
from pathlib import Path

from gnnprune.reports.charts import accuracy_against_costs
from gnnprune.reports.record import Record, Stage

_STAGES = ("pruned", "retrained", "quantized")


def table(record: Record) -> str:
    """Accuracy after each stage, then the costs in float and, after a slash, when quantized."""

    def row(name: str, stages: dict[str, Stage]) -> list[str]:
        costed = [stages[stage] for stage in ("pruned", "quantized") if stage in stages]
        return [
            name,
            *(f"{stages[stage].accuracy:.2f}" if stage in stages else "" for stage in _STAGES),
            f"{costed[0].macs / 1e6:.1f}",
            " / ".join(f"{stage.bytes / 1e3:,.0f}" for stage in costed),
            " / ".join(f"{stage.cpu_ms:.2f}" for stage in costed),
            " / ".join(f"{stage.energy_pj / 1e6:,.0f}" for stage in costed),
        ]

    titles = ["Budget", *map(str.capitalize, _STAGES), "MMACs", "kB", "CPU ms", "Estimated µJ"]
    rows = [titles, ["---"] * len(titles), row("original", {"pruned": record.original})]
    rows += [row(str(run.budget.value), run.stages) for run in record.runs if run.stages]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    swept = Record.read(options.run)
    accuracy_against_costs(swept).savefig(options.picture, dpi=120)
    print(table(swept))
