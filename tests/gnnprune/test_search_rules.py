"""The search's bounds and its choice of steps, on networks that are only formulas."""

import math
from dataclasses import replace
from functools import partial

import pytest

from gnnprune.pipeline.search.aims import AIMS
from gnnprune.pipeline.search.bounds import bound_of, held_back, too_few_samples
from gnnprune.pipeline.search.curves import kept_at
from gnnprune.pipeline.search.searching import Searcher
from gnnprune.pipeline.search.steps import SearchStep, Stop, next_step
from gnnprune.reports.search import Candidate, Search, share_of_harm
from gnnprune.settings.evaluation import AIM_NAMES
from mlbase.quality.comparison import Comparison


def quality(drop, error, distance):
    interval = (-drop - 2 * error, -drop + 2 * error)
    return Comparison("accuracy", 90, 90 - drop, 1000, interval, error, distance, "validation")


def measured(drop, bits=8, **fields):
    return Candidate(bits=bits, quality=quality(drop, 0.01, drop), bound=drop + 0.02, **fields)


ORIGINAL = Candidate(quality=quality(0, 0, 0), cost=1, exported=True, bound=0)


def test_the_flag_names_every_aim():
    assert tuple(AIMS) == AIM_NAMES


def test_the_bound_is_the_bad_end_of_the_interval():
    assert bound_of(quality(0.3, 0.2, 0.1)) == pytest.approx(0.7)
    perplexity = Comparison("perplexity", 20, 21, 9, (0.8, 1.2), 0.1, 0.1, "test", False, False)
    assert bound_of(perplexity) == pytest.approx(6)
    assert bound_of(quality(0.3, math.inf, 0.1)) is None


def test_a_classifiers_bound_is_modelled_and_never_below_its_count():
    assert bound_of(replace(quality(-0.6, 0.5, 0.1), modelled=(0.9, 0.2))) == pytest.approx(1.229)
    assert bound_of(replace(quality(1.1, 0.5, 0.1), modelled=(0.2, 0.2))) == pytest.approx(1.1)


def test_a_few_samples_that_agree_claim_no_certainty_and_end_the_search():
    agreeing = replace(quality(0, 0, 0.01), samples=20, modelled=(0, 0))
    assert bound_of(agreeing) == pytest.approx(8.225)
    plain = Candidate(bits=8, quality=agreeing, bound=8.225, cost=0.5, exported=True)
    search, options = Search(1, "latency", (ORIGINAL, plain)), {"left": 600, "longest": 0}
    assert next_step(search, (), can_cut=True, **options) is Stop.NO_GAIN
    assert "About 170 samples would do" in too_few_samples(search)
    assert next_step(replace(search, max_drop=9), (), can_cut=True, **options).trial


def test_a_small_validation_set_is_told_its_size():
    tried = (Candidate(), Candidate(quality=quality(0, 1, 0.1), bound=2))
    assert "About 4,000 samples would do" in too_few_samples(Search(1, "size", tried))
    assert too_few_samples(Search(2.5, "size", tried)) == ""
    assert "samples, whose margin takes 80%" in held_back(Search(2.5, "size", tried), by_time=False)
    assert held_back(Search(9, "size", tried), by_time=False) == "the budget"
    assert held_back(Search(9, "size", tried), by_time=True) == "the time limit"


def searched(
    share=0.4, gain=0.0, steep=4, deepest=0.0, bits=0.02, luck=0.0, limit=1800, longest=math.inf
):
    """The drop is the distance, which is `steep` (1 / kept - 1)^2 after refit. Retraining leaves a
    `share` of it after 200 s, which falls as the power `gain` of the time."""
    search, left, retrained = Search(1, "latency", (ORIGINAL,)), limit, 0
    while isinstance(
        step := next_step(search, (), can_cut=True, left=left, longest=longest), SearchStep
    ):
        retrained = step.seconds + retrained * step.continues
        start = steep * (1 / step.kept - 1) ** 2 * (1.2 if step.trial else 1)
        end = start * (min(1, share * (retrained / 200) ** -gain) if retrained else 1)
        exported = not step.trial and end <= 1
        distance = end + bits * share_of_harm(step.bits) * exported
        seconds = (10 if step.trial else 20 * (not step.continues)) + 30 * exported
        one = Candidate(step.kept, step.bits, retrained, seconds=seconds, trial=step.trial)
        if step.kept < deepest:
            one = replace(one, error="out of reach")
        else:
            found = quality(distance + luck * (step.kept == 1), 0.01, distance)
            one = replace(one, quality=found, bound=bound_of(found), exported=exported)
            cost = step.kept * {8: 0.5, 8.5: 0.55, 9.5: 0.7}.get(step.bits, 1)
            one = replace(one, cost=cost, distances=(start, end) * (step.kept < 1))
        search, left = replace(search, tried=(*search.tried, one)), left - seconds - step.seconds
        assert left >= 0
    return search, step, left


