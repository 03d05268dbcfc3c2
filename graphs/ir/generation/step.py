"""Writing the step, and any encoder, from the operators and tensors of the whole program.

The stream runs on the S new tokens alone, and attention reads the cache for the others. Values that
follow from positions are made for all T tokens so far, and the stream takes its rows of them.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_structure

from graphs.ir.generation import operators
from graphs.ir.generation.flow import BATCH, TOKENS, Flow, NoCache
from graphs.ir.generation.patterns import Attention, attention_at, norm_at, rotary_at, unrepeated
from graphs.ir.generation.rows import of_rows
from graphs.ir.program import Op, Program, Ref, substitute
from graphs.ir.signature import Signature
from mlbase.batches import Batch

IDS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"
HIDDEN, SOURCE_MASK = "encoder_hidden_states", "encoder_attention_mask"
PAST, PRESENT = "past_key_values", "present"
_KINDS = ("key", "value")
_NEW, _OLD = 3, 4
_SIZE = torch.ops.aten.sym_size.int


@dataclass(frozen=True)
class CacheShape:
    """Every layer keeps keys and values (N, heads, T, width)."""

    heads: int
    width: int


def encoder_of(flow: Flow) -> Program:
    """It takes the source under the model's own keywords, and gives `last_hidden_state`."""
    program, first = flow.program, next(x for x in flow.inputs.values() if x in flow.source)
    ops = [
        replace(op, args=(Ref(first), 0)) if _is_size(flow, op, BATCH) else op for op in program.ops
    ]
    encoder = _giving(program, ops, {"last_hidden_state": Ref(hidden_of(flow))})
    names = {key: x for key, x in flow.inputs.items() if encoder.users[x]}
    places = {key: program.inputs.index(x) for key, x in names.items()}
    example = {key: program.signature.example.inputs[place] for key, place in places.items()}
    free = tuple(program.signature.free_axes[place] for place in places.values())
    signature = Signature(Batch((), example), free)
    return replace(encoder, inputs=tuple(names.values()), signature=signature)


def hidden_of(flow: Flow) -> str:
    """A value (N, L, D) through which all that the decoder reads of the source has passed."""
    program, found = flow.program, []
    reads = (x for op in program.ops if op.name in flow.stream for x in op.reads)
    pending = flow.source.intersection(reads)
    for op in reversed(program.ops):
        if op.name in pending:
            if len(pending) == 1 and len(flow.shapes.get(op.name, ())) == 3:
                found += [op.name] * (op.kind != "quantize")
            pending = pending - {op.name} | flow.source.intersection(op.reads)
    if not found:
        raise NoCache("its decoder does not read the source through one tensor")
    return next((name for name in found if name in program.output_names), found[0])


def _is_size(flow: Flow, op: Op, size: tuple[int, int]) -> bool:
    return op.kind == "sym_size" and flow.is_size(op.name) and flow.numbers[op.name] == size


def _giving(program: Program, ops: Sequence[Op], outputs: Mapping[str, Ref]) -> Program:
    structure = tree_structure(dict.fromkeys(outputs, 0))
    return replace(program, outputs=tuple(outputs.values()), output_structure=structure).with_ops(
        ops
    )


