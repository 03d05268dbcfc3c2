"""The files of `gnnprune profile`."""

from dataclasses import asdict, fields
from pathlib import Path

from energy.meters import METERS
from gnnprune.results.profiling import Profile
from mlbase.io.files import write_json
from mlbase.io.tables import write_table

PROFILE_FILES = ("profile.json", "layers.csv")


def write_profile(folder: Path, profile: Profile) -> None:
    layers = [
        asdict(layer.counts)
        | {name: layer.meters.get(name) for name in METERS}
        | {"energy_pj": layer.energy_pj, "cpu_ms": layer.cpu_ms, "gpu_ms": layer.gpu_ms}
        for layer in profile.layers
    ]
    totals = {f.name: getattr(profile, f.name) for f in fields(profile) if f.compare}
    content = totals | {"asic": profile.asic, "meters": profile.meters, "layers": layers}
    write_json(folder / PROFILE_FILES[0], content)
    header = [list(layer) for layer in layers[:1]]
    write_table(folder / PROFILE_FILES[1], [*header, *(list(layer.values()) for layer in layers)])
