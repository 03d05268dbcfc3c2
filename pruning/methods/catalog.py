"""The methods by name, and what they leave in a module that its tensors do not show."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from torch import nn

from pruning.core.methods import Inapplicable, Method, Subject
from pruning.methods.factors.method import Factoring
from pruning.methods.factors.modules import factors_in, put_factors
from pruning.methods.resolution.method import Resolution
from pruning.methods.resolution.shrinking import Shrinking, put_shrinking, shrinkings_in
from pruning.methods.tokens.folding import BlockRole, folds_in, put_folds
from pruning.methods.tokens.method import Folding
from pruning.stubs import put_stubs, stubs_in

METHODS: tuple[type[Method], ...] = (Resolution, Folding, Factoring)
"""In the order in which they are planned: from the coarsest steps to the finest."""


def find_methods(
    subject: Subject, names: Iterable[str]
) -> tuple[dict[str, Method], dict[str, str]]:
    """Those of the named methods that apply, and why each of the others does not."""
    found, reasons = {}, {}
    for kind in (kind for kind in METHODS if kind.name in names):
        try:
            if subject.program.parts:
                raise Inapplicable("it cannot be captured whole")
            found[kind.name] = kind.find(subject)
        except Inapplicable as reason:
            reasons[kind.name] = str(reason)
    return found, reasons


def describe_structure(model: nn.Module) -> dict[str, Any]:
    """For a recipe. With its attributes and its tensors, this gives the module again."""
    return {
        "factors": factors_in(model),
        "stubs": stubs_in(model),
        "folds": {name: asdict(role) for name, role in folds_in(model).items()},
        "shrinking": {name: asdict(shrinking) for name, shrinking in shrinkings_in(model)},
    }


def put_structure(model: nn.Module, recipe: Mapping[str, Any]) -> None:
    """In place, in an instance of the original class, which may have some of it already."""

    def rebuilt(kind: type, fields: Mapping[str, Any]) -> Any:
        return kind(**{k: tuple(x) if isinstance(x, list) else x for k, x in fields.items()})

    factored, shrunk = factors_in(model), dict(shrinkings_in(model))
    put_factors(model, ((name, 1) for name in recipe.get("factors", ()) if name not in factored))
    put_stubs(model, recipe.get("stubs", {}))
    put_folds(model, {name: rebuilt(BlockRole, x) for name, x in recipe.get("folds", {}).items()})
    for name, fields in recipe.get("shrinking", {}).items():
        if name not in shrunk:
            put_shrinking(model.get_submodule(name), rebuilt(Shrinking, fields))


def replaced_layers(model: nn.Module) -> list[str]:
    """The names under which the original has another kind of module."""
    return [*factors_in(model), *stubs_in(model)]
