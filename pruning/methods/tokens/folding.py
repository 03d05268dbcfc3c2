"""Folding tokens between the blocks of a user's transformer, whose code stays as it is.

After a fold, a token stands for several. Their number, its size, travels between the blocks as one
more channel, so nothing is kept between calls. Attention adds the log of a key's size to its
scores, which is what so many equal keys would give (Bolya et al., Token Merging, 2023).
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)
# So that of two tokens with perfect twins, the one that is read less goes first.
_LEAST_UNLIKENESS, _TIE = 1e-3, 1e-6


@dataclass(frozen=True)
class BlockRole:
    """What a block does about folding. Its tokens lie along `axis`, and the first `fixed` of them
    never fold. Of the others, it `keeps` the fraction (numerator, denominator).

    Its input `has_sizes` if an earlier block folded. The last block hands none on. If the network
    is `pooled`, and so reads every token, that block repeats each by its size, to so many in all.
    """

    axis: int
    fixed: int
    pooled: int
    has_sizes: bool
    keeps: tuple[int, int] | None = None
    is_last: bool = False


@dataclass(frozen=True, eq=False)
class _Forward:
    """Stands in for the `block`'s own forward, so that every tensor keeps its name."""

    block: nn.Module
    role: BlockRole

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        role = self.role
        sizes = x[..., -1].movedim(role.axis, 1) if role.has_sizes else None
        x = x[..., :-1] if role.has_sizes else x
        readers = (slice(None) if role.pooled else slice(1)) if role.keeps else None
        with _Attention(x.shape[1 - role.axis], x.shape[role.axis], sizes, readers) as attention:
            output = type(self.block).forward(self.block, x, *args, **kwargs)
        x = (output if isinstance(output, Tensor) else output[0]).movedim(role.axis, 1)
        sizes = torch.ones_like(x[..., 0]) if sizes is None else sizes
        body, counts = x[:, role.fixed :], sizes[:, role.fixed :]
        if role.keeps:
            need = attention.received[:, role.fixed :]
            body, counts = fold(body, counts, need, body.shape[1] * role.keeps[0] // role.keeps[1])
            sizes = torch.cat([sizes[:, : role.fixed], counts], 1)
        elif role.is_last and role.pooled:
            body = unfold(body, counts, role.pooled)
        if role.keeps or (role.is_last and role.pooled):
            x = torch.cat([x[:, : role.fixed], body], 1)
        x = (x if role.is_last else torch.cat([x, sizes[..., None]], -1)).movedim(1, role.axis)
        return x if isinstance(output, Tensor) else (x, *output[1:])


def fold(x: Tensor, sizes: Tensor, attention: Tensor, keep: int) -> tuple[Tensor, Tensor]:
    """Tokens (N, T, C) of these `sizes` (N, T) become `keep` means of them, with their sizes.

    A token's need is the `attention` (N, T) that it gets, times one minus its likeness to the
    nearest token that gets more. Likeness is the cosine of the centred tokens. The most needed
    stay, and each other joins the one of those that is most like it.
    """
    keys = F.normalize((x - x.mean(1, keepdim=True)).detach(), dim=-1)
    likeness, places = keys @ keys.mT, torch.arange(x.shape[1], device=x.device)
    # Of equal tokens, one has to count as the louder.
    attention = attention * (1 - _TIE * places)
    is_louder = attention[:, None, :] > attention[:, :, None]
    need = attention * (1 + _LEAST_UNLIKENESS - likeness.where(is_louder, -1).amax(-1))
    kept = need.topk(keep).indices[..., None]
    near = likeness.gather(1, kept.expand(-1, -1, x.shape[1])).masked_fill(kept == places, 2)
    joins = (near.argmax(1)[:, None] == places[:keep, None]).to(x.dtype) * sizes[:, None]
    totals = joins.sum(-1)
    return joins @ x / totals[..., None], totals


def unfold(x: Tensor, sizes: Tensor, count: int) -> Tensor:
    """(N, count, C): each of the tokens (N, T, C), as often as its share of the `sizes` (N, T)."""
    ends = sizes.float().cumsum(1)
    middles = (torch.arange(count, device=x.device) + 0.5) / count * ends[:, -1:]
    sources = (middles[..., None] > ends[:, None, :-1]).long().sum(-1, keepdim=True)
    return x.gather(1, sources.expand(-1, -1, x.shape[-1]))


class _Attention(TorchFunctionMode):
    """Within it, self-attention over these `tokens` allows for their `sizes` (N, T). `received`
    (N, T) is then the mean weight that each got from the `readers`, over all heads.

    It takes any mask's place: the network was found to treat all its tokens alike.
    """

    def __init__(
        self, samples: int, tokens: int, sizes: Tensor | None, readers: slice | None
    ) -> None:
        super().__init__()
        self._samples, self._tokens, self._readers = samples, tokens, readers
        self._bias = None if sizes is None else sizes.log()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return self._fused(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            return self._multi_head(_MULTI_HEAD.bind(*args, **kwargs).arguments)
        is_softmax = getattr(func, "__name__", "") == "softmax" and args[0].ndim > 2
        if is_softmax and args[0].shape[-2:] == (self._tokens, self._tokens):
            weights = func(self._biased(args[0]), *args[1:], **kwargs)
            if self._readers:
                self._hear(weights[..., self._readers, :])
            return weights
        return func(*args, **kwargs)

    def _fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        *args: Any,
        **kw: Any,
    ) -> Tensor:
        if self._readers:
            scores = query[..., self._readers, :].detach() @ key.detach().mT
            scale = kw.get("scale") or query.shape[-1] ** -0.5
            self._hear(self._biased(scale * scores).softmax(-1))
        bias = None if self._bias is None else self._by_head(query).to(query.dtype)
        return F.scaled_dot_product_attention(query, key, value, bias, *args, **kw)

    def _multi_head(self, given: dict[str, Any]) -> Any:
        given |= {"key_padding_mask": self._bias, "attn_mask": None}
        if self._readers:
            given |= {"need_weights": True, "average_attn_weights": True}
        output, weights = F.multi_head_attention_forward(**given)
        if self._readers and weights is not None:
            self._hear(weights[:, self._readers])
        return output, weights

    def _biased(self, scores: Tensor) -> Tensor:
        return scores if self._bias is None else scores + self._by_head(scores)

    def _by_head(self, like: Tensor) -> Tensor:
        """The bias for (N, heads, ., .), or for (N heads, ., .)."""
        assert self._bias is not None
        if like.ndim > 3:
            return self._bias[:, None, None]
        return (
            self._bias[:, None]
            .expand(-1, like.shape[0] // self._samples, -1)
            .flatten(0, 1)[:, None]
        )

    def _hear(self, weights: Tensor) -> None:
        self.received = weights.detach().reshape(self._samples, -1, self._tokens).mean(1)


def put_folds(model: nn.Module, roles: Mapping[str, BlockRole]) -> None:
    """In place, by the blocks' names."""
    for name, role in roles.items():
        block = model.get_submodule(name)
        vars(block)["forward"] = _Forward(block, role)


def folds_in(model: nn.Module) -> dict[str, BlockRole]:
    forwards = ((name, vars(part).get("forward")) for name, part in model.named_modules())
    return {name: forward.role for name, forward in forwards if isinstance(forward, _Forward)}
