"""The scorer's loss: gamma1 * data term + gamma2 * sparsity term."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from graphs.channels.gating import gated
from graphs.ir.program import Program
from graphs.ir.runner import run
from mlbase.batches import Batch
from mlbase.errors import InputError
from mlbase.loop import TrainingStep
from mlbase.tasks.user_loss import user_loss
from pruning.methods.channels.analysis import Analysis
from pruning.search.choice import cut_to_limit

CLASSIC_GAMMA1 = 10.0
CLASSIC_GAMMA2 = 0.1
# Each step keeps a fraction of the MACs drawn from this range, so one scorer serves all budgets.
_KEPT_RANGE = (0.25, 0.75)


@dataclass(frozen=True)
class LossRecipe:
    """How scores become a loss. `docs/gnn.md` explains each choice."""

    gates: Literal["hard", "soft"]
    sparsity: Literal["balanced", "classic"]
    data_term: Literal["distillation", "labels"]
    gamma1: float
    gamma2: float
    use_temp: bool
    use_steps: bool


def temper(scores: Tensor, temperature: float) -> Tensor:
    """e^(Ts) / (e^(Ts) + e^(T(1-s))), as the equal sigmoid, which cannot overflow."""
    return torch.sigmoid(temperature * (2 * scores - 1))


def temperature_at(epoch: int, epochs: int) -> float:
    """1, then 2, then 4: it doubles after each third of the epochs."""
    return 2.0 ** (3 * epoch // epochs)


class ScorerLoss:
    """The loss of one network's keep-scores."""

    def __init__(self, analysis: Analysis, recipe: LossRecipe, epochs: int) -> None:
        self.analysis, self.recipe, self.epochs = analysis, recipe, epochs
        self.cost = analysis.cost("macs")
        self.gated_program = _with_batch_statistics(analysis.program)

    def __call__(self, logits: Tensor, batch: Batch, step: TrainingStep) -> dict[str, Tensor]:
        """The terms `data` and `sparsity`, and the `loss` to minimise, for logits (S,)."""
        scores, gates = self.scores_and_gates(logits, step)
        data, data_gradient = self._data_term(gates, batch)
        # The gated network is differentiated once, and its gradient passed on into the GNN.
        data = data + (data_gradient * (gates - gates.detach())).sum()
        if self.recipe.sparsity == "classic":
            sparsity = scores.sum().log2()
            gamma1, gamma2 = self.recipe.gamma1, self.recipe.gamma2
        else:
            sparsity = scores @ self.cost.per_set.to(scores) / self.cost.per_set.sum()
            gamma1 = self.recipe.gamma1 / CLASSIC_GAMMA1
            gamma2 = self.recipe.gamma2 / CLASSIC_GAMMA2 * _balance(data, sparsity, logits)

        loss = gamma1 * data + gamma2 * sparsity
        if self.recipe.use_steps:
            loss = gamma2 * sparsity if step.epoch % 3 == 0 else gamma1 * data
        return {"loss": loss, "data": data, "sparsity": sparsity}

    def scores_and_gates(self, logits: Tensor, step: TrainingStep) -> tuple[Tensor, Tensor]:
        """Soft gates are the scores. Hard ones are a real cut, with the scores' gradient."""
        kept = None
        if self.recipe.gates == "hard":
            noise = torch.rand_like(logits).logit(1e-6) * (1 - step.progress)
            logits = logits + noise
            limit = float(torch.empty(()).uniform_(*_KEPT_RANGE)) * self.cost.total
            kept = cut_to_limit(logits, self.analysis.coupling, self.cost, limit).to(logits.device)
            # A score of one half lies at the cut, where a change matters most.
            logits = logits - logits.detach().kthvalue(max(1, int((~kept).sum()))).values
        scores = logits.sigmoid()
        if self.recipe.use_temp:
            scores = temper(scores, temperature_at(step.epoch, self.epochs))
        return scores, scores if kept is None else kept + (scores - scores.detach())

    def _data_term(self, gates: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The gated network's loss, and its gradient (S,) with respect to the gates."""
        gates = gates.detach().requires_grad_()
        program = self.gated_program if len(batch) > 1 else self.analysis.program
        output = run(gated(program, self.analysis.coupling, gates), batch)
        if self.analysis.loss:
            loss = user_loss(self.analysis.loss, output, batch.target)
        elif self.recipe.data_term == "labels":
            if (labelled := self.analysis.task.label_loss(output, batch)) is None:
                name = self.analysis.task.name
                raise InputError(
                    f"The data term 'labels' needs labels, and the task '{name}' has none."
                )
            loss = labelled
        else:
            loss = self.analysis.task.distance(output, run(self.analysis.program, batch), batch)
        return loss.detach(), torch.autograd.grad(loss, gates)[0]


def _balance(data: Tensor, sparsity: Tensor, logits: Tensor) -> float:
    """The sparsity weight at which the two terms pull equally hard on the logits as a whole."""
    data_pull, sparsity_pull = (
        torch.autograd.grad(term, logits, retain_graph=True)[0].sum() for term in (data, sparsity)
    )
    return float(data_pull.abs() / sparsity_pull.clamp_min(1e-12))


def _with_batch_statistics(program: Program) -> Program:
    """Batch norms that use each batch's statistics stand in for the recovery after a cut."""
    ops = []
    for op in program.ops:
        if op.kind == "batch_norm":
            for index, value in ((3, None), (4, None), (5, True)):
                op = op.with_argument(index, value)
        ops.append(op)
    return program.with_ops(ops)
