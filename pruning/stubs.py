"""Removing a residual branch from a user's own class, whose `forward` stays as it is.

The branch's layers become stubs. They return an `Absent`, which passes through whatever the rest
of the branch does to it, and vanishes when it is added to a tensor.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor, nn

from trainloop import tensors_in

Stubs = Mapping[str, int | None]
"""By module name: the length of the tuple that it returned, or None for one value."""


class Absent:
    """Stands for the zeros that a removed branch gives, at no cost and with no shape."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, others = func.__name__.strip("_"), tensors_in(args[:2])
        if name not in ("add", "radd", "iadd") or not others:
            return cls()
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
    """Takes the place of a layer in a removed residual branch."""

    def __init__(self, returns: int | None = None) -> None:
        super().__init__()
        self.returns = returns

    def forward(self, *args: object, **kwargs: object) -> Absent | tuple[Absent, ...]:
        return Absent() if self.returns is None else (Absent(),) * self.returns


def put_stubs(model: nn.Module, stubs: Stubs) -> nn.Module:
    """In place."""
    for name, returns in stubs.items():
        model.set_submodule(name, Stub(returns).train(model.get_submodule(name).training))
    return model


def stubs_in(model: nn.Module) -> Stubs:
    return {name: part.returns for name, part in model.named_modules() if isinstance(part, Stub)}