class StepWriter:
    """The step has the inputs and outputs that Optimum names. It computes the source's keys and
    values at every call, and gives them as outputs, so that its file can skip that."""

    def __init__(self, flow: Flow, cache: CacheShape) -> None:
        self._flow, self._cache = flow, cache
        self._ops: dict[str, Op] = {}
        self._added: dict[str, str] = {}
        self._examples = dict(flow.program.examples)
        self._own: list[list[Ref]] = []
        self._cross: list[list[Ref]] = []
        self._hidden = hidden_of(flow) if flow.has_encoder else None
        self._masked = flow.program.following([flow.decoders(MASK)])
        self._renamed = {flow.decoders(IDS): IDS, self._hidden: HIDDEN}
        if flow.has_encoder:
            self._renamed[flow.inputs.get(MASK)] = SOURCE_MASK

    def write(self, logits: Ref) -> Program:
        flow = self._flow
        self._write_sizes()
        for op in flow.program.ops:
            if op.name != self._hidden:
                self._write(op)
        while len(self._own) < max(1, len(self._cross)):
            grown = (self._add("grown", operators.grown, x, self._new) for x in self._past)
            self._own.append(list(grown))
        outputs, side = {"logits": logits}, ".decoder" * flow.has_encoder
        for layer, own in enumerate(self._own):
            outputs |= {f"{PRESENT}.{layer}{side}.{k}": x for k, x in zip(_KINDS, own, strict=True)}
            for kind, x in (
                zip(_KINDS, self._cross[layer], strict=True) if self._cross[layer:] else ()
            ):
                outputs[f"{PRESENT}.{layer}.encoder.{kind}"] = x
        step = _giving(flow.program, list(self._ops.values()), outputs)
        example = self._example(step, [name for name in outputs if f"{side}." in name])
        if lost := set(flow.program.inputs) & {x for op in step.ops for x in op.reads}:
            keyword = next(key for key, x in flow.inputs.items() if x in lost)
            raise NoCache(f"its decoder needs {keyword}, which no loader gives it")
        free = tuple((0, 2 if x.ndim == 4 else 1) for x in example.values())
        signature = Signature(Batch((), example), free)
        examples = self._examples | {name: x.to("meta") for name, x in example.items()}
        return replace(step, inputs=tuple(example), signature=signature, examples=examples)

    def _example(self, step: Program, presents: Sequence[str]) -> dict[str, Tensor]:
        example = {IDS: torch.ones(2, _NEW, dtype=torch.long)}
        if self._hidden:
            _, (length, _), (width, _) = self._flow.shapes[self._hidden]
            example[HIDDEN] = torch.ones(2, length, width)
            if step.users[SOURCE_MASK]:
                example[SOURCE_MASK] = torch.ones(2, length, dtype=torch.long)
        else:
            example[MASK] = torch.ones(2, _OLD + _NEW, dtype=torch.long)
            example[POSITIONS] = torch.arange(_OLD, _OLD + _NEW).repeat(2, 1)
        shape = (2, self._cache.heads, _OLD, self._cache.width)
        return example | {name.replace(PRESENT, PAST): torch.ones(shape) for name in presents}

    def _add(self, name: str, target: Callable[..., Any], *args: Any) -> Ref:
        """Once for the same arguments, so that the layers share what they can."""
        own = self._added.setdefault(f"{name}{args}", f"step:{name}:{len(self._added)}")
        return Ref(self._put(Op(own, "step", target, args)))

    def _put(self, op: Op) -> str:
        self._ops.setdefault(op.name, op)
        return op.name

    @property
    def _past(self) -> tuple[Ref, ...]:
        side = ".decoder" * self._flow.has_encoder
        return tuple(Ref(f"{PAST}.{len(self._own)}{side}.{kind}") for kind in _KINDS)

    def _write_sizes(self) -> None:
        flow, ids = self._flow, Ref(IDS)
        self._batch, self._new = (self._add("size", _SIZE, ids, axis) for axis in (0, 1))
        if flow.has_encoder:
            old = self._add("size", _SIZE, self._past[0], 2)
            self._total = self._add("total", operator.add, old, self._new)
        else:
            # A loader may give a cache with room for tokens to come.
            self._total = self._add("size", _SIZE, Ref(MASK), 1)
        every = self._add("every", _every_place, ids, self._total)
        self._places = self._add("places", _last_places, ids, self._total)
        self._renamed[flow.decoders(POSITIONS)] = every.name
        ones = self._add("ones", torch.ones_like, every).name
        self._renamed[flow.decoders(MASK)] = ones if flow.has_encoder else MASK

    def _write(self, op: Op) -> None:
        flow = self._flow
        if flow.is_size(op.name):
            self._write_size(op)
        elif op.name not in flow.stream:
            self._put(self._with(op, self._whole))
        elif attention := attention_at(flow, op):
            self._write_attention(op, attention)
        elif not flow.has_encoder and (rotary := rotary_at(flow, op)):
            tables = (self._add("halves", operators.first_halves, x) for x in rotary[1:])
            args = (rotary[0], *tables, Ref(POSITIONS))
            self._put(Op(op.name, "step", operators.rotate, args, layer=op.layer))
        elif norm := norm_at(flow, op):
            self._put(Op(op.name, "step", operators.root_mean_square_norm, norm, layer=op.layer))
        else:
            self._put(self._with(op, self._for_the_stream))

    def _write_size(self, op: Op) -> None:
        """It keeps its name for the stream. Positional values read `name:whole`."""
        size, whole = self._flow.numbers[op.name], f"{op.name}:whole"
        known: dict[Any, Any] = {BATCH: self._batch, TOKENS: self._new, (size[0],) * 2: size[0]}
        if self._hidden:
            length = self._flow.shapes[self._hidden][1]
            known.setdefault(length, self._add("size", _SIZE, Ref(HIDDEN), 1))
        if op.kind == "sym_size" and size in known:
            self._put(Op(op.name, "step", _same, (known[size],)))
            self._put(Op(whole, "step", _same, (self._total if size == TOKENS else known[size],)))
        else:
            self._put(self._with(op, self._for_the_stream))
            self._put(replace(self._with(op, self._whole), name=whole))

    def _write_attention(self, op: Op, attention: Attention) -> None:
        flow, (heads, width) = self._flow, (self._cache.heads, self._cache.width)
        pair, is_own = [attention.key, attention.value], attention.key.name in flow.stream
        # Optimum gives an encoder-decoder a cache for each head of queries.
        pair = pair if flow.has_encoder else [unrepeated(flow, x) for x in pair]
        (queries, _), keys, values = flow.shapes[op.name][1], *(flow.shapes[x.name] for x in pair)
        if keys[1][0] > heads or max(keys[3][0], values[3][0]) > width:
            raise NoCache(f"the {op} has other heads than the config states")
        all_queries = queries // keys[1][0] * heads
        query = self._add("padded", operators.padded_heads, attention.query, all_queries, width)
        pair = [self._add("padded", operators.padded_heads, x, heads, width) for x in pair]
        args = (query, *pair, self._bias(attention, all_queries), attention.scale)
        if is_own:
            results = self._add("own", operators.attend_with_past, *args, self._past, self._places)
            output, *present = (self._add("item", operator.getitem, results, i) for i in range(3))
            self._own.append(present)
        else:
            output = self._add("cross", operators.attend, *args)
            self._cross.append(pair)
        self._put(
            Op(op.name, "step", _first_heads, (output, queries, values[3][0]), layer=op.layer)
        )

    def _bias(self, attention: Attention, heads: int) -> Ref | None:
        flow, biases = self._flow, []
        for bias in attention.biases:
            if bias.name in flow.stream:
                raise NoCache("the mask of its attention depends on the tokens")
            axis = len(flow.shapes[bias.name]) - 2
            is_by_query = axis in flow.token_axes(bias.name)
            biases.append(self._rows(bias, axis, False) if is_by_query else self._whole(bias))
        if not (flow.has_encoder or flow.decoders(MASK)):
            biases.append(self._add("padding", _key_padding, Ref(MASK)))
        return self._add("bias", _summed_biases, biases, heads) if biases else None

    def _with(self, op: Op, change: Callable[[Ref], Any]) -> Op:
        args, kwargs = substitute((op.args, dict(op.kwargs)), change)
        return replace(op, args=args, kwargs=dict(kwargs))

    def _whole(self, value: Ref) -> Ref:
        if self._flow.is_size(value.name):
            return Ref(f"{value.name}:whole")
        return Ref(self._renamed.get(value.name, value.name))

    def _for_the_stream(self, value: Ref) -> Ref:
        flow = self._flow
        if flow.is_size(value.name):
            return value
        if flow.is_positional(value.name) and self._counts_rows(value):
            return self._of_new_tokens(value)
        if not (flow.is_positional(value.name) and (axes := flow.token_axes(value.name))):
            return self._whole(value)
        return self._rows(value, axes[0], not flow.has_encoder and value.name not in self._masked)

    def _counts_rows(self, value: Ref) -> bool:
        """Whether it has an axis such as that of all samples' tokens, which experts index."""
        sizes = self._flow.shapes.get(value.name, ())
        return any(few < many and (few, many) not in (BATCH, TOKENS) for few, many in sizes)

    def _of_new_tokens(self, value: Ref) -> Ref:
        flow, op = self._flow, self._flow.program.producer(value.name)
        if not (op and flow.is_positional(value.name)) or flow.is_size(value.name):
            return value
        return Ref(self._put(replace(self._with(op, self._of_new_tokens), name=f"{op.name}:new")))

    def _rows(self, value: Ref, axis: int, by_position: bool) -> Ref:
        """In a padded batch, a token's position is not its place. What follows from the mask has
        allowed for that itself."""
        flow, name = self._flow, f"{value.name}:{'positions' if by_position else 'places'}:{axis}"
        if name in self._ops:
            return Ref(name)
        op = flow.program.producer(value.name)
        # Each sample's positions need axis 0 to be the samples'.
        if op and not (by_position and (op.kind in ("unsqueeze", "expand", "permute") or not axis)):
            op = of_rows(flow, op, axis, lambda x, own: self._rows(x, own, by_position))
        else:
            op = None
        if op:
            op = replace(self._with(op, self._whole), name=name)
        elif by_position:
            op = Op(
                name, "step", operators.at_positions, (self._whole(value), axis, Ref(POSITIONS))
            )
        else:
            op = Op(name, "step", torch.index_select, (self._whole(value), axis, self._places))
        self._examples[name] = self._examples.get(value.name)
        return Ref(self._put(op))


def _same(size: int) -> int:
    return size


def _every_place(ids: Tensor, total: int) -> Tensor:
    return torch.arange(total, device=ids.device).expand(ids.shape[0], -1)


def _last_places(ids: Tensor, total: int) -> Tensor:
    return torch.arange(ids.shape[1], device=ids.device) + (total - ids.shape[1])


def _key_padding(mask: Tensor) -> Tensor:
    return mask[:, None, None] != 0


def _summed_biases(biases: Sequence[Tensor], heads: int) -> Tensor:
    first, *others = map(operators.as_bias, biases)
    bias = sum(others, first)
    bias = bias[(None,) * (4 - bias.ndim)]
    return bias if bias.shape[1] == 1 else operators.padded_heads(bias, heads, bias.shape[3])


def _first_heads(x: Tensor, heads: int, width: int) -> Tensor:
    return x if (x.shape[1], x.shape[3]) == (heads, width) else x[:, :heads, :, :width]
