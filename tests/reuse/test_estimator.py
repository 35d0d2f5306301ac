"""The control loop alone, on simulated calls whose KL is as noisy as real ones'."""

import random
from statistics import fmean

import pytest
from kvcomm.reuse.estimator import Finding, KLEstimator, exposure


def simulate(rates, max_kl, seed, steepness=1):
    """Returns each call's share recomputed, KL, and whether it was audited."""
    noise, ledger, calls = random.Random(seed), KLEstimator(), []
    for rate in rates:
        ledger = ledger.after_call(novel=False)
        share = next(share / 100 for share in range(101) if ledger.rate * exposure(share / 100, 9) < max_kl)
        kl = rate * exposure(share, 9) ** steepness * noise.gammavariate(1.5, 1 / 1.5)
        if audited := ledger.is_due(tight=share > 0, haste=noise.uniform(0.75, 1.25)):
            ledger = ledger.after_audit(Finding(kl, 1, exposure(share, 9), served=True))
        calls.append((share, kl, audited))
    return calls


@pytest.mark.parametrize("steepness", [0.75, 1, 1.5])
@pytest.mark.parametrize("max_kl", [0.02, 0.005])
@pytest.mark.parametrize("rate", [0.003, 0.03, 0.1, 0.4])
def test_the_mean_keeps_to_the_budget_even_where_the_curve_is_wrong(rate, max_kl, steepness):
    means = [fmean(kl for _, kl, _ in simulate([rate] * 100, max_kl, seed, steepness)) for seed in range(40)]
    assert min(rate, max_kl) / 3 < fmean(means) < max_kl
    assert max(means) < 1.5 * max_kl


@pytest.mark.parametrize(("rate", "most"), [(0.003, 8), (0.1, 11)])
def test_audits_are_frequent_at_first_and_seldom_later(rate, most):
    runs = [[audited for *_, audited in simulate([rate] * 400, 0.02, seed)] for seed in range(20)]
    assert all(run[:2] == [True, True] for run in runs)
    assert fmean(sum(run[:50]) for run in runs) <= most
    assert 200 / 45 < fmean(sum(run[200:]) for run in runs) < 200 / 20


def test_harder_traffic_is_noticed_by_the_next_audits():
    runs = [simulate([0.003] * 200 + [0.15] * 150, 0.02, seed) for seed in range(20)]
    assert all(run[199][0] == 0 for run in runs)
    assert fmean(kl for run in runs for _, kl, _ in run[270:]) < 0.02


def test_merged_ledgers_weigh_no_more_than_fading_allows():
    one = KLEstimator().after_audit(Finding(0.01, 1, 0.5, served=True))
    many = sum([one] * 99, one)
    assert (many.weight, many.products / many.squares, many.tally.audits) == pytest.approx((20, 0.02, 100))


def pool_of(*kls):
    pool = KLEstimator()
    for kl in kls:
        pool = pool.after_audit(Finding(kl, 1, 1, served=True), pooled=True)
    return pool


def test_a_new_route_starts_from_the_pools_rate_and_is_still_audited_soon():
    borrowed = KLEstimator().borrowing(pool_of(*[0.01] * 30))
    assert 0.01 < borrowed.rate < 0.015 < KLEstimator().borrowing(KLEstimator()).rate == KLEstimator().rate
    assert borrowed.tally.audits == 0
    calls = 0
    while not borrowed.is_due(tight=False, haste=1):
        borrowed, calls = borrowed.after_call(novel=False), calls + 1
    assert calls <= 4


def test_a_route_that_is_harder_than_the_pool_says_drops_what_it_borrowed():
    own = KLEstimator().borrowing(pool_of(*[0.01] * 30)).after_audit(Finding(0.04, 1, 1, served=True))
    assert own.rate > 0.04


def test_one_hard_route_does_not_reset_a_pool():
    assert pool_of(*[0.01] * 9, 0.2).products / pool_of(*[0.01] * 9, 0.2).squares < 0.04
