"""A `Program` as JSON, less its tensors. Reading one runs no code that the file names."""

import math
import re
import sys
import warnings
from collections import OrderedDict, namedtuple
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_structure

from gnnprune.results.operators import name_of, operator_named
from graphs.ir.program import Op, Program, Ref, names_in
from graphs.ir.signature import Signature
from mlbase.errors import InputError

_CONSTANTS: dict[str, Any] = {
    **{str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype | torch.memory_format)},
    **{str(x): x for x in (torch.strided, math.inf, -math.inf, math.nan)},
}
_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, dict, OrderedDict)}
_STOCK_OUTPUTS = re.compile(r"transformers\.(modeling_outputs|models\.\w+\.modeling_\w+)")


class NotStorable(Exception):
    """The program holds something that no file may name. The message says what."""


def describe_program(program: Program) -> dict[str, Any]:
    """The shape of each stored tensor is among the `values`. Its numbers are the caller's."""
    values = (*program.inputs, *(name for op in program.ops for name in (*op.reads, op.name)))
    return {
        "inputs": program.inputs,
        "ops": [_describe_op(op) for op in program.ops],
        "outputs": _describe(program.outputs),
        "structure": _describe_structure(program.output_structure),
        "values": {
            x: _describe(program.examples[x]) for x in (*values, *names_in(program.outputs))
        },
    }


def rebuild_program(described: Mapping[str, Any], signature: Signature) -> Program:
    """Its tensors are on the meta device."""
    ops, inputs = tuple(map(_rebuild_op, described["ops"])), tuple(described["inputs"])
    examples = {name: _rebuild(value) for name, value in described["values"].items()}
    computed = {op.name for op in ops}
    tensors = {
        name: x for name, x in examples.items() if name not in computed and name not in inputs
    }
    outputs, structure = _rebuild(described["outputs"]), _rebuild_structure(described["structure"])
    program = Program(ops, tensors, inputs, tuple(outputs), structure, examples, signature)
    known = {*inputs, *tensors}
    for op in ops:
        if op.name in known or op.name not in examples or not known.issuperset(op.reads):
            raise ValueError(f"{op.name} is out of place")
        known.add(op.name)
    if len(inputs) != len(signature.example.inputs):
        raise ValueError("the program's inputs are not the network's")
    if len(outputs) != structure.num_leaves or not known >= program.output_names:
        raise ValueError("the program's outputs are not those of its operators")
    return program


def _describe_op(op: Op) -> dict[str, Any]:
    if (name := name_of(op.target)) is None:
        raise NotStorable(f"it calls {op.target}")
    kwargs = {key: _describe(value) for key, value in op.kwargs.items()}
    described = {"name": op.name, "layer": op.layer, "operator": name, "args": _describe(op.args)}
    return described | ({"kwargs": kwargs} if kwargs else {})


def _rebuild_op(described: Mapping[str, Any]) -> Op:
    name, operator = described["name"], described["operator"]
    if (target := operator_named(operator)) is None:
        raise InputError(
            f"The saved program calls '{operator}', which no file may. It is not loaded."
        )
    args = tuple(_rebuild(described["args"]))
    kwargs = {key: _rebuild(value) for key, value in described.get("kwargs", {}).items()}
    if (schema := getattr(target, "_schema", None)) and len(args) != sum(
        not item.kwarg_only for item in schema.arguments
    ):
        raise ValueError(f"{name} has other arguments than {operator} takes")
    return Op(name, operator.partition(".")[0], target, args, kwargs, str(described["layer"]))


def _describe(value: Any) -> Any:
    """An argument, or the example of a value."""
    if isinstance(value, Ref):
        return {"ref": value.name}
    if isinstance(value, tuple | list):
        return [_describe(item) for item in value]
    if isinstance(value, Tensor) and value.is_meta:
        return {"shape": list(value.shape), "dtype": str(value.dtype)}
    if isinstance(value, torch.device):
        return {"device": None}
    if not isinstance(value, str) and str(value) in _CONSTANTS:
        return {"constant": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise NotStorable(f"it holds a {type(value).__name__}")


def _rebuild(described: Any) -> Any:
    match described:
        case list():
            return [_rebuild(item) for item in described]
        case {"ref": str(name)}:
            return Ref(name)
        case {"shape": shape, "dtype": dtype}:
            return torch.empty(shape, dtype=_CONSTANTS[dtype], device="meta")
        case {"device": _}:
            # The runner puts its own in the place of any.
            return torch.device("cpu")
        case {"constant": name}:
            return _CONSTANTS[name]
        case dict():
            raise ValueError(f"{described} is no argument")
    return described


def _describe_structure(structure: TreeSpec) -> Any:
    """torch's own format would import modules, and call constructors, by the file's word."""
    if structure.is_leaf():
        return None
    kind, keys = structure.type, structure.context
    described = {"items": [_describe_structure(item) for item in structure.children()]}
    if kind in _CONTAINERS.values() and all(type(key) in (str, int) for key in keys or ()):
        return {"container": kind.__name__, "keys": keys, **described}
    if kind is namedtuple:
        kind, keys = keys, list(keys._fields)
    if not (_is_named_tuple(kind, keys) or _is_stock_output(kind, keys)):
        raise NotStorable(f"it returns a {kind.__name__}")
    return {"module": kind.__module__, "class": kind.__name__, "keys": keys, **described}


def _rebuild_structure(described: Mapping[str, Any] | None) -> TreeSpec:
    if described is None:
        return tree_structure(0)
    items, keys = [_rebuild_structure(item) for item in described["items"]], described["keys"]
    kind = _CONTAINERS[described["container"]] if "container" in described else None
    if kind not in (tuple, list) and len(set(keys)) != len(items):
        raise ValueError("an output has other keys than items")
    if kind:
        return TreeSpec(kind, keys, items)
    module, name = described["module"], described["class"]
    if is_stock := _STOCK_OUTPUTS.fullmatch(module):
        with suppress(ImportError):
            import_module(module)
    # Not `getattr`, with which a module may import others.
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if _is_stock_output(found, keys):
        return TreeSpec(found, keys, items)
    if is_stock:
        message = f"transformers has no {name} here, so the outputs come as a named tuple."
        warnings.warn(message, stacklevel=2)
    record = found if _is_named_tuple(found, keys) else namedtuple(name, keys)
    return TreeSpec(namedtuple, record, items)


def _is_named_tuple(kind: Any, keys: Any) -> bool:
    """A subclass of one may have a constructor of its own."""
    is_direct = type(kind) is type and kind.__bases__ == (tuple,)
    maker = getattr(kind.__new__, "__globals__", {}).get("__name__") if is_direct else None
    return is_direct and maker == f"namedtuple_{kind.__name__}" and list(kind._fields) == keys


def _is_stock_output(kind: Any, keys: Any) -> bool:
    """Whether it is one of the dataclasses in which `transformers` returns outputs."""
    if not (isinstance(kind, type) and _STOCK_OUTPUTS.fullmatch(kind.__module__)):
        return False
    base = import_module("transformers.utils").ModelOutput
    return issubclass(kind, base) and {field.name for field in fields(kind)} >= set(keys)
