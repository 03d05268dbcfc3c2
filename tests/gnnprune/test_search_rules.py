"""The search's margin and its choice of steps, on networks that are only formulas."""

import math
from dataclasses import replace

import pytest
import torch

from gnnprune.pipeline.search.aims import AIMS
from gnnprune.pipeline.search.bounds import bound_of, too_few_samples, with_bounds
from gnnprune.pipeline.search.steps import next_step
from gnnprune.reports.search import Candidate, Search
from gnnprune.settings.evaluation import AIM_NAMES
from mlbase.quality.comparison import Comparison


def quality(drop, error, distance, name="accuracy", before=90.0):
    interval = (-drop - 2 * error, -drop + 2 * error)
    return Comparison(name, before, before - drop, 1000, interval, error, distance, "validation")


def test_the_flag_names_every_aim():
    assert tuple(AIMS) == AIM_NAMES


def test_the_bound_is_the_bad_end_of_the_interval():
    assert bound_of(quality(0.3, 0.2, 0.1), []) == pytest.approx(0.7)
    perplexity = Comparison("perplexity", 20, 21, 9, (0.8, 1.2), 0.1, 0.1, "test", False, False)
    assert bound_of(perplexity, []) == pytest.approx(6)


def test_the_distance_steadies_only_a_noisy_accuracy():
    deep = [quality(10, 1, 1.0)]
    assert bound_of(quality(0.2, 0.6, 0.01), deep) == pytest.approx(0.2)
    assert bound_of(quality(-0.6, 0.6, 0.2), deep) > 1.5, "a lucky score does not pass"
    for own in (quality(0.2, 0.6, 0.01, "top-1 agreement"), quality(0.2, 0.6, 0.01, before=100)):
        assert bound_of(own, deep) == pytest.approx(1.4)


@pytest.mark.parametrize("power", [0.7, 1, 1.3])
def test_the_best_of_many_is_seldom_beyond_the_budget(power):
    """True drops lie around a curve, more widely than the bound supposes around its line."""
    distances, broken = torch.tensor([0.01, 0.04, 0.06, 0.08, 0.1, 0.12, 0.15, 0.2, 0.6]), 0
    for _ in range(200):
        true = (10 * distances) ** power * (0.35 * torch.randn(9)).exp()
        errors = 0.5 * (10 * distances) ** 0.25
        seen = true + errors * (0.6 * torch.randn(()) + 0.8 * torch.randn(9))
        rows = zip(seen.tolist(), errors.tolist(), distances.tolist(), strict=True)
        tried = [Candidate(quality=quality(*x), cost=1 - x[2], exported=True) for x in rows]
        search = Search(1, "size", with_bounds([Candidate(cost=2, exported=True), *tried]))
        broken += search.chosen > 0 and true[search.chosen - 1] > 1
    assert broken <= 20


def test_a_small_validation_set_is_told_its_size():
    tried = (Candidate(), Candidate(quality=quality(0, 1, 0.1), bound=2))
    assert "About 4,000 samples would do" in too_few_samples(Search(1, "size", tried))
    assert too_few_samples(Search(2.5, "size", tried)) == ""


def searched(remainder=0.4, deepest=0.0, bits_distance=0.02, limit=1800):
    """The drop is the distance, which is 4 (1 / kept - 1)^2 before retraining."""
    search, left = (
        Search(1, "latency", (Candidate(quality=quality(0, 0, 0), cost=1, exported=True),)),
        limit,
    )
    while step := next_step(search, (), can_cut=True, left=left, longest=math.inf):
        start = 4 * (1 / step.kept - 1) ** 2
        end = start * (remainder if step.seconds else 1)
        distance = end + bits_distance * (step.bits == 8)
        one = Candidate(step.kept, step.bits, step.seconds, seconds=40)
        if step.kept < deepest:
            one = replace(one, error="out of reach")
        else:
            cost, measured = (
                step.kept * (0.5 if step.bits == 8 else 1),
                quality(distance, 0.01, distance),
            )
            one = replace(one, quality=measured, cost=cost, exported=True, distances=(start, end))
        search, left = (
            replace(search, tried=with_bounds((*search.tried, one))),
            left - 40 - step.seconds,
        )
        assert left >= 0
    return search


@pytest.mark.parametrize(
    ("options", "ideal"),
    [
        ({}, 0.565),
        ({"remainder": 0.05}, 0.313),
        ({"remainder": 1}, 0.671),
        ({"deepest": 0.7}, 0.7),
        ({"limit": 300}, 0.565),
    ],
)
def test_the_search_ends_near_the_deepest_cut_within_the_budget(options, ideal):
    assert ideal - 0.01 < searched(**options).best.kept < 1.2 * ideal


def test_cuts_stay_in_float_if_8_bits_lose_too_much():
    best = searched(bits_distance=3).best
    assert best.bits == 32 and best.kept < 0.7


@pytest.mark.parametrize(("error", "probes"), [(0.9, True), (0.05, False)])
def test_a_far_deeper_cut_is_tried_only_if_the_margins_need_it(error, probes):
    def cut(kept, drop, error, distance):
        measured = quality(drop, error, distance)
        return Candidate(
            kept, 8, 0, measured, kept / 2, True, distances=(distance,) * 2, seconds=40
        )

    original = Candidate(quality=quality(0, 0, 0), cost=1, exported=True)
    plain = replace(cut(1, 0, error / 2, 0.01), distances=())
    tried = with_bounds((original, plain, cut(0.5, 1.1, error, 0.2)))
    step = next_step(Search(1, "latency", tried), (), can_cut=True, left=1500, longest=math.inf)
    assert (step.kept < 0.4) == probes and not step.seconds


def test_a_deep_cut_narrows_the_margin_of_a_mild_one():
    mild = quality(0.4, 0.8, 0.1)
    assert bound_of(mild, [quality(5, 1.6, 1.3)]) < 1 < bound_of(mild, [])


def test_retraining_leaves_time_to_round_to_fewer_bits():
    tried = (
        Candidate(quality=quality(0, 0, 0), cost=8, exported=True),
        Candidate(1, 8, 0, quality(0, 0.01, 0.01), 2, True, seconds=30),
        Candidate(0.5, 8, 0, quality(3, 0.01, 3), 1, True, distances=(3, 3), seconds=100),
        Candidate(1, 4, 0, quality(0, 0.01, 0.02), 1, True, seconds=90),
    )
    search = Search(1, "size", with_bounds(tried))
    step = next_step(search, (4,), can_cut=True, left=500, longest=math.inf)
    assert step.bits == 4 and 0 < step.seconds <= 500 - (100 - 30) - 90
