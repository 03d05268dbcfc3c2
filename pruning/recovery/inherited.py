"""How much of the error that reaches a layer from earlier cuts its refit should cancel.

Least squares pulls what it cannot predict towards the mean. A transformer suffers from that, since
its attention and its rarely active units respond to extremes. So a matrix inside a branch only
makes up for the inputs that it lost, and one at the branch's end cancels half of the rest.
"""

from collections.abc import Iterator

from graphs.ir.branches import BYPASS, Branch, find_branches
from graphs.ir.layers import weight_layout
from graphs.ir.padding import is_token_matrix
from graphs.ir.program import Program

_INSIDE, _AT_END = 0.0, 0.5


def inherited_shares(program: Program, shortened: Program) -> dict[str, float]:
    """By name, for the layers that cancel less than all of it.

    The layers next to a branch that `shortened` lacks have to do its work, so they cancel all.
    """
    branches, shares = find_branches(program), {}
    gone = [
        False,
        *(getattr(shortened.producer(x.add), "kind", BYPASS) == BYPASS for x in branches),
        False,
    ]
    for branch, before, after in zip(branches, gone, gone[2:], strict=False):
        for name, is_last in _token_matrices(program, branch):
            if not (before or (after and is_last)):
                shares[name] = _AT_END if is_last else _INSIDE
    # An edited network sends other rows to some layers, which have no match in the original.
    return shares | dict.fromkeys(program.unmatched, _INSIDE)


def _token_matrices(program: Program, branch: Branch) -> Iterator[tuple[str, bool]]:
    """Those with several rows for each sample, and whether no layer of the branch follows each."""
    feed_a_layer = set[str]()
    for op in reversed([op for op in program.ops if op.name in branch.names]):
        if op.name in feed_a_layer or weight_layout(op, program):
            feed_a_layer.update(op.reads)
        if is_token_matrix(op, program):
            yield op.name, op.name not in feed_a_layer
