"""A policy's mistakes, and what it keeps, harm no other call."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from kvcomm import ConfigError
from kvcomm.policies import Audit, Plan, Policy, Route, State, Update
from tests.programs import eventually
from tests.support import chat, error, logit_error, stock_logits, text, tiny_model

ROUTE = Route("a", "b", "c")


@dataclass
class Own(Policy):
    make: object

    def plan(self, context):
        return self.make(context)


@dataclass(frozen=True, slots=True)
class Kept(State):
    kind = "test kept"

    value: object = 0
    nbytes: int = 100

    def shrink(self):
        raise AttributeError("a mistake")


def keeping(*states):
    updates = [Update(Kept, Route("a", "b", str(at)), lambda _, new=new: new) for at, new in enumerate(states)]
    return Own(lambda _: Plan(updates=updates))


def probe_all(context):
    return context.probe_kv([], np.arange(context.exact_tokens, len(context.tokens)), 0)


def test_a_view_that_is_kept_never_shows_a_later_calls_kv(make_llm):
    llm, views = make_llm(tiny_model(head_dim=64, num_key_value_heads=4, num_hidden_layers=4)), []
    policy = Own(lambda context: views.append(probe_all(context)) or Plan(learn=lambda view: views.append(view) or []))
    llm.prefill(chat(1, text(1, 520)), policy=policy)
    assert llm._engine.cache.budget.pool.nbytes, "the buffer should be one that the next call gets"
    seen = [view.content(0).clone() for view in views]
    llm.prefill(chat(2, text(2, 520)), salt="other")
    assert [view.layers for view in views] == [1, 4]
    assert all(view.content(0).equal(then) for view, then in zip(views, seen, strict=True))


def test_autocast_around_a_probe_reaches_no_other_call(llm):
    planning = threading.Event()

    def plan(context):
        with torch.autocast("cpu", torch.bfloat16):
            planning.set()
            eventually(lambda: llm._engine.scheduler.waiting)
            probe_all(context)
            assert torch.is_autocast_enabled("cpu")
        return Plan()

    probing = llm.stream(chat(1, text(1, 1200)), policy=Own(plan), salt="other", max_new_tokens=1)
    assert planning.wait(60)
    assert error(llm.prefill(chat(2, text(2))).logits, stock_logits(llm, chat(2, text(2)))) < 1e-4
    assert probing.result.token_ids


def test_a_plan_that_fails_while_it_is_given_up_leaves_the_engine_running(llm):
    def plan(context):
        try:
            probe_all(context)
        finally:
            raise KeyError("a mistake")

    hook = llm.model.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.prefill(chat(1, text(1)), policy=Own(plan))
    hook.remove()
    assert logit_error(llm, chat(2, text(2))) < 1e-4


def test_a_state_that_cannot_shrink_is_forgotten(make_llm):
    llm = make_llm(config={"memory": "1MB"})
    llm.prefill(chat(1, text(1)), policy=keeping(*[Kept(nbytes=400_000)] * 4))
    assert llm.engine.stats()["bytes"] <= 1_000_000
    assert logit_error(llm, chat(2, text(2)), salt="other") < 1e-4


def test_a_state_with_slots_is_saved_whole(make_llm, tmp_path):
    saving, loading = make_llm(tiny_model()), make_llm(tiny_model())
    saving.prefill(chat(1, "bam"), policy=keeping(Kept(7)))
    saving.engine.save(tmp_path / "state")
    loading.engine.load(tmp_path / "state")
    assert list(loading._engine.learned.all_of(Kept).values()) == [Kept(7)]


def test_a_state_that_json_cannot_hold_is_named_and_keeps_no_other_from_the_store(make_llm, tmp_path):
    llm = make_llm(tiny_model(), config={"store": tmp_path / "store"})
    llm.prefill(chat(1, "bam"), policy=keeping(Kept(np.int64(1)), Kept(2)))
    with pytest.raises(ConfigError, match="'test kept' has a field that JSON can't hold"):
        llm.engine.save(tmp_path / "state")
    llm.close()
    later = make_llm(tiny_model(), config={"store": tmp_path / "store"})
    assert list(later._engine.learned.all_of(Kept).values()) == [Kept(2)]


def test_no_state_can_take_the_kind_of_one_of_ours():
    with pytest.raises(ConfigError, match="'audits' is taken"):
        type("Mine", (State,), {"kind": "audits"})


def test_one_salts_audits_do_not_crowd_out_anothers_and_an_exact_call_adds_no_kl(llm, monkeypatch):
    monkeypatch.setattr("kvcomm.engine.scheduler._PAUSE", 3600)
    for salt in "AAB":
        llm.prefill(chat(1, text(salt)), salt=salt, policy=Own(lambda _: Plan(audit=Audit(routes=[ROUTE]))))
    llm.engine.drain()
    stats = llm.engine.stats()
    assert {route["salt"]: route["audits"] for route in stats["routes"]} == {"A": 2, "B": 1}
    assert stats["audited_calls"] == 0
