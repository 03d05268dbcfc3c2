"""Networks that cannot be captured whole, such as detectors: their largest capturable parts.

`Parts` runs each part on the inputs that it received in the real network, and returns all their
outputs. It has the network's own submodules, so every name means the same in both.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from graphs.ir.program import Part, Program, Slot
from graphs.ir.signature import EXAMPLE_BATCH_SIZE, Signature
from graphs.ir.tracing.agreement import agrees
from graphs.ir.tracing.capture import NotCapturable, capture, capture_with_guards, checked_on
from graphs.ir.tracing.limits.guards import Guards
from graphs.ir.tracing.limits.state import find_state
from mlbase.batches import Batch, tensors_in
from mlbase.data.sampling import split
from mlbase.errors import InputError
from mlbase.modules import clone, feed_copy
from mlbase.tasks.kinds.outputs import Outputs
from mlbase.tasks.task import Task
from mlbase.tasks.user_loss import Loss

_SAMPLE_BYTES = 2**30
_Call = tuple[str, tuple[Any, ...], dict[str, Any]]


class Parts(nn.Module):
    def __init__(self, network: nn.Module, parts: Sequence[Part]) -> None:
        super().__init__()
        self._modules, self._parameters = network._modules, network._parameters
        self._buffers, self.training = network._buffers, network.training
        self._parts = tuple(parts)

    def forward(self, *tensors: Tensor) -> list[Any]:
        supply = iter(tensors)

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            return next(supply).flatten(0, 1) if leaf.folded else next(supply)

        outputs = []
        for part in self._parts:
            args, kwargs = tree_unflatten(map(filled, part.leaves), part.structure)
            outputs.append(tensors_in(self.get_submodule(part.module)(*args, **kwargs)))
        return outputs


def as_captured(network: nn.Module, parts: Sequence[Part]) -> nn.Module:
    """The module that a program with these parts stands for."""
    return Parts(network, parts) if parts else network


def task_of_parts(task: Task, loss: Loss | None, why_parts: str) -> Task:
    """Parts have outputs of their own, and no targets."""
    if loss:
        raise InputError(f"loss= needs a network that is captured whole. {why_parts}")
    return Outputs(task.unpack)


def capture_whole_or_parts(
    model: nn.Module, sample: Sequence[Batch]
) -> tuple[Program, Sequence[Batch]]:
    """The program, and the sample in the form that it takes."""
    signature = Signature.of(sample)
    try:
        program, guards = capture_with_guards(model, signature)
        held = _on_its_path(sample, model, program, guards)
        return checked_on(held, model, program), held
    except NotCapturable as error:
        example = signature.example
        if not (parts := find_parts(model, example)):
            raise
        inputs, size = [], 0
        for batch in parts_inputs(model, parts, split(sample, len(example))):
            inputs.append(batch.to(torch.device("cpu")))
            size += sum(tensor.nbytes for tensor in batch.inputs)
            if size > _SAMPLE_BYTES:
                break
        if not inputs:
            raise
        program = capture(Parts(model, parts), Signature.of(inputs))
        return replace(program, parts=parts, why_parts=str(error)), inputs


def _on_its_path(
    sample: Sequence[Batch], model: nn.Module, program: Program, guards: Guards
) -> Sequence[Batch]:
    """Less the batches of a size at which forward does something else than the program."""
    branches = tuple(guard.condition for guard in guards.found if guard.is_branch)
    signature = replace(program.signature, conditions=branches)
    held, unmet = [], None
    for batch in sample:
        few = batch.resized(len(signature.example)) if branches else batch
        if (own := signature.unmet(few)) and agrees(model, program, few) is False:
            unmet = own
        else:
            held.append(batch)
    if unmet:
        problem = f"{type(model).__name__} takes one path where {unmet}, and the data has others"
        # A cut would not follow its channels into the layers of the other path.
        if any(name not in program.tensors for name, _ in model.named_parameters()):
            raise NotCapturable(problem)
        samples = sum(map(len, held))
        warnings.warn(f"{problem}. It is cut by the {samples:,} samples on that one.", stacklevel=2)
    return held


def find_parts(model: nn.Module, example: Batch) -> tuple[Part, ...]:
    names = list(_capturable_children(model, "", example))
    return _parts_of(_record(model, names, example)) if names else ()


def calls_of_parts(
    model: nn.Module, parts: Sequence[Part], sample: Sequence[Batch]
) -> dict[str, list[Batch]]:
    """By module, the arguments of each of its calls, for as much of the sample as memory allows."""
    calls: dict[str, list[Batch]] = {part.module: [] for part in parts}
    size = 0
    for _, recorded in _records(model, list(calls), split(sample, EXAMPLE_BATCH_SIZE)):
        for name, args, kwargs in recorded:
            calls[name].append(Batch(args, kwargs).to(torch.device("cpu")))
            size += sum(tensor.nbytes for tensor in calls[name][-1].inputs)
        if size > _SAMPLE_BYTES:
            break
    return calls


def parts_inputs(
    model: nn.Module, parts: Sequence[Part], batches: Iterable[Batch]
) -> Iterator[Batch]:
    """What the parts receive for each batch. One that takes a path past some part is left out."""
    order = [part.module for part in parts]
    for batch, calls in _records(model, list(dict.fromkeys(order)), batches):
        if not Counter(order) - Counter(name for name, _, _ in calls):
            waiting = {name: [call for call in calls if call[0] == name] for name in order}
            yield _fold([waiting[name].pop(0) for name in order], len(batch))


def _capturable_children(model: nn.Module, parent: str, example: Batch) -> Iterator[str]:
    children = [
        f"{parent}.{name}".lstrip(".")
        for name, child in model.get_submodule(parent).named_children()
        if any(True for _ in child.parameters())
    ]
    calls = _record(model, children, example) if children else []
    for name in children:
        own = [call for call in calls if call[0] == name]
        if own and _can_capture(model, own, len(example)):
            yield name
        else:
            yield from _capturable_children(model, name, example)


def _can_capture(model: nn.Module, calls: list[_Call], samples: int) -> bool:
    plain = (Tensor, int, float, str, type(None))
    if not all(isinstance(leaf, plain) for leaf in tree_leaves(calls)):
        return False
    try:
        parts, signature = Parts(model, _parts_of(calls)), Signature.of([_fold(calls, samples)])
        capture(parts, signature)
    except InputError:
        return False
    return not find_state(parts, signature.example)


def _record(model: nn.Module, names: list[str], batch: Batch) -> list[_Call]:
    """The calls of these submodules that have samples in them, in order."""
    return next(_records(model, names, [batch]))[1]


def _records(
    model: nn.Module, names: list[str], batches: Iterable[Batch]
) -> Iterator[tuple[Batch, list[_Call]]]:
    """`_record` for each batch. Those of one size run as a stream, so the parts also see what the
    network's state adds to their inputs."""
    calls: list[_Call] = []

    def keep(name: str, *arguments: Any) -> None:
        if any(tensor.ndim and len(tensor) for tensor in tensors_in(arguments)[:1]):
            args, kwargs = tree_map_only(Tensor, torch.clone, arguments)
            calls.append((name, args, kwargs))

    for _, stream in groupby(batches, len):
        stand_in = clone(model, share_tensors=True)
        for name in names:
            stand_in.get_submodule(name).register_forward_pre_hook(
                lambda _, args, kwargs, name=name: keep(name, args, kwargs), with_kwargs=True
            )
        for batch in stream:
            with torch.no_grad():
                feed_copy(stand_in, batch)
            yield batch, calls.copy()
            calls.clear()


def _has_rows(tensor: Tensor, call: _Call) -> bool:
    return tensor.ndim > 0 and len(tensor) == len(tensors_in(call)[0])


def _parts_of(calls: list[_Call]) -> tuple[Part, ...]:
    parts = []
    for call in calls:
        leaves, structure = tree_flatten(call[1:])
        slots = (Slot(_has_rows(x, call)) if isinstance(x, Tensor) else x for x in leaves)
        parts.append(Part(call[0], tuple(slots), structure))
    return tuple(parts)


def _fold(calls: list[_Call], samples: int) -> Batch:
    """A part may see many rows per sample, such as regions. Each tensor becomes (N, rows, ...)."""
    tensors = []
    for call in calls:
        for tensor in tensors_in(call):
            if _has_rows(tensor, call):
                rows = torch.arange(max(1, len(tensor) // samples) * samples) % len(tensor)
                tensor = tensor[rows].unflatten(0, (samples, -1))
            tensors.append(tensor)
    return Batch(tuple(tensors))
