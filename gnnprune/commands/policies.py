"""The policies that a compression sweep asks for."""

from collections.abc import Callable, Iterator

from gnnprune.commands.terminal import say
from gnnprune.settings.quantization import SweepSettings
from mlbase.errors import InputError
from quant.bits.allocation import Problem, distinct_policies


def feasible_targets(
    settings: SweepSettings, check: Callable[[float], object]
) -> list[float | None]:
    """A sweep says which targets cannot be met, and goes on. If that is all, it is an error."""
    targets, refusals = [], []
    for target in settings.targets:
        try:
            check(target or 1.0)
        except InputError as error:
            refusals.append(error)
        else:
            targets.append(target)
    if not targets:
        raise refusals[-1]
    for refusal in refusals:
        say(str(refusal))
    return targets


def sweep_policies(
    problem: Problem, targets: list[float | None], settings: SweepSettings, seed: int
) -> Iterator[tuple[float | None, int, dict[str, int]]]:
    """Each target, experiment number and policy. Experiment 0 has no noise."""
    for target in targets:
        policies = distinct_policies(
            problem, target or 1.0, count=settings.num_exp, sigma=settings.sigma, seed=seed
        )
        if len(policies) < settings.num_exp:
            say(f"At {target}, the noise gave only {len(policies)} distinct policies.")
        for experiment, policy in enumerate(policies):
            yield target, experiment, policy
