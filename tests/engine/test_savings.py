"""`saved_seconds` and `unaudited_tokens`, on a clock that ticks once for each row that the model runs."""

import gc

import pytest

from kvcomm.cache.transaction import status_of
from kvcomm.engine.cost import PassCost
from kvcomm.policies import Learned
from tests.support import chat, team_request, text


def team(llm):
    for seed in range(6):
        team_request(llm, seed, words=200)
        llm.engine.drain()


def questions_on_one_document(llm):
    """Prefix caching has the document for all but the reader's first."""
    llm.prefill(chat("writer", text(1, 500)))
    for seed in range(5):
        llm.prefill(chat("reader", text(1, 500), text(seed + 2, 10)))
        llm.engine.drain()


def preloaded(llm):
    if llm.policy.moves_kv:
        llm.preload(text(1, 300))
    llm.prefill(chat(1, text(1, 300)))


@pytest.mark.parametrize("workload", [team, questions_on_one_document, preloaded])
@pytest.mark.parametrize("policy", ["rotate", "dense", Learned(100), Learned(0.001)], ids=str)
def test_the_saving_is_the_difference_from_a_run_under_prefix(timed, workload, policy):
    llm, clock = timed("prefix")
    workload(llm)
    baseline = clock()
    assert llm.engine.stats()["saved_seconds"] == 0
    llm, clock = timed(policy)
    workload(llm)
    # Prefixes that it doesn't hold are known to 16 tokens.
    assert llm.engine.stats()["saved_seconds"] == pytest.approx(baseline - clock(), abs=16 * 5)


def test_a_prefix_in_an_open_or_discarded_request_is_one_that_prefix_caching_would_lack_too(timed):
    """The benchmarks give each policy the same prompt in a request of its own, and audits are paid from savings."""
    llm, _ = timed("rotate")
    llm.prefill(chat("writer", text(1, 500)))

    def saving(request=None):
        before = llm.engine.stats()["saved_seconds"]
        llm.prefill(chat("reader", text(1, 500)), request=request)
        return llm.engine.stats()["saved_seconds"] - before

    assert saving("failed") > 450
    llm.engine.discard_request("failed")
    with llm.request() as first, llm.request() as second:
        assert min(saving(first), saving(second)) > 450
        assert max(saving(first), saving(second)) < 16
        llm.engine.discard_request(first)
    assert saving() < 16


def test_a_request_that_nothing_holds_counts_as_discarded(make_llm):
    """Or each would stay among the owners of a forgone prefix for good."""
    llm = make_llm()
    dropped = status_of(llm._engine.cache.transactions.begin("dropped"))  # the budget doesn't hold this one
    with llm.request() as request:
        kept = status_of(request)
    del request
    gc.collect()
    assert (dropped.committed, kept.committed) == (False, True)


def test_short_passes_set_no_rate_once_a_long_prefill_has_been_timed():
    cost = PassCost(cheap_rows=8)
    for rows in (8, 40):
        cost.note_prefill(rows, 1.0)
        cost.note_dense(rows, 1.0)
        assert cost.dense_rate == (None if rows == 8 else 1 / 40)
    for rows in (1000, 40):
        cost.note_prefill(rows, 1.0)
        cost.note_dense(rows, 1.0)
        assert cost.dense_rate == 1 / 1000


def test_reuse_is_unaudited_without_a_budget_or_before_a_routes_first_audit(llm):
    def call(seed, policy):
        before = llm.engine.stats()["unaudited_tokens"]
        reused = team_request(llm, seed, words=200, policy=policy)[1].report.reused_tokens
        llm.engine.drain()
        assert reused > 300
        return (llm.engine.stats()["unaudited_tokens"] - before) / reused

    assert [call(seed, policy) for seed, policy in enumerate([Learned(100), Learned(100), "rotate"])] == [1, 0, 1]


def test_a_trial_beside_an_exact_call_leaves_a_routes_reuse_unaudited(make_llm):
    llm = make_llm(config={"audit_share": None})
    team_request(llm, 0, words=200, policy=Learned(0))
    llm.engine.drain()
    assert llm.engine.stats()["audits"] > llm.engine.stats()["audited_calls"] == 0
    reused = team_request(llm, 1, words=200, policy=Learned(100))[1].report.reused_tokens
    assert llm.engine.stats()["unaudited_tokens"] == reused > 300
