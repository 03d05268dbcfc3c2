"""Preparing batch norms for train mode, in which they ignore their stored statistics."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mlbase.batches import Batch
from mlbase.modules import feed_copy


@torch.no_grad()
def rebase_batch_norms(model: nn.Module, batches: Iterable[Batch]) -> None:
    """Store the statistics that each norm really sees, and keep its function in eval mode.

    After a cut and a refit the stored ones are no longer the true ones, so train mode would start
    from another network. With k = gamma / sqrt(var + eps), the new gamma is k sqrt(var' + eps), and
    beta gains k (mean' - mean). `model` is in eval mode.
    """
    seen: dict[_BatchNorm, list[Tensor]] = defaultdict(list)

    def record(norm: _BatchNorm, inputs: tuple[Tensor, ...]) -> None:
        for x in inputs[:1]:
            seen[norm].append(torch.stack(torch.var_mean(x, (0, *range(2, x.ndim)), correction=0)))

    with ExitStack() as hooks:
        for norm in filter(_can_rebase, model.modules()):
            hooks.enter_context(norm.register_forward_pre_hook(record))
        for batch in batches:
            feed_copy(model, batch)

    for norm, statistics in seen.items():
        assert norm.running_mean is not None and norm.running_var is not None
        variances, means = torch.stack(statistics, 1)
        mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        slope = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias.add_(slope * (mean - norm.running_mean))
        norm.weight.copy_(slope * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)


def _can_rebase(module: nn.Module) -> bool:
    if not isinstance(module, _BatchNorm) or module.running_var is None:
        return False
    return all(
        isinstance(p, nn.Parameter) and p.requires_grad for p in (module.weight, module.bias)
    )
