"""Attributes that describe a width which forward never reads, such as a spare `num_heads`."""

import re
from collections import defaultdict

import numpy as np

from graphs.channels.tracker import Tracker
from graphs.channels.widths import Partition, Width
from graphs.ir.sizes import Attribute

_DESCRIBES_A_WIDTH = re.compile(r"head|dim|chan|chs|feat|hidden|embed|width|planes|d_model|d_ff")
_DESCRIBES_THE_INSIDE = re.compile(r"head|inner|attn|hidden|mid|inter|ff")
_DESCRIBES_THE_INPUT = re.compile(r"in(_|p|c)")

_Key = tuple[str, int]
"""A module's name and a size."""


def bind_descriptions(tracker: Tracker, partition: Partition) -> dict[Attribute, Width]:
    """Match each such attribute, by its name and value, to an axis inside its module."""
    described = {
        Attribute(module, name): value
        for module, attributes in tracker.program.attributes.items()
        for name, value in attributes.items()
        if isinstance(value, int) and _DESCRIBES_A_WIDTH.search(name)
    }
    inside, entering = _axes_by_module(tracker, {(a.module, n) for a, n in described.items()})
    bound = {}
    for attribute, value in described.items():
        name, key = attribute.name, (attribute.module, value)
        widths = [Width.of(ids, value) for ids in inside[key]]
        if name.startswith("out") or name.endswith(("out", "num_features")):
            widths.reverse()
        elif _DESCRIBES_THE_INSIDE.search(name) and key in entering:
            widths = [width for width in widths if partition.varies(width - widths[0])] or widths
        elif _DESCRIBES_THE_INPUT.match(name) and key not in entering:
            continue
        if widths:
            bound[attribute] = widths[0]
    return bound


def _axes_by_module(
    tracker: Tracker, wanted: set[_Key]
) -> tuple[dict[_Key, list[np.ndarray]], set[_Key]]:
    """The channel axes of each size in each module, in order, and where the first is an input."""
    inside: dict[_Key, list[np.ndarray]] = defaultdict(list)
    entering = set()
    for op in tracker.program.ops:
        path = op.layer.split(".") if op.layer else []
        modules = [".".join(path[:depth]) for depth in range(len(path) + 1)]
        for name in (*op.reads[:1], op.name):
            if name not in tracker.program.activations or not tracker.is_tensor_name(name):
                continue
            for ids in filter(tracker.is_written, tracker.values.get(name, [])):
                for key in wanted.intersection((module, len(ids)) for module in modules):
                    if name != op.name and not inside[key]:
                        entering.add(key)
                    inside[key].append(ids)
    return inside, entering
