import itertools
import random
from fractions import Fraction

import pytest

from mlbase.errors import InputError
from quant.bits.allocation import allocate, distinct_policies
from quant.bits.objective import Objective, expected_outcome
from quant.bits.sensitivity import LayerTrials, Outcome, Sensitivities


def measured(*layers):
    """Each layer is (elements, MACs, {bits: (fall in accuracy, rise in loss)})."""
    trials = (
        LayerTrials(
            str(i), n, macs, {b: Outcome(90 - fall, rise) for b, (fall, rise) in by.items()}
        )
        for i, (n, macs, by) in enumerate(layers)
    )
    return Sensitivities(8, Outcome(90, 0), tuple(trials))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("rise", "size"), [(1.0, 1), (1e-5, 10**7)])
def test_the_integer_program_matches_brute_force(seed, rise, size):
    draw = random.Random(seed)
    elements = [size * draw.randint(1, 5000) for _ in range(6)]
    rises = [{4: rise * draw.uniform(-0.1, 1), 2: rise * draw.uniform(0.5, 4)} for _ in elements]
    compression = draw.choice([0.07, 0.1, 0.125, 0.18, 0.24])

    def fits(policy):
        used = sum(n * bits for n, bits in zip(elements, policy, strict=True))
        return used <= Fraction(str(compression)) * 32 * sum(elements)

    def cost(policy):
        return sum(max(by[bits], 1e-6) for by, bits in zip(rises, policy, strict=True) if bits < 8)

    layers = (
        (n, 1, {b: (0, r) for b, r in by.items()}) for n, by in zip(elements, rises, strict=True)
    )
    solved = list(allocate(Objective().problem(measured(*layers)), compression).values())
    best = min(map(cost, filter(fits, itertools.product((8, 4, 2), repeat=6))))
    assert fits(solved)
    assert cost(solved) == pytest.approx(best, rel=1e-9, abs=0)


TWO = measured((10, 100, {4: (3, 0.1)}), (10, 10, {4: (1, 0.2)}))


@pytest.mark.parametrize(
    ("objective", "compression", "bits"),
    [
        (Objective("loss"), 6 / 32, [4, 8]),
        (Objective("acc"), 6 / 32, [8, 4]),
        (Objective("acc", "bops"), 0.05, [4, 8]),
        (Objective("acc", "bops", layer_activations=True), 0.059, [8, 4]),
    ],
)
def test_the_method_and_the_budget_decide(objective, compression, bits):
    assert list(allocate(objective.problem(TWO), compression).values()) == bits


def test_the_expected_outcome_sums_the_layers():
    assert expected_outcome(TWO, {"0": 4, "1": 4}) == Outcome(86, pytest.approx(0.3))


def test_an_infeasible_budget_gives_the_smallest_one():
    with pytest.raises(InputError, match=r"the smallest is 0\.125"):
        allocate(Objective().problem(TWO), 0.1)


def test_noise_gives_distinct_policies_and_ends_when_there_are_too_few():
    policies = distinct_policies(Objective().problem(TWO), 6 / 32, count=5, sigma=1, seed=0)
    assert policies == [{"0": 4, "1": 8}, {"0": 8, "1": 4}]
