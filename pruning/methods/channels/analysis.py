"""All that is known of a network before a budget is chosen."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from energy.macs import macs_per_sample, unpriced_products, with_loads
from energy.real_macs import real_macs
from graphs.channels.coupling import Coupling
from graphs.channels.following import couple
from graphs.ir.memory import micro_batches
from graphs.ir.padding import is_token_matrix, with_padding
from graphs.ir.program import Op, Program
from graphs.ir.runner import Execution, quickly, run
from graphs.ir.signature import Signature
from graphs.ir.tracing.parts import capture_whole_or_parts, task_of_parts
from graphs.runtime.timing import device_clock
from mlbase.batches import Batch
from mlbase.data.sampling import first_samples, with_typical_samples
from mlbase.devices import has_fast_bfloat16, seeded
from mlbase.errors import InputError
from mlbase.modules import device_of, working_copy
from mlbase.tasks.finding import find_task
from mlbase.tasks.task import Task
from mlbase.tasks.user_loss import Loss
from pruning.core.budget import KINDS
from pruning.core.calibration import Calibration
from pruning.core.costs import Cost, is_mostly
from pruning.core.edits import Edit
from pruning.core.evaluator import Evaluator
from pruning.core.held_out import fitted_in
from pruning.core.methods import Method, Plan, Subject
from pruning.methods.channels.branch_losses import measure_losses
from pruning.methods.channels.branches import find_removals
from pruning.methods.channels.edits import RemoveBranch, RemoveChannels
from pruning.methods.channels.protection import LayerRatios, Protection
from pruning.methods.channels.statistics import ChannelStatistics, measure_channels
from pruning.methods.channels.verification import Verifier
from pruning.recovery.gain import Gain
from pruning.recovery.refitting import expect_refit
from pruning.recovery.trials import Trials

_FEWEST_SCORED, _FEWEST_WALKED = 320, 512
_MOST_JUDGED = 192
# Of an allowance of passes, and the least that is of any use. Scoring takes a dozen passes over
# each of its samples, and a refit four.
_SCORED_SHARE, _WALKED_SHARE, _LEAST_SCORED, _LEAST_WALKED = 1 / 80, 1 / 25, 48, 128
# Scores and the trials that follow take about a fifth of so many passes, even on the least samples.
_AMPLE_PASSES = 8000
_SCORING_MACS, _COUNTING_MACS = 5 * 10**11, 10**11


@dataclass(frozen=True, eq=False)
class Analysis:
    """An fp32 copy of a network, its calibration, and the coupling of its channels.

    `signature` is the model's own. It differs from the program's if only parts were captured.
    `loss` is the user's, if scores are to follow that and not the `task`'s distance. Unless the cut
    `refits`, nothing of a removed channel is restored, and the statistics say so. The user has
    limited what the `protected` layers may lose. `given` is the sample as the model takes it.
    A cut may use the other `methods`, and channels if it `removes_channels`. The rest of those that
    were asked for are `passed_over`, each for its reason. The job may take so many `passes` of one
    sample.
    """

    model: nn.Module
    signature: Signature
    calibration: Calibration
    coupling: Coupling
    verifier: Verifier
    loss: Loss | None = None
    refits: bool = True
    protected: frozenset[str] = frozenset()
    _costs: dict[str, Cost] = field(default_factory=dict)
    given: Sequence[Batch] = ()
    methods: Mapping[str, Method] = field(default_factory=dict)
    removes_channels: bool = True
    passes: float = math.inf
    passed_over: Mapping[str, str] = field(default_factory=dict)

    @property
    def program(self) -> Program:
        return self.calibration.program

    @property
    def sample(self) -> Sequence[Batch]:
        return self.calibration.sample

    @property
    def task(self) -> Task:
        return self.calibration.task

    @property
    def seed(self) -> int:
        return self.calibration.seed

    @property
    def most_scored(self) -> float:
        return max(_LEAST_SCORED, _SCORED_SHARE * self.passes)

    @property
    def is_rushed(self) -> bool:
        return self.passes < _AMPLE_PASSES

    @property
    def layers(self) -> list[Op]:
        """Those that a refit may change."""
        return [site.op for site in self.coupling.readers if self.refits]

    @cached_property
    def statistics(self) -> ChannelStatistics:
        return vars(self).get("joint_statistics") or self._measure(chained=False)

    @cached_property
    def joint_statistics(self) -> ChannelStatistics:
        """With the chained and the joint Fisher information."""
        return self._measure(chained=True)

    def trials(self, samples: int) -> Trials:
        return Trials.on(self.calibration, samples, self.layers)

    @cached_property
    def judge(self) -> Evaluator:
        """For trials of whole cuts, on the samples that a quick refit leaves out."""
        return Evaluator(self.calibration.last(int(min(self.most_scored, _MOST_JUDGED))))

    @property
    def subject(self) -> Subject:
        return Subject(self.model, self.calibration, self.coupling, self.protected)

    def edits(
        self,
        kept: Tensor,
        branches: Iterable[str] = (),
        plans: Mapping[str, Plan] = {},
        effort: float = 1.0,
    ) -> list[Edit]:
        """Those that leave the `kept` sets (S,), remove the branches at these additions, and carry
        out the other methods' `plans`."""
        removals = [self.removals[add] for add in branches]
        # What lies inside a removed branch goes with its stubs, and needs no cutting.
        cut = RemoveChannels(
            self.coupling, torch.stack([kept, *(x.interior for x in removals)]).any(0)
        )
        others = (
            edit
            for name, method in reversed(list(self.methods.items()))
            if name in plans
            for edit in method.edits(plans[name], cut.masks, effort)
        )
        gone = {name for removal in removals for name in removal.names}
        return [cut, *removals, *(edit for edit in others if gone.isdisjoint(edit.replaces))]

    @cached_property
    def scored(self) -> Sequence[Batch]:
        """The part of the sample that scores come from. They settle long before refit does, so a
        costly network's take a third of it."""
        samples = sum(map(len, self.sample))
        affordable = _SCORING_MACS // max(1, self.cost("macs").total)
        count = int(min(max(_FEWEST_SCORED, affordable, samples // 3), self.most_scored))
        return self.sample if count >= samples else first_samples(self.sample, count)

    @cached_property
    def fitted(self) -> frozenset[bytes]:
        """The fingerprints of the samples that refit fits, if they are the model's own inputs."""
        is_known = self.refits and not self.program.parts
        return fitted_in(self.sample, self.task) if is_known else frozenset()

    @cached_property
    def removals(self) -> dict[str, RemoveBranch]:
        """The residual branches that may go, by their addition."""
        with seeded(self.seed):
            found = find_removals(self.verifier, self.coupling, self.protected)
        return {removal.branch.add: removal for removal in found}

    @cached_property
    def gain(self) -> Gain:
        return Gain(self.model, self.calibration)

    @cached_property
    def branch_losses(self) -> Mapping[str, float]:
        samples = sum(map(len, self.scored))
        return measure_losses(self.calibration, self.removals.values(), self.layers, samples)

    @property
    def whole_sample(self) -> Sequence[Batch]:
        """Inputs for the model itself. `sample` is for the program, which may be only parts."""
        return [self.signature.example] if self.program.parts else self.sample

    def real_macs(self, model: nn.Module) -> float:
        """Per sample, counted as the module runs. If the sizes alone settle the work, it is that
        of one of the largest samples, as in `cost`."""
        if self.does_fixed_work:
            two, three = (real_macs(model, self.signature.example.resized(n)) for n in (2, 3))
            return 2 * two - three
        affordable = _COUNTING_MACS // max(1, self.cost("macs").total)
        batches = first_samples(self.given or self.whole_sample, max(2, affordable))
        return sum(real_macs(model, batch) for batch in batches) / sum(map(len, batches))

    @cached_property
    def real_macs_before(self) -> float:
        return self.real_macs(self.model)

    @property
    def does_fixed_work(self) -> bool:
        program = self.program
        return not (program.parts or program.loads or self.signature.example.layout.is_whole)

    def cost(self, kind: str) -> Cost:
        if kind not in self._costs:
            self._costs[kind] = Cost.of(kind, self.model, self.program, self.coupling)
        return self._costs[kind]

    def price(self, kind: str) -> Tensor:
        """(S,): what a scorer weighs each set against, under this kind of budget."""
        return self.cost(KINDS[kind].priced_by).per_set

    def check_prunable(self) -> "Analysis":
        if not (self.coupling.count or self.methods):
            reasons = [self.program.why_parts, *self.coupling.pins[:8]]
            listed = "".join(f"\n  {reason}" for reason in reasons if reason)
            name = type(self.model).__name__
            raise InputError(f"{name} has no channel that can be removed.{listed}")
        return self

    def _measure(self, *, chained: bool) -> ChannelStatistics:
        is_costly = self.cost("macs").total * sum(map(len, self.scored)) > _SCORING_MACS / 5
        bfloat16 = is_costly and has_fast_bfloat16(device_of(self.model))
        expect_refit(self.calibration, self.layers)
        with seeded(self.seed):
            found = measure_channels(
                self.calibration,
                self.coupling,
                self.scored,
                self.loss,
                bfloat16=bfloat16,
                chained=chained,
            )
        return found if self.refits else replace(found, residual_fisher=found.fisher)


def analyse(
    model: nn.Module,
    sample: Sequence[Batch],
    *,
    keep: Sequence[str] = (),
    max_layer_ratio: LayerRatios = None,
    loss: Loss | None = None,
    seed: int = 0,
    task: str | Task | None = None,
    most_macs: float = math.inf,
    seconds: float = math.inf,
) -> Analysis:
    """Capture and couple a copy of `model`. Layers that match `keep` keep their output channels.

    A costly network uses fewer samples, if the job should take about `most_macs` or `seconds`.
    """
    model, signature = working_copy(model), Signature.of(sample)
    protection = Protection.of(model, keep, max_layer_ratio)
    task = find_task(model, sample, task)
    with seeded(seed):
        program, inputs = capture_whole_or_parts(model, sample)
    if program.parts:
        task = task_of_parts(task, loss, program.why_parts)
    program = with_loads(with_padding(program, task), micro_batches(program, inputs))
    if unpriced := ", ".join(dict.fromkeys(map(str, unpriced_products(program)))):
        message = f"The MACs leave out products that cannot be counted: {unpriced}."
        warnings.warn(message, stacklevel=2)
    verifier = Verifier(model, program, inputs[0], signature.example)
    coupling = verifier.pin_what_breaks(protection.apply(program, couple(program)))
    # A transformer's matrices get a row from each token, so half of a large sample is enough.
    half = max(_FEWEST_WALKED, sum(map(len, inputs)) // 2)
    walked = half if is_mostly(program, is_token_matrix) else math.inf
    batches = micro_batches(program, inputs)
    passes = _affordable_passes(program, batches, most_macs, seconds)
    walked = min(walked, max(_LEAST_WALKED, _WALKED_SHARE * passes))
    calibration = Calibration(program, batches, task, seed, walked)
    return Analysis(
        model,
        signature,
        calibration,
        coupling,
        verifier,
        loss,
        protected=protection.layers,
        given=sample,
        passes=passes,
    )


@torch.no_grad()
def _affordable_passes(
    program: Program, batches: Sequence[Batch], macs: float, seconds: float
) -> float:
    """Of one sample, forward."""
    if seconds == math.inf:
        return macs / max(1, macs_per_sample(program))
    batch = with_typical_samples(batches)
    device = Execution.start(program, batch).device
    stopwatch = device_clock(partial(run, program, batch, quickly), device, len(batch))
    with seeded(0):
        return 1000 * seconds / min(stopwatch(), stopwatch())
