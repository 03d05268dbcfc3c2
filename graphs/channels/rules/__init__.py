"""One small rule per operator kind. No rule knows of any model."""

from typing import Any

import torch

from graphs.channels.rules import (
    channelwise,
    joins,
    mixing,
    products,
    recurrent,
    shapes,
    slices,
    weighted,
)
from graphs.channels.tracker import Rule
from graphs.ir.program import Op
from mlbase.errors import InputError

_RULES: dict[str, Rule] = {
    kind: rule
    for family in (channelwise, joins, mixing, products, recurrent, shapes, slices, weighted)
    for kind, rule in family.RULES.items()
}
_REGISTERED: dict[str, Rule] = {}
_NAMED: dict[str, Rule] = {
    "elementwise": channelwise.elementwise,
    "channelwise": channelwise.per_channel_map,
}


def register_rule(operator: Any, rule: Rule | str) -> None:
    """Say how channels pass through an operator: a `torch.library` op, or `"namespace::name"`.

    `rule` is `"elementwise"`, `"channelwise"` (axis 1 passes through, and later axes are mixed),
    or a function of the op and a `Tracker` that returns the ids along each axis of the result.
    """
    names = (getattr(operator, key, None) for key in ("_qualname", "_qualified_op_name", "_name"))
    name = operator if isinstance(operator, str) else next(filter(None, names), "")
    if "::" not in name:
        raise InputError(f"An operator is a torch.library op or 'namespace::name', not {operator}.")
    if not (callable(rule) or rule in _NAMED):
        raise InputError(f"A rule is a function, {' or '.join(map(repr, _NAMED))}, not {rule!r}.")
    _REGISTERED[name.split(".")[0]] = _NAMED[rule] if isinstance(rule, str) else rule


def rule_for(op: Op) -> Rule | None:
    namespace = getattr(op.target, "namespace", "aten")
    if rule := _REGISTERED.get(f"{namespace}::{op.kind}"):
        return rule
    if namespace == "aten" and op.kind in _RULES:
        return _RULES[op.kind]
    return (
        channelwise.elementwise if torch.Tag.pointwise in getattr(op.target, "tags", ()) else None
    )
