"""Removing a residual branch from a user's own class, whose `forward` stays as it is.

The branch's layers become stubs. They return an `Absent`, which passes through whatever the rest
of the branch does to it, and vanishes when it is added to a tensor.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from mlbase.batches import tensors_in

Stubs = Mapping[str, int | None]
"""By module name: the length of the tuple that it returned, or None for one value."""

_SLOT_NAMES = ("layer_idx", "layer_id", "cache_slot")


class Absent:
    """Stands for the zeros that a removed branch gives, at no cost and with no shape.

    It remembers the tensor that entered the branch, for the stubs further along.
    """

    def __init__(self, entered: Tensor | None = None) -> None:
        self._entered = entered

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, others = func.__name__.strip("_"), tensors_in(args[:2])
        if name not in ("add", "radd", "iadd") or not others:
            return cls(_entered(args))
        in_place = func.__name__ in ("add_", "__iadd__")
        return others[0] if in_place else cls() + others[0]

    def add(self, other: object) -> Any:
        # A sum is a new tensor, which the caller may overwrite.
        return other.clone() if isinstance(other, Tensor) else self

    def _stay(self, *args: object, **kwargs: object) -> "Absent":
        return self

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __iter__(self) -> NoReturn:
        raise TypeError("a removed branch has no values to iterate over")

    __add__ = __radd__ = add_ = add
    __call__ = __getitem__ = __mul__ = __rmul__ = __truediv__ = __sub__ = __neg__ = _stay


class Stub(nn.Module):
    """Takes the place of a layer in a removed residual branch.

    `cache_slot` is that layer's place in a key-value cache, if it had one.
    """

    cache_slot: int | None = None

    def __init__(self, returns: int | None = None, cache_slot: int | None = None) -> None:
        super().__init__()
        self.returns, self.cache_slot = returns, cache_slot

    def forward(self, *args: object, **kwargs: object) -> Absent | tuple[Absent, ...]:
        given = (*args, *kwargs.values())
        entered = _entered(given)
        if self.cache_slot is not None and entered is not None:
            _count_tokens(given, entered, self.cache_slot)
        return Absent(entered) if self.returns is None else (Absent(entered),) * self.returns


def _entered(arguments: Sequence[object]) -> Tensor | None:
    first = next((x for x in arguments if isinstance(x, Tensor | Absent)), None)
    return first._entered if isinstance(first, Absent) else first


def _count_tokens(arguments: Sequence[Any], states: Tensor, slot: int) -> None:
    """Cache one zero for each token in `states` (N, T, C).

    A language model reads its positions and its masks' sizes from the length of one slot, usually
    the first. An empty slot would make every generated token the first of its text.
    """
    cache = next((x for x in arguments if hasattr(type(x), "get_seq_length")), None)
    if cache is None:
        return
    if hasattr(cache, "self_attention_cache"):
        # Cross-attention has the same number. It takes a second sequence, and counts nothing.
        if any(isinstance(x, Tensor) and x.ndim == 3 and x is not states for x in arguments):
            return
        cache = cache.self_attention_cache
    # The slot of a recurrent layer holds a state, which has no length.
    if all(hasattr(layer, "keys") for layer in cache.layers[slot : slot + 1]):
        zeros = states.new_zeros(states.shape[0], 1, states.shape[1], 1)
        cache.update(zeros, zeros, slot)


def _cache_slot(module: nn.Module) -> int | None:
    numbers = (vars(part).get(name) for part in module.modules() for name in _SLOT_NAMES)
    return next((number for number in numbers if isinstance(number, int)), None)


def put_stubs(model: nn.Module, stubs: Stubs) -> nn.Module:
    """In place."""
    for name, returns in stubs.items():
        old = model.get_submodule(name)
        model.set_submodule(name, Stub(returns, _cache_slot(old)).train(old.training))
    return model


def stubs_in(model: nn.Module) -> Stubs:
    return {name: part.returns for name, part in model.named_modules() if isinstance(part, Stub)}
