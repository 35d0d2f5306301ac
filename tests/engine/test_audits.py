import threading

import pytest

from kvcomm.engine.audit import Audit
from kvcomm.policies import Learned
from tests.support import chat, measured_kl, team_request, text

PASSAGE = text("passage", 700)


@pytest.fixture
def llm(make_llm):
    llm = make_llm(policy=Learned(max_kl=100))
    llm.prefill(chat(0, PASSAGE))
    return llm


def audits(llm):
    llm.engine.drain()
    return llm.engine.stats()["audits"]


def peek(llm, messages):
    """What the next call will be served."""
    request = llm.request()
    found = llm.prefill(messages, request=request)
    llm.engine.discard_request(request)
    return found


@pytest.mark.parametrize("call", ["generate", "replay"])
def test_an_audit_measures_the_kl_of_what_was_served_along_the_reply(llm, call):
    messages = chat(1, PASSAGE)
    served = peek(llm, messages)
    reply = llm.generate(messages, max_new_tokens=40) if call == "generate" else llm.replay(messages, text(1, 5))
    assert audits(llm) == 1
    stats = llm.engine.stats()
    assert stats["audited_kl"] == pytest.approx(measured_kl(llm, messages, served, reply.token_ids[:32]), rel=1e-3)
    assert stats["routes"][0]["audited_kl"] == stats["audited_kl"] > 1e-3
    assert stats["audit_seconds"] > 0


def test_nothing_is_audited_or_learned_until_the_request_commits(llm):
    for uid in ("kept", "dropped"):
        llm.prefill(chat(uid, PASSAGE), agent=uid, request=uid)
    assert (audits(llm), llm.engine.stats()["learned_bytes"]) == (0, 0)
    llm.engine.discard_request("dropped")
    llm.engine.finalize_request("kept")
    assert audits(llm) == 1
    assert [route["reader"] for route in llm.engine.stats()["routes"]] == ["kept"]
    assert llm.engine.stats()["staged_bytes"] == 0


def test_an_audit_starts_by_itself_and_gives_way_to_a_call_in_the_middle_of_a_pass(llm):
    messages, passes = chat(1, PASSAGE), []
    served, auditing, called = peek(llm, messages), threading.Event(), threading.Event()
    request = llm.request()
    llm.prefill(messages, request=request)

    def first_layer(module, arguments):
        passes.append(arguments[0].shape[1])
        auditing.set()
        assert called.wait(60)

    llm.model.model.layers[0].register_forward_pre_hook(first_layer)
    llm.model.model.layers[1].register_forward_pre_hook(lambda *_: passes.append("deeper"))
    llm.engine.finalize_request(request)
    assert auditing.wait(60)
    stream = llm.stream(chat(2, "bam"), max_new_tokens=1)
    called.set()
    computed = stream.result.report.computed_tokens
    assert passes[:3] == [512, computed, "deeper"]
    assert audits(llm) == 1
    assert llm.engine.stats()["audited_kl"] == pytest.approx(measured_kl(llm, messages, served), rel=1e-3)


def test_a_caller_that_never_pauses_still_gets_audits(llm, monkeypatch):
    monkeypatch.setattr("kvcomm.engine.worker._PAUSE", 3600)
    llm.prefill(chat(1, PASSAGE))
    seen = []
    for seed in range(5):
        seen.append(llm.engine.stats()["audits"])
        llm.prefill(chat(2, text(seed, 5)))
    assert seen == [0, 0, 0, 0, 1]


def test_audits_that_earlier_ones_have_made_needless_are_skipped(llm):
    with llm.request() as request:
        for seed in range(12):
            team_request(llm, seed, request)
    assert 2 <= audits(llm) <= 4


def test_an_audit_that_fails_harms_no_call_and_no_later_audit(llm, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Audit, "_dense", lambda self: 1 / 0)
        llm.prefill(chat(1, PASSAGE))
        assert (audits(llm), llm.engine.stats()["dropped"]) == (0, 1)
    llm.prefill(chat(1, PASSAGE))
    assert audits(llm) == 1


def test_a_prompt_that_fills_the_context_is_audited_as_far_as_there_is_room(llm):
    spare = 2048 - llm.prefill(chat(1, PASSAGE, "bam"), policy="rotate").report.prompt_tokens
    found = llm.prefill(chat(1, PASSAGE, "bam " + text(2, spare)), agent="full")
    assert found.report.prompt_tokens == 2048
    assert (audits(llm), llm.engine.stats()["dropped"]) == (1, 0)


def test_reset_and_close_drop_waiting_audits(llm, monkeypatch):
    monkeypatch.setattr("kvcomm.engine.worker._PAUSE", 3600)
    monkeypatch.setattr(Audit, "run", lambda self: ran.append(self))
    ran = []
    for end in (llm.engine.reset, llm.engine.close):
        team_request(llm, 1)
        end()
        llm.engine.drain()
    assert (ran, llm.engine.stats()["bytes"]) == ([], 0)


def test_waiting_audits_do_not_crowd_out_preloaded_documents(make_llm):
    llm = make_llm(config={"memory": "4MB"})
    documents = [text(seed, 200) for seed in range(6)]
    llm.preload(documents)
    with llm.request() as request:
        for number in range(8):
            llm.prefill(chat(number, *documents[:3], "bam?"), request=request)
    assert (audits(llm) > 0, llm.engine.stats()["evictions"]) == (True, 0)


def test_an_audit_that_the_budget_cannot_hold_is_counted_as_dropped(make_llm):
    llm = make_llm(config={"memory": "900kB"})
    llm.prefill(chat(0, PASSAGE))
    assert llm.prefill(chat(1, PASSAGE)).report.reused_tokens
    assert (audits(llm), llm.engine.stats()["dropped"]) == (0, 1)


def test_an_audit_is_charged_for_the_evicted_kv_that_it_keeps_alive(llm):
    llm.prefill(chat(1, PASSAGE), request="open")
    memory, before = llm.engine._memory, llm.engine.stats()
    memory.remove({each.segment for each in memory.match(llm._codec.encode_chat(chat(2, PASSAGE)), "", None).others})
    after = llm.engine.stats()
    assert (after["bytes"], after["segments"]) == (before["bytes"], before["segments"] - 1)
    llm.engine.finalize_request("open")
    assert audits(llm) == 1
    assert llm.engine.stats()["bytes"] < before["bytes"] - 1_000_000
