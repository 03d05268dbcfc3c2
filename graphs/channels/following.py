"""Following every channel index through a program, to its `Coupling`."""

from contextlib import suppress

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from graphs.channels.claims import ClaimSolver
from graphs.channels.coupling import Coupling, Pin, Site, layer_of
from graphs.channels.descriptions import bind_descriptions
from graphs.channels.rules import rule_for
from graphs.channels.tracker import NoRule, Place, Tracker
from graphs.channels.widths import Partition, Width
from graphs.ir.program import Program, Ref
from mlbase.batches import tensors_in


def couple(program: Program) -> Coupling:
    tracker = _track(program)
    partition = _partition(tracker)
    solver = ClaimSolver(tracker, partition)
    solver.solve()
    solver.bound = bind_descriptions(tracker, partition) | solver.bound
    scales = {}
    for op, number, sign in tracker.scales:
        width, power = (number, 1.0) if isinstance(number, Width) else solver.power_law(number)
        scales[op.name] = (width, sign * power)

    def sets_of(ids: np.ndarray) -> Tensor:
        return torch.tensor(partition.find(ids))

    def sites(places: list[Place]) -> tuple[Site, ...]:
        return tuple(Site(op, operand, axis, sets_of(ids)) for op, operand, axis, ids in places)

    axes = {
        name: {axis: sets_of(ids) for axis, ids in enumerate(tracked) if ids is not None}
        for name, tracked in tracker.values.items()
        if tracker.is_tensor_name(name)
    }
    every_id = np.arange(tracker.count)
    return Coupling(
        tracker.count,
        axes,
        sites(tracker.writers),
        sites(tracker.readers),
        sites(tracker.mixers),
        {attribute: partition.simplify(width) for attribute, width in solver.bound.items()},
        {name: (partition.simplify(width), power) for name, (width, power) in scales.items()},
        _pins(tracker, partition),
    ).keeping(torch.from_numpy(partition.free & (partition.find(every_id) == every_id)))


def _track(program: Program) -> Tracker:
    tracker = Tracker(program)
    for name in program.tensors:
        tracker.axes(Ref(name))
    for op in program.ops:
        if op.kind.startswith("sym_") or not tensors_in(program.example((op.args, Ref(op.name)))):
            continue
        if rule := rule_for(op):
            with suppress(NoRule):
                tracker.values[op.name] = rule(op, tracker)
        if op.name not in tracker.values:
            for name in op.reads:
                tracker.pin_value(f"they reach {op}, which has no pruning rule", name)
    for name in sorted(program.output_names):
        owner = "the network" if not program.parts else "a separately captured part"
        tracker.pin_value(f"they are an output of {owner}", name)
    return tracker


def _partition(tracker: Tracker) -> Partition:
    pairs = np.concatenate([np.stack(tie) for tie in tracker.ties] or [np.empty((2, 0), int)], 1)
    links = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(tracker.count + 1,) * 2)
    components = connected_components(links, directed=False)[1][:-1]
    leaders = np.unique(components, return_index=True)[1][components]
    partition = Partition(leaders, np.fromiter(tracker.written, int))
    for ids, reason in tracker.pins:
        partition.pin(ids, reason)
    return partition


def _pins(tracker: Tracker, partition: Partition) -> tuple[Pin, ...]:
    """Each set is reported with the first reason that pinned it."""
    reasons = np.full(tracker.count, len(partition.pins))
    for index, (ids, _) in reversed(list(enumerate(partition.pins))):
        reasons[partition.find(ids)] = index
    pins = (
        Pin(layer_of(op, weight), int(channels), partition.pins[index][1])
        for op, weight, _, ids in tracker.writers
        for index, channels in zip(
            *np.unique(reasons[partition.find(ids)], return_counts=True), strict=True
        )
        if index < len(partition.pins)
    )
    return tuple(dict.fromkeys(pins))
