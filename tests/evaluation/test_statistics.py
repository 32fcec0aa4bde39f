import bisect
import math

import numpy as np
import pytest
from scipy import optimize, stats

from adapterctl.evaluation.scores import Series
from adapterctl.evaluation.statistics import RISK, Flips, compare

NOISES = {  # Each has a mean of 0. The last three are damage that falls on a few items.
    "normal": lambda rng, n: rng.normal(size=n),
    "heavy tails": lambda rng, n: rng.standard_t(3, size=n),
    "exponential": lambda rng, n: 1 - rng.exponential(size=n),
    "log-normal": lambda rng, n: math.exp(0.125) - rng.lognormal(0, 0.5, size=n),
    "one in twenty": lambda rng, n: rng.normal(size=n) + 0.2 - 4 * (rng.random(n) < 0.05),
}


def flips(gained, lost, items):
    before = [0] * gained + [1] * (items - gained)
    after = [1] * (items - lost) + [0] * lost
    return compare(Series.of(before), Series.of(after))


@pytest.mark.parametrize("noise", NOISES)
def test_a_true_regression_at_the_margin_passes_at_most_one_time_in_twenty(noise):
    rng, margin, items, trials = np.random.default_rng(0), 0.1, 60, 4000
    before = Series.of(rng.normal(size=items))
    runs = (before.values - margin + 0.3 * NOISES[noise](rng, items) for _ in range(trials))
    passed = sum(compare(before, Series.of(run)).lower(RISK) >= -margin for run in runs)
    assert 0.005 < passed / trials <= 0.05


def test_so_does_one_in_bits_per_byte_where_items_differ_in_length():
    rng, margin, passed = np.random.default_rng(0), 0.03, 0
    for _ in range(2000):
        nbytes, rates = rng.integers(20, 900, 60), rng.uniform(0.5, 2, 60)
        worse = rates + margin - 0.04 * NOISES["log-normal"](rng, 60)
        gain = compare(Series(rates, nbytes), Series(worse, nbytes), sign=-1)
        passed += gain.lower(RISK) >= -margin
    assert 0.005 < passed / 2000 <= 0.05


@pytest.mark.parametrize("items", [30, 150, 400, 1800])
@pytest.mark.parametrize("flipped", [0.02, 0.05, 47 / 400])
def test_for_accuracy_that_holds_summed_over_every_possible_sample(items, flipped):
    margin, chance = 0.02, 0.0
    likely = np.flatnonzero(stats.binom.pmf(range(items + 1), items, flipped) > 1e-6)
    for n in likely.tolist():
        bounds = [Flips((2 * won - n) / items, 0, items, n / items) for won in range(n + 1)]
        fewest = bisect.bisect_left(bounds, -margin, key=lambda gain: gain.lower(RISK))
        enough = stats.binom.sf(fewest - 1, n, (flipped - margin) / 2 / flipped)
        chance += stats.binom.pmf(n, items, flipped) * enough
    assert chance <= 0.05


def test_the_bound_on_accuracy_is_tangos_with_the_likelihood_maximised_numerically():
    gained, lost, items = 21, 26, 400
    bound = flips(gained, lost, items).lower(RISK)

    def misfit(loses):
        shares = [loses + bound, loses, 1 - 2 * loses - bound]
        return -stats.multinomial.logpmf([gained, lost, items - gained - lost], items, shares)

    loses = optimize.minimize_scalar(misfit, bounds=(-bound, 0.4), options={"xatol": 1e-9}).x
    deviation = math.sqrt(items * (2 * loses + bound * (1 - bound)))
    assert (gained - lost - items * bound - 0.5) / deviation == pytest.approx(1.64485, abs=1e-4)


def test_continuous_bounds_contain_students_and_near_them_as_items_grow():
    rng = np.random.default_rng(1)
    for items, slack in ((20, 1.6), (20_000, 1.02)):
        before = rng.normal(size=items)
        after = before + rng.normal(0.1, 0.5, items)
        low, high = stats.ttest_rel(after, before).confidence_interval(0.9)
        gain = compare(Series.of(before), Series.of(after))
        assert 1 <= (gain.mean - gain.lower(RISK)) / (gain.mean - low) < slack
        assert 1 - 1e-9 <= (gain.upper(RISK) - gain.mean) / (high - gain.mean) < slack


@pytest.mark.parametrize("exponential", [False, True])
def test_a_ratios_standard_error_is_the_bootstraps(exponential):
    rng = np.random.default_rng(2)
    units, rates = rng.integers(5, 200, 400), rng.uniform(1, 3, 400)
    pair = [Series(r, units, exponential) for r in (rates, rates * rng.normal(1.05, 0.05, 400))]
    draws = [[s.take(draw).score for s in pair] for draw in rng.integers(400, size=(2000, 400))]
    assert compare(*pair).spread / 20 == pytest.approx(np.diff(draws).std(), rel=0.05)


@pytest.mark.parametrize("values", [[0, 1], [0.2, 1.0]])
def test_no_discordant_items_is_weak_evidence_until_there_are_many(values):
    def bound(items):
        return compare(*[Series.of(values * (items // 2))] * 2).lower(RISK)

    assert bound(20) < -0.02 < bound(400) <= 0.05 ** (1 / 400) - 1  # The exact bound.


def test_two_points_need_about_1800_items_when_47_of_400_flip():
    even = Flips(0, math.sqrt(47 / 400), 400, 47 / 400)
    needed = even.items_to_clear(-0.02, RISK)
    assert 1750 < needed < 1950
    samples = np.random.default_rng(3).multinomial(needed, [47 / 800, 47 / 800, 353 / 400], 500)
    passed = [flips(gained, lost, needed).lower(RISK) >= -0.02 for gained, lost, _ in samples]
    assert np.mean(passed) == pytest.approx(0.8, abs=0.05)
    assert even.items_to_clear(0, RISK) is None
