"""Torch-Pruning, set up as its own examples do, but with no code for any one network."""

from collections.abc import Callable
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from mlbase.batches import float_outputs

CRITERIA: dict[str, Callable[[], Any]] = {
    "group L2": lambda: tp.importance.GroupMagnitudeImportance(p=2),
    "group L1": lambda: tp.importance.GroupMagnitudeImportance(p=1),
    "batch norm scale": tp.importance.BNScaleImportance,
    "LAMP": tp.importance.LAMPImportance,
    "FPGM": tp.importance.FPGMImportance,
}
_PROJECTIONS = ("qkv", "q", "kv", "q_lin", "k_lin", "v_lin", "to_qkv")
_HEAD_COUNTS = ("num_heads", "n_heads")


def output_layers(model: nn.Module, x: Tensor) -> list[nn.Module]:
    """The weighted layers from which an output is reached through no other. They stay whole."""
    made: dict[Any, nn.Module] = {}
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    hooks = [m.register_forward_hook(lambda m, _, y: made.update({y.grad_fn: m})) for m in layers]
    pending, seen, found = [y.grad_fn for y in float_outputs(model(x))], set(), []
    for hook in hooks:
        hook.remove()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if node in made:
                found.append(made[node])
            else:
                pending += [source for source, _ in node.next_functions]
    return found


def prune_in_steps(
    model: nn.Module,
    x: Tensor,
    is_small_enough: Callable[[], bool],
    *,
    steps: int,
    ignored: list[nn.Module],
    criterion: str = "group L2",
    global_pruning: bool = False,
) -> None:
    """Cut `model` in place by one of `CRITERIA`, a little at a time, until it is small enough."""
    attentions = {
        module: getattr(module, count)
        for module in model.modules()
        for count in _HEAD_COUNTS
        if isinstance(getattr(module, count, None), int)
    }
    num_heads = {
        layer: heads
        for module, heads in attentions.items()
        for layer in (module, *(getattr(module, name, None) for name in _PROJECTIONS))
        if isinstance(layer, nn.Linear | nn.MultiheadAttention)
    }
    pruner = tp.pruner.BasePruner(
        model,
        x,
        CRITERIA[criterion](),
        global_pruning=global_pruning,
        pruning_ratio=0.9,
        iterative_steps=steps,
        ignored_layers=ignored,
        num_heads=num_heads,
        output_transform=float_outputs,
    )
    for _ in range(steps):
        pruner.step()
        _update_attributes(model, attentions)
        with torch.no_grad():
            if is_small_enough():
                return


def _update_attributes(model: nn.Module, attentions: dict[nn.Module, int]) -> None:
    """Torch-Pruning leaves these to its user."""
    for module, heads in attentions.items():
        layer = next(filter(None, (getattr(module, n, None) for n in _PROJECTIONS)), None)
        if isinstance(layer, nn.Linear):
            width = layer.out_features // (3 if hasattr(module, "qkv") else 1)
            sizes = dict.fromkeys(("attn_dim", "dim", "inner_dim"), width)
            sizes |= dict.fromkeys(("head_dim", "attention_head_size"), width // heads)
            vars(module).update({name: n for name, n in sizes.items() if name in vars(module)})
    if hasattr(model, "hidden_dim") and isinstance(
        stem := getattr(model, "conv_proj", 0), nn.Conv2d
    ):
        vars(model)["hidden_dim"] = stem.out_channels
