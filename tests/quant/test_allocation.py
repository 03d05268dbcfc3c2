import itertools
import random
from fractions import Fraction

import pytest

from quant import Sensitivity, allocate
from trainloop import InputError


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("rise", "size"), [(1.0, 1), (1e-5, 10**7)])
def test_the_integer_program_matches_brute_force(seed, rise, size):
    draw = random.Random(seed)
    layers = [
        Sensitivity(
            str(index),
            size * draw.randint(1, 5000),
            {8: 0.0, 4: rise * draw.uniform(-0.1, 1), 2: rise * draw.uniform(0.5, 4)},
        )
        for index in range(6)
    ]
    compression = draw.choice([0.07, 0.1, 0.125, 0.18, 0.24])
    budget = Fraction(str(compression)) * 32 * sum(layer.elements for layer in layers)

    def fits(policy):
        return sum(a.elements * bits for a, bits in zip(layers, policy, strict=True)) <= budget

    def cost(policy):
        return sum(layer.cost(bits) for layer, bits in zip(layers, policy, strict=True))

    solved = list(allocate(layers, compression).values())
    best = min(map(cost, filter(fits, itertools.product((8, 4, 2), repeat=6))))
    assert fits(solved)
    assert cost(solved) == pytest.approx(best, rel=1e-9, abs=0)


def test_a_budget_that_is_met_exactly_is_used():
    layers = [Sensitivity("a", 10, {8: 0, 4: 1}), Sensitivity("b", 10, {8: 0, 4: 2})]
    assert allocate(layers, 6 / 32) == {"a": 4, "b": 8}


def test_an_infeasible_budget_gives_the_smallest_one():
    with pytest.raises(InputError, match=r"the smallest is 0\.125"):
        allocate([Sensitivity("a", 10, {8: 0, 4: 1})], 0.1)
