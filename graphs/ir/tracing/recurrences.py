"""Recurrent layers and packed sequences, traced so that their lengths stay free.

torch unrolls a recurrence to learn its shapes, which fixes the number of steps, and it cannot trace
packing at all. Here a recurrence is one opaque operator on the padded batch and its lengths.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from traceback import walk_stack
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.weak import WeakIdKeyDictionary

from graphs.ir.kinds import RECURRENCES

# Of the tensors of a trace: by `batch_sizes` the lengths, and by packed rows their padded form.
_LENGTHS, _PADDED = WeakIdKeyDictionary(), WeakIdKeyDictionary()
_GATES = {"lstm": 4, "gru": 3}


@dataclass(frozen=True)
class Recurrence:
    """ATen's recurrence of this `kind`. With `lengths` (N,), which do not rise, the sequences
    (T, N, C) end there, and the outputs past an end are zero."""

    kind: str

    @property
    def __name__(self) -> str:
        return self.kind

    @property
    def _schema(self) -> Any:
        return getattr(torch.ops.aten, self.kind).input._schema

    def __call__(self, x: Tensor, *args: Any, lengths: Tensor | None = None) -> tuple[Tensor, ...]:
        self._check_sizes(x, *args)
        if lengths is None:
            return getattr(torch.ops.aten, self.kind).input(x, *args)
        rows, batch_sizes = torch._pack_padded_sequence(x, lengths.cpu(), False)
        rows, *states = getattr(torch, self.kind)(rows, batch_sizes, *args[:-1])
        return torch._pad_packed_sequence(rows, batch_sizes, False, 0.0, x.shape[0])[0], *states

    def _check_sizes(self, x: Tensor, hx: Any, params: list[Tensor], *options: Any) -> None:
        """ATen leaves this to the module, and would read past the end of a tensor."""
        has_biases, layers, _, _, bidirectional, batch_first = options
        states, directions = hx if self.kind == "lstm" else [hx], 1 + bidirectional
        hidden, cell = states[0].shape[-1], states[-1].shape[-1]
        rows = _GATES.get(self.kind, 1) * cell
        others = [(rows, hidden), *[(rows,)] * 2 * has_biases, *[(hidden, cell)] * (hidden != cell)]
        widths = [x.shape[-1], *[hidden * directions] * (layers - 1)]
        shapes = [shape for n in widths for shape in [(rows, n), *others] * directions]
        leading = (layers * directions, x.shape[0 if batch_first else 1])
        if [p.shape for p in params] != shapes or any(s.shape[:-1] != leading for s in states):
            raise RuntimeError(f"The weights or states of a {self.kind} do not fit its input.")


def recurrent_call(args: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """What a program runs for these arguments of `recurrence`: a function and its own."""
    kind, lengths, x, states, *others = args
    own = (x, states if kind == "lstm" else states[0], *others)
    return Recurrence(kind), own, {} if lengths is None else {"lengths": lengths}


@torch.library.custom_op("gnnprune::recurrence", mutates_args=())
def recurrence(
    kind: str,
    lengths: Tensor | None,
    x: Tensor,
    states: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    options = (has_biases, num_layers, dropout, train, bidirectional, batch_first)
    function, args, kwargs = recurrent_call((kind, lengths, x, states, params, *options))
    return list(function(*args, **kwargs))


@recurrence.register_fake
def _shapes(kind: str, lengths: Any, x: Tensor, states: list[Tensor], *args: Any) -> list[Tensor]:
    *_, bidirectional, batch_first = args
    samples = x.shape[0 if batch_first else 1]
    for state in states:
        torch._check(state.shape[1] == samples)
    output = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return [output, *(state.new_empty(state.shape) for state in states)]


def skip_size_checks(stand_in: nn.Module) -> None:
    """torch's recurrent layers turn a packed batch's size into an `int`, only to check it."""
    for module in stand_in.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["check_forward_args"] = lambda *_: None


def rewritten_sequences(
    name: str, args: Any, recur: Callable[..., list[Tensor]] = recurrence
) -> Any:
    """The result of the function `name`, or None if it has nothing to do with sequences. `recur`
    takes the arguments of `recurrence`."""
    if name in RECURRENCES:
        return _recur(recur, name, *args)
    if name == "_pack_padded_sequence":
        return _pack(*args)
    if name == "_pad_packed_sequence" and args[1] in _LENGTHS:
        return _pad(*args)
    if name == "__getitem__" and args[0] in _LENGTHS and type(args[1]) is int and args[1] == 0:
        return _LENGTHS[args[0]][0].shape[0]
    if name == "size" and args[0] in _LENGTHS:
        # It compares this with `total_length`, which no trace can. To ATen, 0 is the longest.
        return 0 if pad_packed_sequence.__code__ in _callers() else None
    return args[0] if name == "numpy" and _are_lengths(args[0]) else None


def listed(tensor: Any, tolist: Callable[[Any], Any] = FakeTensor.tolist) -> Any:
    """In place of a traced tensor's `tolist`, which no function mode sees."""
    return tensor if _are_lengths(tensor) else tolist(tensor)


