"""Which rows go into which pass, seen from the model's side."""

import random
import threading
from contextlib import contextmanager

import pytest

from kvcomm import Cancelled
from tests.families import build
from tests.programs import eventually
from tests.support import chat, logit_error, stock_tokens, text, tiny_model

LONG = chat("long", text("long", 1800))


@pytest.fixture
def llm(make_llm):
    """It never ends a reply by itself."""
    return make_llm(tiny_model(eos_token_id=10_000), policy="prefix")


def record_passes(llm):
    """Each pass's positions."""
    passes = []
    llm.model.register_forward_pre_hook(
        lambda _, args, kwargs: passes.append(kwargs["position_ids"][0].tolist()), with_kwargs=True
    )
    return passes


@contextmanager
def held(llm):
    """The engine's next pass waits until the block ends, so that all the calls made in it arrive during that pass."""
    begun, going = threading.Event(), threading.Event()
    hook = llm.model.register_forward_pre_hook(lambda *_: (begun.set(), going.wait(60), None)[-1])
    try:
        yield lambda: begun.wait(60)
    finally:
        hook.remove()
        going.set()


def test_a_running_stream_gets_a_token_in_every_pass_of_a_long_prefill(llm):
    wanted, passes = stock_tokens(llm, LONG, 2), record_passes(llm)
    with llm.stream(chat(1, "bam"), max_new_tokens=1900) as running:
        next(running)
        assert llm.generate(LONG, max_new_tokens=2).token_ids == wanted
    chunks = [each for each in passes[1:] if len(each) > 2]
    assert len(chunks) >= 5
    assert [each[0] - chunks[0][0] for each in chunks] == list(range(len(chunks)))
    assert [at for each in chunks for at in each[1:]] == list(range(chunks[-1][-1] + 1))
    assert len(chunks[0]) > len(chunks[-2])  # later tokens cost more


@pytest.mark.parametrize("short", ["new", "long but stored"])
def test_a_short_call_overtakes_a_long_one_which_computes_nothing_twice(llm, short):
    messages, ended = chat(1, "bam") if short == "new" else chat(1, text(1, 1900)), []
    if short != "new":
        llm.prefill(messages)
    passes = record_passes(llm)
    with held(llm) as has_begun:
        streams = {"long": llm.stream(LONG, max_new_tokens=1)}
        assert has_begun()
        streams["short"] = llm.stream(messages, max_new_tokens=1)
        for name, stream in streams.items():
            stream._future.add_done_callback(lambda _, name=name: ended.append((name, len(passes))))
    llm.engine.drain()
    assert ended[0] == ("short", 2)
    assert sum(map(len, passes)) == sum(stream.result.report.computed_tokens for stream in streams.values())


def test_short_calls_that_never_stop_coming_leave_a_long_one_its_share(llm):
    passes = record_passes(llm)
    with held(llm) as has_begun:
        long = llm.stream(LONG, max_new_tokens=1)
        assert has_begun()
        shorts = [llm.stream(chat(seed, text(seed, 150)), max_new_tokens=1) for seed in range(12)]
    assert [len(each.result.token_ids) for each in (long, *shorts)] == [1] * 13
    reached = [max(each) for each in passes if max(each) > 200]
    assert reached == sorted(set(reached))
    assert [max(each) > 200 for each in passes[: len(reached)]] == [True] * len(reached)


def test_cancelling_a_long_prefill_takes_effect_within_its_chunk(llm):
    passes = record_passes(llm)
    with held(llm) as has_begun:
        stream = llm.stream(LONG)
        assert has_begun()
        stream.close()
    llm.engine.drain()
    assert (len(passes), llm.engine.stats()["bytes"], llm.engine.stats()["buffer_bytes"]) == (1, 0, 0)
    with pytest.raises(Cancelled):
        _ = stream.result


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v2", "gpt2", "lfm2"])
@pytest.mark.filterwarnings("ignore:the KV of")
def test_eight_calls_in_any_mix_of_prefill_decoding_and_reuse_give_the_tokens_that_they_give_alone(make_llm, family):
    llm, draws = make_llm(build(family, eos_token_id=10_000), policy="prefix"), random.Random(family)
    shared = text("shared", 450)
    calls = [
        (chat(number % 3, *[shared][: number % 2], text(number, draws.choice([3, 60, 500]))), draws.randint(1, 30))
        for number in range(8)
    ]
    wanted, passes = [stock_tokens(llm, *call) for call in calls], record_passes(llm)
    llm.prefill(calls[1][0])
    streams = []
    for messages, limit in calls:
        streams.append(llm.stream(messages, max_new_tokens=limit))
        if draws.random() < 0.4:
            next(streams[-1], None)
    assert [stream.result.token_ids for stream in streams] == wanted
    assert streams[1].result.report.exact_tokens > 450
    assert max(map(len, passes)) < 400


def test_short_prompts_that_arrive_together_share_a_pass(llm):
    passes = record_passes(llm)
    with held(llm) as has_begun:
        streams = [llm.stream(chat(0, "bam"), max_new_tokens=1)]
        assert has_begun()
        streams += [llm.stream(chat(seed, "bam"), max_new_tokens=2) for seed in range(1, 5)]
    llm.engine.drain()
    assert list(map(len, passes[1:])) == [sum(each.result.report.computed_tokens for each in streams[1:]), 4]