@pytest.mark.parametrize(
    ("options", "ideal"),
    [
        ({}, 0.565),
        ({"share": 0.05}, 0.313),
        ({"share": 1}, 0.671),
        ({"gain": 0.3}, 0.5),
        ({"steep": 0.1}, 0.17),
        ({"steep": 300, "share": 0.1}, 0.848),
        ({"deepest": 0.7}, 0.7),
        ({"limit": 300}, 0.565),
        ({"limit": 170}, 0.671),
        ({"longest": 0}, 0.671),
        ({"luck": 0.43}, 0.565),
    ],
)
def test_the_search_ends_near_the_deepest_cut_within_the_budget(options, ideal):
    assert ideal - 0.02 < searched(**options)[0].best.kept < 1.15 * ideal


def test_most_of_the_time_goes_to_one_cut_and_few_get_a_file():
    cuts = searched(gain=0.3)[0].tried[2:]
    assert max(x.retrained for x in cuts) > 900
    assert sum(x.exported for x in cuts) <= 4


def test_it_says_whether_more_time_could_gain():
    assert searched(gain=0.3, limit=600)[1] is Stop.OUT_OF_TIME
    _, stop, left = searched(longest=60)
    assert stop is Stop.NO_GAIN and left > 1000


def test_with_no_time_for_a_full_refit_a_trial_gets_the_file():
    search = searched(steep=0.5, limit=95)[0]
    assert [x.name for x in search.tried[2:]] == ["trial at 50%", "cut to 50%, 8 bits"]
    assert search.chosen == 3


def test_with_no_time_for_a_full_refit_a_trial_that_misses_gives_way_to_a_milder_one():
    search = searched(limit=105)[0]
    assert [x.trial for x in search.tried[2:]] == [True, True, False]
    assert 0.67 < search.best.kept < 0.85


def test_a_full_cut_that_misses_late_gives_way_to_a_milder_trial():
    tried = (
        ORIGINAL,
        measured(0.01, cost=0.5, exported=True, seconds=56),
        measured(2.4, kept=0.5, distances=(2.4, 2.4), seconds=19, trial=True),
        measured(1.2, kept=0.62, distances=(1.2, 1.2), seconds=31),
    )
    search, options = Search(1, "latency", tried), {"can_cut": True, "longest": math.inf}
    step = next_step(search, (), left=80, **options)
    assert step.trial and 0.7 < step.kept < 0.8
    assert next_step(search, (), left=30, **options) is Stop.OUT_OF_TIME


def test_cuts_stay_in_float_if_8_bits_lose_too_much():
    best = searched(bits=30)[0].best
    assert best.bits == 32 and best.kept < 0.7


@pytest.mark.parametrize(("steep", "bits", "kept"), [(4, 8, 0.79), (0.002, 32, 0.043)])
def test_8_bits_that_leave_little_room_serve_if_their_cut_costs_less(steep, bits, kept):
    best = searched(bits=0.7, steep=steep, longest=0)[0].best
    assert best.bits == bits and kept <= best.kept < 1.1 * kept


@pytest.mark.parametrize(
    ("harm", "finer"), [(0.9, []), (1.1, [8.5]), (3, [9.5]), (30, [9.5])], ids=str
)
def test_floats_mend_8_bits_that_lose_too_much(harm, finer):
    search = searched(bits=harm, steep=300, longest=0)[0]
    assert [x.bits for x in search.tried[2:] if x.kept == 1] == finer
    assert search.best.bits == (32 if harm == 30 else [8, *finer][-1])


def test_cuts_take_the_floats_that_8_bits_needed():
    assert searched(bits=1.1, steep=1, longest=0)[0].best.name.endswith(
        "%, 8 bits, floats for 50% of their harm"
    )


@pytest.mark.parametrize(("cost", "bits"), [(0.6, 9.5), (0.97, 8)])
def test_more_floats_are_tried_only_while_the_file_gains(cost, bits):
    files = measured(1.3, cost=0.5, exported=True), measured(1.1, 8.5, cost=cost, exported=True)
    search = Search(1, "latency", (ORIGINAL, *files))
    assert next_step(search, (), can_cut=True, left=600, longest=0).bits == bits


def test_retraining_leaves_time_to_round_to_fewer_bits():
    tried = (
        replace(ORIGINAL, cost=8),
        measured(0.01, bits=8, cost=2, exported=True, seconds=30),
        measured(0.02, bits=4, cost=1, exported=True, seconds=90),
        measured(0.8, kept=0.5, bits=8, cost=1, exported=True, distances=(0.8, 0.8), seconds=70),
    )
    step = next_step(Search(1, "size", tried), (4,), can_cut=True, left=600, longest=math.inf)
    assert step.bits == 4 and 0 < step.seconds <= 600 - (70 - 30) - 90