def _are_lengths(tensor: Tensor) -> bool:
    """Whether it is a vector of integers in a function that packs. Packing once needed its lengths
    as a list or an array, which have no place in a trace."""
    packs = any(pack_padded_sequence.__name__ in code.co_names for code in _callers())
    return packs and tensor.ndim == 1 and not tensor.is_floating_point()


def _callers() -> list[CodeType]:
    """Less the functions of this file."""
    codes = (frame.f_code for frame, _ in walk_stack(sys._getframe()))
    return [code for code in codes if code.co_filename != __file__]


def _recur(recur: Callable[..., list[Tensor]], kind: str, x: Tensor, *args: Any) -> Any:
    lengths = None
    if isinstance(args[2], list | tuple):
        batch_sizes, *others = args
        if batch_sizes not in _LENGTHS:
            return None
        x, lengths, args = _padded(x, batch_sizes), _LENGTHS[batch_sizes][0], (*others, False)
    states = list(args[0]) if kind == "lstm" else [args[0]]
    output, *finals = recur(kind, lengths, x, states, list(args[1]), *args[2:])
    return output if lengths is None else _rows(output, batch_sizes), *finals


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x, lengths = x.transpose(0, 1) if batch_first else x, lengths.to(x.device)
    real = torch.arange(x.shape[0], device=x.device)[:, None] < lengths
    batch_sizes = _until_longest(real.long().sum(1), lengths).cpu()
    _LENGTHS[batch_sizes] = lengths, real
    return _rows(x, batch_sizes), batch_sizes


def _pad(
    rows: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    lengths, real = _LENGTHS[batch_sizes]
    x = _padded(rows, batch_sizes)
    x = x.masked_fill(~real[(..., *[None] * (x.ndim - 2))], value)
    if isinstance(total_length, int) and total_length == 0:
        x = _until_longest(x, lengths)
    elif str(total_length) != str(x.shape[0]):
        x = F.pad(x, (*[0, 0] * (x.ndim - 1), 0, total_length), value=value)
        x = x.index_select(0, torch.arange(total_length, device=x.device))
    return x.transpose(0, 1) if batch_first else x, lengths.cpu()


def _until_longest(x: Tensor, lengths: Tensor) -> Tensor:
    longest = lengths.max().item()
    torch._check(longest > 0)
    return x.index_select(0, torch.arange(longest, device=x.device))


def _rows(x: Tensor, batch_sizes: Tensor) -> Tensor:
    """(T, N, ...) as the packed (steps in all, ...). If only a recurrence or `_pad` reads these,
    it takes `x` instead, and nothing of this stays in the trace."""
    rows = x.flatten(0, 1).index_select(0, _LENGTHS[batch_sizes][1].flatten().nonzero()[:, 0])
    _PADDED[rows] = x, rows._version
    return rows


def _padded(rows: Tensor, batch_sizes: Tensor) -> Tensor:
    """The reverse of `_rows`, with any values at the padding."""
    if rows in _PADDED and _PADDED[rows][1] == rows._version:
        return _PADDED[rows][0]
    real = _LENGTHS[batch_sizes][1]
    places = real.flatten().long().cumsum(0) - 1
    return rows.index_select(0, places).unflatten(0, real.shape)
