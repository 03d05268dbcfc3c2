"""One small rule per operator kind. No rule knows of any model."""

import torch

from graphs.program import Op
from graphs.rules import channelwise, shapes, weighted
from graphs.tracker import Rule

_RULES: dict[str, Rule] = {**channelwise.RULES, **shapes.RULES, **weighted.RULES}


def rule_for(op: Op) -> Rule | None:
    if op.kind in _RULES:
        return _RULES[op.kind]
    if torch.Tag.pointwise in getattr(op.target, "tags", ()):
        return channelwise.elementwise
    return None