@pytest.mark.parametrize(("cost", "bits"), [(1, 5.5), (2.1, 8)])
def test_a_wider_mixture_is_tried_only_if_fewer_bits_gained(cost, bits):
    tried = (
        replace(ORIGINAL, cost=8),
        Candidate(bits=8, quality=quality(0.1, 0.01, 0.1), bound=0.12, cost=2, exported=True),
        Candidate(bits=4, quality=quality(2, 0.01, 2), bound=2.02, cost=cost, exported=True),
    )
    options = {"can_cut": True, "left": 600, "longest": 0, "bits_first": True}
    assert next_step(Search(1, "latency", tried), (4, 5.5), **options).bits == bits


def test_the_rest_of_the_time_goes_to_a_cut_that_no_short_round_could_reach():
    search, _, left = searched(share=0.5, gain=0.2)
    assert left < 100 and search.best.kept < 0.58


def test_an_aim_between_a_lone_trial_and_a_mild_cut_stays_between_them():
    cuts = [
        Candidate(0.5, distances=(1.0, 1.0), trial=True),
        Candidate(0.66, distances=(0.08, 0.08)),
    ]
    assert 0.53 < kept_at(cuts, 0.25) < 0.62


def test_after_a_slow_cut_retraining_leaves_time_to_judge_it_and_make_its_file(monkeypatch):
    monkeypatch.setattr(Searcher, "_left", 400)
    tried = (Candidate(seconds=30), Candidate(bits=8, seconds=35), Candidate(bits=4, seconds=55))
    searcher = Searcher(Search(1, "size", tried), None, 900, 0)
    assert searcher._in_time(SearchStep(0.7, 4, 350)).seconds == 400 - 30 - 55
    assert searcher._in_time(SearchStep(0.7, 4, 100)).seconds == 100


@pytest.mark.parametrize(("left", "is_trial"), [(550, False), (400, True)])
def test_a_trial_that_leaves_the_bits_no_room_gets_no_file(left, is_trial):
    tried = (
        ORIGINAL,
        measured(0.25, cost=0.5, exported=True, seconds=265),
        measured(3.0, kept=0.5, distances=(3.0, 3.0), seconds=316, trial=True),
        measured(0.9, kept=0.7, distances=(0.9, 0.9), seconds=90, trial=True),
    )
    step = next_step(Search(1, "latency", tried), (), can_cut=True, left=left, longest=0)
    assert step.kept > 0.72 and step.trial == is_trial


def test_with_no_time_to_try_retraining_a_sure_gain_comes_first():
    tried = (
        ORIGINAL,
        measured(0.1, cost=0.5, exported=True, seconds=150),
        measured(4.0, kept=0.5, distances=(4.0, 4.0), seconds=170, trial=True),
        measured(0.9, kept=0.78, distances=(0.9, 0.9), seconds=90, trial=True),
        measured(0.4, kept=0.8, distances=(0.3, 0.3), cost=0.4, exported=True, seconds=240),
    )
    search, options = Search(1, "latency", tried), {"can_cut": True, "longest": math.inf}
    step = next_step(search, (), left=970, **options)
    assert 0.6 < step.kept < 0.76 and not step.seconds
    assert next_step(search, (), left=3000, **options).seconds


def test_a_first_full_cut_goes_deeper_than_a_trial_of_the_same_distance():
    cuts = [Candidate(0.7, distances=(1.0, 1.0), trial=True)]
    assert kept_at(cuts, 1.0, quick=True) == pytest.approx(0.7)
    assert 0.65 < kept_at(cuts, 1.0) < 0.69


def test_samples_that_refit_has_seen_get_a_short_round_or_none():
    tried = (
        ORIGINAL,
        measured(0.1, cost=0.5, exported=True, seconds=150),
        measured(4.0, kept=0.5, distances=(4.0, 4.0), seconds=170, trial=True),
        measured(0.85, kept=0.7, distances=(0.75, 0.75), cost=0.35, exported=True, seconds=240),
    )
    step = partial(next_step, Search(1, "latency", tried), (), can_cut=True, longest=math.inf)
    assert step(left=900).seconds > 500
    assert step(left=900, has_new_data=False) is Stop.NO_GAIN
    assert 0 < step(left=3000, has_new_data=False).seconds < 300


def test_no_trial_is_spent_on_a_cut_that_could_not_beat_plain_8_bits():
    tried = (
        ORIGINAL,
        measured(0.9, cost=0.5, exported=True, seconds=150),
        measured(30.0, kept=0.5, distances=(30.0, 30.0), seconds=170, trial=True),
    )
    step = next_step(Search(1, "latency", tried), (), can_cut=True, left=900, longest=0)
    assert step is Stop.NO_GAIN
