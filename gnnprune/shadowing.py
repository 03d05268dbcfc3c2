"""Our packages have plain names, which a user's own files can hide."""

from importlib.util import find_spec
from pathlib import Path

_PACKAGES = ("mlbase", "graphs", "energy", "pruning", "gnn", "quant")


def check_not_shadowed() -> None:
    home = Path(__file__).resolve().parent.parent
    for name in _PACKAGES:
        spec = find_spec(name)
        if spec is None:
            raise ImportError(f"gnnprune's package '{name}' is missing. Install gnnprune again.")
        found = Path(spec.origin or next(iter(spec.submodule_search_locations or [name])))
        if found.resolve() != home / name / "__init__.py":
            culprit = found.parent if found.name == "__init__.py" else found
            raise ImportError(
                f"{culprit} hides gnnprune's package '{name}'. Rename it, or run from elsewhere."
            )
