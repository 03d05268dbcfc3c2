"""LSTM, GRU and plain recurrences. One hidden size serves all gates, layers and directions."""

import numpy as np

from graphs.channels.tracker import Axes, Ids, NoRule, Rule, Tracker
from graphs.ir.kinds import RECURRENCES
from graphs.ir.program import Op, Ref


def recurrence(op: Op, tracker: Tracker) -> list[Axes]:
    layers, directions = op.argument("num_layers"), 1 + op.argument("bidirectional")
    source, states, params = op.args[0], _states(op), op.argument("params")
    if op.argument("batch_sizes") is not None:
        raise NoRule
    sizes = [tracker.shape(state)[-1] for state in states]
    # With a projection, the cell state is wider than the hidden state that is fed back.
    hidden, cell = (tracker.fresh(size) for size in (sizes[0], sizes[-1]))
    if sizes[0] == sizes[-1]:
        cell = hidden
    for state, ids in zip(states, (hidden, cell), strict=False):
        tracker.tie(op, ids, tracker.axes(state)[-1])

    output, count = np.tile(hidden, directions), len(params) // (layers * directions)
    for start in range(0, len(params), count):
        own = list(params[start : start + count])
        if cell is not hidden:
            projection = own.pop()
            tracker.tie(op, hidden, tracker.axes(projection)[0])
            tracker.tie(op, cell, tracker.axes(projection)[1])
            tracker.mix(op, projection, 1)
        first_layer = start < count * directions
        _cell(op, tracker, own, tracker.axes(source)[-1] if first_layer else output, hidden, cell)
        if start == 0:
            tracker.write(op, own[1], 1, hidden)
            if cell is not hidden:
                tracker.write(op, projection, 1, cell)
    leading = tracker.axes(source)[:-1]
    tracker.pin(f"{op} runs along them", *leading)
    finals: list[Axes] = [[None, None, ids] for ids in (hidden, cell)[: len(states)]]
    return [[*[None] * len(leading), output], *finals]


def recurrent_cell(op: Op, tracker: Tracker) -> Axes | list[Axes]:
    states, params = _states(op), [item for item in op.args[2:] if item is not None]
    hidden = tracker.axes(params[1])[1]
    if hidden is None:
        raise NoRule
    tracker.tie(op, hidden, *(tracker.axes(state)[-1] for state in states))
    _cell(op, tracker, params, tracker.axes(op.args[0])[-1], hidden, hidden)
    if hidden[0] not in tracker.written:
        tracker.write(op, params[1], 1, hidden)
    tracker.pin(f"{op} runs along them", *tracker.axes(op.args[0])[:-1])
    result: Axes = [None, hidden]
    return [result, result] if len(states) == 2 else result


def _states(op: Op) -> list[Ref]:
    states = op.argument("hx")
    return [states] if isinstance(states, Ref) else list(states)


def _cell(
    op: Op, tracker: Tracker, params: list[Ref], read: Ids, hidden: np.ndarray, cell: np.ndarray
) -> None:
    """`params` are w_ih, w_hh and any biases, whose rows hold one block per gate."""
    for param in params:
        gates = tracker.shape(param)[0] // len(cell)
        tracker.tie(op, np.tile(cell, gates), tracker.axes(param)[0])
    for weight, ids in zip(params, (read, hidden), strict=False):
        tracker.tie(op, ids, tracker.axes(weight)[1])
        tracker.mix(op, weight, 1)


RULES: dict[str, Rule] = {
    **dict.fromkeys(RECURRENCES, recurrence),
    **dict.fromkeys({f"{kind}_cell" for kind in RECURRENCES}, recurrent_cell),
}
