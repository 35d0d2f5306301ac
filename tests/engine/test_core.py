import asyncio
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from kvcomm import Cancelled, InvalidRequest
from kvcomm.policies import Anchor
from tests.support import chat, logit_error, stock_tokens, team_request, text, tiny_model

LONG = 1500  # tokens: far more than are decoded before a test cancels


class Injected(Exception):
    pass


@pytest.fixture
def llm(make_llm):
    """It never ends a reply by itself."""
    return make_llm(tiny_model(eos_token_id=10_000), config={"memory": "5MB"}, policy="anchor")


def count_passes(llm):
    threads = []
    llm.model.register_forward_hook(lambda *_: threads.append(threading.get_ident()))
    return threads


def test_one_thread_runs_concurrent_calls_and_each_gets_its_own_tokens(llm):
    prompts = [chat(seed % 2, text(seed)) for seed in range(6)]
    wanted = [stock_tokens(llm, messages, 10) for messages in prompts]
    threads = count_passes(llm)

    async def together():
        return await asyncio.gather(*(llm.agenerate(each, policy="prefix", max_new_tokens=10) for each in prompts))

    assert [reply.token_ids for reply in asyncio.run(together())] == wanted
    assert len(set(threads)) == 1


def test_a_short_call_does_not_wait_for_a_long_one(llm):
    with llm.stream(chat(1, "bam"), max_new_tokens=LONG):
        llm.generate(chat(2, "dam"), max_new_tokens=2)
        assert llm.engine.stats()["calls"] == 1


@pytest.mark.parametrize("same_request", [True, False])
def test_a_call_reuses_the_prompt_of_one_that_is_still_decoding_only_in_its_own_request(llm, same_request):
    with llm.request() as request, llm.stream(chat(1, text(1)), request=request, max_new_tokens=LONG):
        options = {"request": request if same_request else None, "policy": "rotate"}
        assert (llm.prefill(chat(2, text(1)), **options).report.reused_tokens >= 40) == same_request
        assert not same_request or logit_error(llm, chat(1, text(1)), **options) < 1e-4


async def cancel_soon(llm, **options):
    task = asyncio.create_task(llm.agenerate(chat(1, text(1)), max_new_tokens=LONG, **options))
    await asyncio.sleep(0.02)
    task.cancel()
    await task


@pytest.mark.parametrize("how", ["close", "drop", "task"])
def test_a_cancelled_call_stops_decoding_and_leaves_nothing(llm, how):
    passes = count_passes(llm)
    if how == "task":
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(cancel_soon(llm))
    else:
        stream = llm.stream(chat(1, text(1)), max_new_tokens=LONG)
        next(stream)
        if how == "close":
            stream.close()
            assert list(stream) == []
            with pytest.raises(Cancelled):
                _ = stream.result
        del stream
    llm.engine.drain()
    assert len(passes) < LONG
    assert llm.engine.stats()["bytes"] == 0


def test_closing_the_engine_cancels_calls_under_way(llm):
    streams = [llm.stream(chat(seed, "bam"), max_new_tokens=LONG) for seed in range(3)]
    llm.engine.close()
    for stream in streams:
        with pytest.raises(Cancelled, match="closed"):
            list(stream)


def test_a_call_from_the_engines_thread_is_an_error_and_no_deadlock(llm):
    llm.model.register_forward_hook(lambda *_: llm.prefill(chat(1, "bam")))
    with pytest.raises(InvalidRequest, match="running it"):
        llm.prefill(chat(2, "dam"))


def test_8_threads_with_exceptions_and_cancellations_leave_no_request_state(llm):
    faults = random.Random(0)

    def sometimes_fail(*_):
        if faults.random() < 0.03:
            raise Injected

    def work(thread):
        outcomes, choices = set(), random.Random(thread)
        for number in range(15):
            way = choices.choice(["finish", "finish", "raise", "close", "task"])
            with suppress(Injected, asyncio.CancelledError), llm.request() as request:
                team_request(llm, f"{thread} {number}", request, policy=Anchor(threshold=0.9))
                if way == "raise":
                    outcomes.add(way)
                    raise Injected
                if way == "task":
                    outcomes.add(way)
                    asyncio.run(cancel_soon(llm, request=request))
                with llm.stream(
                    chat(thread, "bam"), request=request, max_new_tokens=LONG if way == "close" else 4
                ) as stream:
                    next(stream, None) if way == "close" else list(stream)
                outcomes.add(way)
        return outcomes

    hook = llm.model.model.layers[1].register_forward_hook(sometimes_fail)
    with ThreadPoolExecutor(8) as pool:
        assert set().union(*pool.map(work, range(8))) == {"finish", "raise", "close", "task"}
    llm.engine.drain()
    hook.remove()
    stats = llm.engine.stats()
    assert (stats["open_requests"], stats["staged_bytes"]) == (0, 0)
    assert stats["anchors"] > 0
    assert stats["bytes"] <= stats["memory"]
    assert logit_error(llm, chat(1, text(1)), policy="prefix") < 1e-4
    llm.engine.reset()
    assert llm.engine.stats()["bytes"] == 0


def test_a_call_in_a_forked_process_is_an_error_and_no_hang(llm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(InvalidRequest, match="fork"):
            llm.prefill(chat(1, "bam"))
