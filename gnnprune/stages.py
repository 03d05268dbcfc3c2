"""The steps that the Python API and `evaluate.py` share, from one result to the next."""

from torch import Tensor, nn

from gnnprune.results import Pruned, Quantized
from gnnprune.saved import Origin
from pruning import Analysis, Budget, prune_to
from quant import QuantizedNetwork
from trainloop import InputError


def prune_stage(
    analysis: Analysis, scores: Tensor, budget: Budget, origin: Origin, *, refit: bool = True
) -> Pruned:
    model, cut = prune_to(analysis, scores, budget, refit=refit)
    return Pruned(model, analysis.signature, origin, cut, analysis.model, analysis.program.parts)


def float_module(source: object) -> nn.Module:
    """The module of a result, or the module itself."""
    model = source.model if isinstance(source, Pruned | Quantized) else source
    if isinstance(model, QuantizedNetwork):
        raise InputError("This network is quantized already. Prune first, and quantize last.")
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    return model
