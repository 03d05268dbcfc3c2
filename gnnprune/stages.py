"""The steps that the Python API and `evaluate.py` share, from one result to the next."""

from collections.abc import Sequence

from torch import Tensor, nn

from gnnprune.results import Pruned, Quantized
from gnnprune.saved import Origin, describe_sizes
from graphs import Signature
from pruning import Analysis, Budget, prune_to
from quant import QuantizedNetwork, quantize_network
from trainloop import Batch, InputError


def prune_stage(
    analysis: Analysis, scores: Tensor, budget: Budget, origin: Origin, *, refit: bool = True
) -> Pruned:
    model, cut = prune_to(analysis, scores, budget, refit=refit)
    return Pruned(model, analysis.signature, origin, cut, analysis.model, analysis.program.parts)


def quantize_stage(
    source: Pruned | nn.Module,
    sample: Sequence[Batch],
    precisions: Sequence[int],
    compression: float | None,
) -> Quantized:
    pruned = source if isinstance(source, Pruned) else None
    model = float_module(source)
    network, report = quantize_network(model, sample, precisions, compression)
    origin, cut = (pruned.origin, pruned.cut) if pruned else (Origin(), None)
    return Quantized(network, Signature.of(sample), origin, report, describe_sizes(model), cut)


def float_module(source: object) -> nn.Module:
    """The module of a result, or the module itself."""
    model = source.model if isinstance(source, Pruned | Quantized) else source
    if isinstance(model, QuantizedNetwork):
        raise InputError("This network is quantized already. Prune first, and quantize last.")
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    return model
