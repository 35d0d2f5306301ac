"""The buffer that call after call borrows."""

import asyncio

import pytest
import torch

from kvcomm.cache import pool
from kvcomm.policies import Learned
from tests.support import chat, error, stock_logits, stock_tokens, text, tiny_model, train


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(pool, "_LEAST_KEPT", 0)


def buffer_of(llm):
    return llm._engine.cache.budget.pool._kept.buffer.stack


def borrow(llm, capacity):
    """As the engine would, which lets go of a call's buffer a moment after the caller has its result."""
    llm.engine.drain()
    return llm._engine.cache.allocate(capacity)


@pytest.mark.parametrize("policy", ["prefix", "dense", "learned"])
def test_calls_take_turns_in_one_buffer_and_see_nothing_of_each_other(llm, policy):
    first = llm.prefill(chat(0, text(0, 200)), policy=policy)
    kept, buffer = first.cache.layers[0].keys.clone(), buffer_of(llm)
    for seed in range(1, 4):
        buffer.fill_(torch.nan)
        messages = chat(seed % 2, text(seed, 50 * seed))
        assert error(llm.prefill(messages, policy=policy).logits, stock_logits(llm, messages)) < 1e-4
        assert buffer_of(llm) is buffer
        assert buffer[..., :20, :].isfinite().all()
    assert first.cache.layers[0].keys.equal(kept)


def test_concurrent_calls_never_share_it(llm):
    prompts = [chat(seed, text(seed)) for seed in range(4)]

    async def together():
        return await asyncio.gather(*(llm.agenerate(each, policy="prefix", max_new_tokens=30) for each in prompts))

    assert [each.token_ids for each in asyncio.run(together())] == [stock_tokens(llm, each, 30) for each in prompts]


def test_an_audit_finds_the_same_though_later_calls_have_used_the_buffer(make_llm, monkeypatch):
    found = []
    for least in (0, 1 << 40):
        monkeypatch.setattr(pool, "_LEAST_KEPT", least)
        llm = make_llm(policy=Learned(100))
        train(llm, [0])
        with llm.request() as request:
            for system in (1, 2, 3):
                llm.prefill(chat(system, text(1, 100)), request=request)
        llm.engine.drain()
        found.append(llm.engine.stats())
    assert [(each["audited_calls"], each["buffer_bytes"] > 0) for each in found] == [(3, True), (3, False)]
    assert found[0]["audited_kl"] == pytest.approx(found[1]["audited_kl"], rel=1e-3)


def test_it_counts_against_the_budget_and_takes_an_eighth_at_most(make_llm):
    llm, held = make_llm(config={"memory": "4MB"}, policy="prefix"), []
    for seed in range(20):
        llm.prefill(chat(seed, text(seed, 1500 if seed == 10 else 400)))
        held.append(llm.engine.stats())
    assert all(0 < each["buffer_bytes"] <= 500_000 for each in held)
    assert 3_600_000 < max(each["bytes"] + each["buffer_bytes"] for each in held) <= 4_000_000
    llm.engine.reset()
    assert llm.engine.stats()["buffer_bytes"] == 0


def test_it_gives_way_to_what_a_request_has_staged(make_llm):
    llm = make_llm(tiny_model(), config={"memory": "4MB"}, policy="prefix")
    with llm.request() as request:
        while llm.engine.stats()["staged_bytes"] < 3_700_000:
            before = llm.engine.stats()["staged_bytes"]
            llm.prefill(chat(before, text(before, 200)), request=request)
            assert llm.engine.stats()["staged_bytes"] > before
        assert llm.engine.stats()["buffer_bytes"] == 0


def test_a_reply_that_outgrows_it_gives_it_back(make_llm):
    llm = make_llm(tiny_model(eos_token_id=10_000), policy=Learned(100))
    llm.prefill(chat(1, text(1, 100)))
    kept, leases = buffer_of(llm), []
    llm.model.register_forward_hook(lambda *_: leases.append(bool(llm._engine.cache.budget.pool._leases)))
    reply = llm.generate(chat(2, "bam"), max_new_tokens=kept.shape[3] + 600)
    assert (leases[0], leases[-1], len(reply.token_ids) > kept.shape[3]) == (True, False, True)
    first, second = borrow(llm, 100), borrow(llm, 100)
    assert first.buffer.stack is buffer_of(llm) is not second.buffer.stack


def test_it_evicts_no_document_that_was_accepted(make_llm):
    llm, documents = make_llm(config={"memory": "4MB"}, policy="rotate"), [text(seed, 280) for seed in range(12)]
    llm.preload(documents)
    assert llm.engine.stats()["bytes"] > 3_520_000
    for document in documents:
        assert llm.prefill(chat(1, document)).report.reused_tokens > 270
    assert llm.engine.stats()["evictions"] == 0
    assert llm.engine.stats()["bytes"] + llm.engine.stats()["buffer_bytes"] <= 4_000_000


def test_the_budget_holds_from_the_moment_that_it_grows(make_llm):
    llm = make_llm(config={"memory": "4MB"}, policy="prefix")
    for seed in range(40):
        llm.prefill(chat(seed, text(seed, 90)))
    before = llm.engine.stats()
    assert borrow(llm, 640).lease
    after = llm.engine.stats()
    assert before["bytes"] + after["buffer_bytes"] > 4_000_000 >= after["bytes"] + after["buffer_bytes"]
