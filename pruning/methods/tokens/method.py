"""Where tokens fold and how many stay, and the edit that folds them."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import nn

from graphs.ir.program import Program
from graphs.ir.tracing.agreement import output_if_it_runs
from graphs.runtime.probes import Probe
from mlbase.modules import lineage
from pruning.core.costs import Cost, Term
from pruning.core.edits import Edit, Masks, applied
from pruning.core.methods import Inapplicable, Method, Subject
from pruning.methods.tokens.blocks import BlockStack, attended_tokens, find_stack
from pruning.methods.tokens.folding import BlockRole, put_folds

# Folds follow these shares of the blocks. After one at depth t, exp(-rate t^2) of the tokens stay.
_DEPTHS = (3 / 12, 5 / 12, 7 / 12, 9 / 12)
_RATES = np.geomspace(0.05, 25, 400)
# A fold of fewer than this share of its tokens costs about what it saves.
_LEAST_FOLDED, _FEWEST_KEPT = 0.05, 4


@dataclass(frozen=True, eq=False)
class FoldTokens(Edit):
    """After some of the `stack`'s blocks, only so many are `kept` of the tokens that may fold."""

    stack: BlockStack
    kept: Mapping[str, int]
    program: Program
    ops: Mapping[str, Sequence[str]]

    kind, method, thins = "fold-tokens", "tokens", True

    def apply(self, model: nn.Module) -> None:
        stack, roles = self.stack, dict[str, BlockRole]()
        pooled = stack.pooled * (stack.tokens - stack.fixed)
        for block, count in self._entering.items():
            if roles or block in self.kept:
                keeps = (self.kept[block], count) if block in self.kept else None
                is_last = block == stack.blocks[-1]
                roles[block] = BlockRole(
                    stack.axis, stack.fixed, pooled, bool(roles), keeps, is_last
                )
        put_folds(model, roles)

    def price(self, cost: Cost) -> Cost:
        stack, entering, folds = self.stack, self._entering, []
        # A fold multiplies activations, so it has no parameters.
        for block in (x for x in self.kept if self._attention(x) in cost.by_owner):
            count, owner = entering[block], self._attention(block)
            readers = stack.fixed + count if stack.pooled else 1
            products = [
                Probe(stack.width, stack.fixed + count, readers),
                Probe(stack.width, count, count),
                Probe(count, stack.width, self.kept[block]),
            ]
            price = sum(cost.of_layers(products)) * cost.scales.get(owner, 1)
            folds.append(Term.product(owner, price, []))
        shares = {
            name: (stack.fixed + count) / stack.tokens
            for block, count in entering.items()
            for name in self.ops[block]
        }
        cost = cost.thinned(self.program, shares)
        return replace(cost, terms=[*cost.terms, *folds])

    def to_json(self) -> dict[str, Any]:
        return {"tokens": self.stack.tokens - self.stack.fixed, "kept_after": dict(self.kept)}

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(map(self._attention, self.kept))

    @property
    def notes(self) -> dict[str, str]:
        whole = self.stack.tokens - self.stack.fixed
        return {x: f"{n / whole:.0%} of the tokens" for x, n in self._entering.items() if n < whole}

    @property
    def _entering(self) -> dict[str, int]:
        found, count = {}, self.stack.tokens - self.stack.fixed
        for block in self.stack.blocks:
            found[block], count = count, self.kept.get(block, count)
        return found

    def _attention(self, block: str) -> str:
        ops = map(self.program.op, self.ops[block])
        return next(op.name for op in ops if attended_tokens(op, self.program))


class Folding(Method):
    """A plan is a `FoldTokens.kept`."""

    name = FoldTokens.method

    def __init__(self, stack: BlockStack, program: Program) -> None:
        self._stack, self._program, self._ops = stack, program, defaultdict[str, list[str]](list)
        for op in program.ops:
            for block in set(stack.blocks).intersection(lineage(op.layer)):
                self._ops[block] += [op.name] * (op.name in program.activations)

    @classmethod
    def find(cls, subject: Subject) -> Self:
        found = cls(find_stack(subject.model, subject.program), subject.program)
        model = applied(subject.model, found.edits(found._at(_RATES[-1]), {}))
        if output_if_it_runs(model, subject.program.signature.example.resized(2)) is None:
            raise Inapplicable("its forward takes the number of tokens as fixed")
        return found

    def plan(self, cost: Cost, limit: float) -> dict[str, int]:
        def is_within(rate: float) -> bool:
            return self.left(cost, self._at(rate)).full <= limit

        if cost.full <= limit:
            return {}
        return self._at(_RATES[bisect_left(_RATES[:-1].tolist(), True, key=is_within)])

    def edits(self, plan: dict[str, int], masks: Masks, effort: float = 1.0) -> list[Edit]:
        return [FoldTokens(self._stack, plan, self._program, self._ops)]

    def _at(self, rate: float) -> dict[str, int]:
        blocks, kept = self._stack.blocks, {}
        count = whole = self._stack.tokens - self._stack.fixed
        for done in sorted({min(max(1, round(x * len(blocks))), len(blocks) - 1) for x in _DEPTHS}):
            left = max(_FEWEST_KEPT, round(whole * math.exp(-rate * (done / len(blocks)) ** 2)))
            if left <= (1 - _LEAST_FOLDED) * count:
                kept[blocks[done - 1]] = count = left
        return kept