@pytest.mark.parametrize("together", ["one request", "no decoding"])
def test_a_call_waits_for_a_prefill_that_it_can_reuse(llm, together):
    options = {"request": "uid", "max_new_tokens": 50} if together == "one request" else {"max_new_tokens": 1}
    with held(llm) as has_begun:
        streams = [llm.stream(chat(0, text(1, 500)), policy="rotate", **options)]
        assert has_begun()
        streams += [llm.stream(chat(seed, text(1, 500)), policy="rotate", **options) for seed in (1, 2)]
    assert [stream.result.report.reused_tokens for stream in streams] == [0, 500, 500]


@pytest.mark.parametrize(("policy", "shared"), [("rotate", False), ("prefix", True), ("dense", True)])
def test_a_call_does_not_wait_for_a_prefill_that_is_of_no_use_to_it(llm, policy, shared):
    passes, options = record_passes(llm), {"policy": policy, "max_new_tokens": 1}
    with held(llm) as has_begun:
        first = llm.stream(chat(0, "bam"), **options)
        assert has_begun()
        streams = [llm.stream(chat(seed, text(shared or seed, 40)), **options) for seed in (2, 3, 4)]
    computed = sum(each.result.report.computed_tokens for each in streams)
    assert list(map(len, passes)) == [first.result.report.computed_tokens, computed]


def test_closing_is_not_lost_if_it_comes_as_the_loop_begins_a_turn(llm):
    core, woken, turning = llm._engine.core, llm._engine.scheduler.woken, threading.Event()
    woken.clear = lambda: (turning.set(), eventually(lambda: core.stopped and woken.is_set()), type(woken).clear(woken))
    woken.set()
    assert turning.wait(60)
    (closing := threading.Thread(target=llm.close, daemon=True)).start()
    closing.join(20)
    assert not closing.is_alive()


def watch_memory(llm):
    """How many calls are running in each pass, and the bytes that are then held."""
    seen = []

    def look(*_):
        if threading.current_thread() is not llm._engine.core.thread:
            return  # a test's own run of the stock model, while the engine may be letting go of a call
        stats = llm.engine.stats()
        buffers = sum(each.kv.buffer.stack.nbytes for each in llm._engine.scheduler.running)
        seen.append((len(llm._engine.scheduler.running), stats["bytes"] + buffers, stats["buffer_bytes"]))

    llm.model.register_forward_hook(look)
    return seen


def test_running_calls_count_against_memory_and_those_that_do_not_fit_wait(make_llm):
    llm = make_llm(tiny_model(eos_token_id=10_000), config={"memory": 400_000}, policy="prefix")
    for seed in range(10):
        llm.prefill(chat(seed, text(seed)))
    assert llm.engine.stats()["bytes"] > 330_000
    seen = watch_memory(llm)
    streams = [llm.stream(chat(seed, "bam"), max_new_tokens=60) for seed in range(10, 16)]
    assert [len(stream.result.token_ids) for stream in streams] == [60] * 6
    assert max(calls for calls, _, _ in seen) == 2
    assert max(nbytes for _, nbytes, _ in seen) <= 400_000
    assert min(reported for _, _, reported in seen) > 60_000


def test_a_call_that_is_larger_than_memory_runs_alone_and_evicts_nothing_for_its_buffer(make_llm):
    llm = make_llm(tiny_model(eos_token_id=10_000), config={"memory": 200_000}, policy="prefix")
    llm.prefill(chat(1, text(1)))
    before, seen = llm.engine.stats()["bytes"], watch_memory(llm)
    request = llm.request()
    streams = [llm.stream(chat(seed, text(seed, 600)), max_new_tokens=3, request=request) for seed in (2, 3)]
    assert [len(stream.result.token_ids) for stream in streams] == [3, 3]
    assert {calls for calls, _, _ in seen} == {1}
    assert seen[0][1] > before + 400_000
    assert logit_error(llm, chat(1, text(1))) < 1e-4


def test_a_reply_that_cannot_grow_is_preempted_and_keeps_what_it_has_computed(make_llm):
    llm = make_llm(tiny_model(eos_token_id=10_000), config={"memory": 1_900_000}, policy="dense")
    prompts = [chat(seed, "bam") for seed in range(2)]
    wanted, passes = [stock_tokens(llm, each, 600) for each in prompts], record_passes(llm)
    with held(llm):
        streams = [llm.stream(each, max_new_tokens=600) for each in prompts]
    assert [stream.result.token_ids for stream in streams] == wanted
    assert sum(map(len, passes)) == sum(stream.result.report.prompt_tokens + 599 for stream in streams)
    assert 500 < sum(len(each) == 2 for each in passes) < 520 < 150 + 500 < len(passes)


def test_an_exit_in_a_hook_goes_to_the_callers_and_the_engine_goes_on(llm):
    def leave(*_):
        raise SystemExit(3)

    with llm.model.register_forward_hook(leave), pytest.raises(SystemExit):
        llm.prefill(chat(1, "bam"))
    assert logit_error(llm, chat(1, "bam")) < 1e-4
    eventually(llm._engine.scheduler.is_empty)
