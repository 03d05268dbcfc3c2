"""Which bits each layer gets, and how its weights are rounded."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

from torch import Tensor, nn

from mlbase.errors import InputError
from quant.network.grids import ACCUMULATOR_BITS, ACTIVATION_BITS, quantize_weight

BIT_KEYS = {"bits_activations": "activations", "bits_weights": "weights", "bits_bias": "bias"}


@dataclass(frozen=True)
class QBits:
    """The widths of a layer's input, weights and bias. None leaves that tensor in float."""

    activations: int | None = ACTIVATION_BITS
    weights: int | None = 8
    bias: int | None = ACCUMULATOR_BITS

    def __post_init__(self) -> None:
        for key, name in BIT_KEYS.items():
            bits, most = getattr(self, name), ACCUMULATOR_BITS if name == "bias" else 8
            if bits is not None and not (type(bits) is int and 2 <= bits <= most):
                raise InputError(
                    f"{key} is a whole number from 2 to {most}, or none: not {bits!r}."
                )

    @property
    def any(self) -> bool:
        return any((self.activations, self.weights, self.bias))


@dataclass(frozen=True)
class LayerQuantizer:
    """How one layer is quantized. A subclass may round its weights in its own way.

    Reconstruction chooses codes and per-channel scales itself, so it is skipped for such a
    subclass, and without `per_channel`.
    """

    bits: QBits
    per_channel: bool = True
    reconstruct: bool = True
    full_range: bool = False

    def code_bits(self, bits: int) -> int:
        """The width that the codes fill. On x86 without VNNI, the sum of two products saturates
        at 16 bits. So without `full_range`, 8-bit weights stay from -64 to 63."""
        return bits if self.full_range or self._rounds_its_own_way else min(bits, 7)

    def round_weight(self, weight: Tensor, bits: int, axis: int) -> tuple[Tensor, Tensor]:
        """int8 codes of the weight's shape within `bits`, and a scale per index of `axis`."""
        return quantize_weight(weight, self.code_bits(bits), axis, self.per_channel)

    @property
    def is_plain(self) -> bool:
        """Whether it leaves the choice of scales and codes to us."""
        return self.per_channel and not self._rounds_its_own_way

    @property
    def reconstructs(self) -> bool:
        return self.reconstruct and self.is_plain

    @property
    def _rounds_its_own_way(self) -> bool:
        return type(self).round_weight is not LayerQuantizer.round_weight


Factory = Callable[..., LayerQuantizer]
"""Called with the layer, its name, its `QBits`, and an override's extra arguments as keywords."""


def default_factory(
    layer: nn.Module,
    name: str,
    bits: QBits,
    *,
    per_channel: bool = True,
    reconstruct: bool = True,
    full_range: bool = False,
) -> LayerQuantizer:
    if not all(isinstance(switch, bool) for switch in (per_channel, reconstruct, full_range)):
        raise InputError(f"{name}: per_channel, reconstruct and full_range are true or false.")
    return LayerQuantizer(bits, per_channel, reconstruct, full_range)


class Quantizer:
    """Default bits, ordered overrides by regular expression, and a factory per layer type.

    An override maps `bits_activations`, `bits_weights` and `bits_bias` to a width or None, and
    any other key to an argument for the factory. The first pattern that matches a layer's whole
    name, less any `module.` prefix, applies. `factories` is searched along the layer's classes.

    Widths that are not given are those of `QBits`, and a layer that they harm may keep more.
    """

    def __init__(
        self,
        bits_activations: int | EllipsisType | None = ...,
        bits_weights: int | EllipsisType | None = ...,
        bits_bias: int | EllipsisType | None = ...,
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        given = zip(BIT_KEYS, (bits_activations, bits_weights, bits_bias), strict=True)
        self.stated = {key: bits for key, bits in given if bits is not ...}
        self.default = QBits(**{BIT_KEYS[key]: bits for key, bits in self.stated.items()})
        self.factories: dict[type[nn.Module], Factory] = {nn.Module: default_factory}
        self.overrides = dict(overrides or {})
        for pattern, override in self.overrides.items():
            try:
                re.compile(pattern)
            except (re.error, TypeError) as error:
                raise InputError(f"The override {pattern!r} is not a regex: {error}") from error
            if not isinstance(override, Mapping):
                raise InputError(f"The override '{pattern}' must map keys such as bits_weights.")
            if override.keys() - BIT_KEYS and not self._bits(override).any:
                raise InputError(
                    f"The override '{pattern}' has arguments, but no bits to use them."
                )
            self._bits(override)

    def override_for(self, name: str) -> Mapping[str, Any]:
        return next((o for p, o in self.overrides.items() if _matches(p, name)), {})

    def for_layer(self, layer: nn.Module, name: str) -> LayerQuantizer:
        override = self.override_for(name)
        bits = self._bits(override)
        if not bits.any:
            return LayerQuantizer(bits)
        factory = next(
            self.factories[kind] for kind in type(layer).__mro__ if kind in self.factories
        )
        extra = {key: value for key, value in override.items() if key not in BIT_KEYS}
        try:
            inspect.signature(factory).bind(layer, name, bits, **extra)
        except TypeError as error:
            raise UnknownArgument(f"The override for {name}: its factory {error}.") from None
        made = factory(layer, name, bits, **extra)
        if not isinstance(made, LayerQuantizer):
            raise InputError(f"The factory for {name} must return a LayerQuantizer.")
        return made

    def check_all_used(self, names: list[str], *, is_cut: bool = False) -> None:
        """A network that `is_cut` may have lost the layers that a pattern was written for."""
        for pattern in self.overrides:
            if not any(_matches(pattern, name) for name in names):
                some = ", ".join(names[:4])
                message = f"The override '{pattern}' matches no layer's whole name, such as {some}."
                if not is_cut:
                    raise InputError(message)
                warnings.warn(f"{message} The cut may have removed it.", stacklevel=2)

    def _bits(self, override: Mapping[str, Any]) -> QBits:
        changed = {name: override[key] for key, name in BIT_KEYS.items() if key in override}
        return replace(self.default, **changed)


class UnknownArgument(TypeError, InputError):
    """An override has a key that is neither a width nor an argument of the layer's factory."""


def _matches(pattern: str, name: str) -> bool:
    return any(re.fullmatch(pattern, n) for n in (name, re.sub(r"^(module\.)+", "", name)))
