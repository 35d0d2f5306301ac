"""Near ties: a greedy reply that comes to one over reused KV goes on from exact KV."""

from dataclasses import dataclass, field
from math import inf

import numpy as np
import pytest
import torch

from kvcomm import ConfigError
from kvcomm.policies import Audit, Decoded, Learned, Plan, Policy, Reuse
from kvcomm.policies.learned.answers import Answers
from kvcomm_agents.bench.scoring import generate_along
from tests.families import build
from tests.support import (
    chat,
    error,
    logit_error,
    positions,
    stock_ids,
    stock_pass,
    stock_tokens,
    text,
    tiny_model,
)


@dataclass
class Guarded(Policy):
    min_margin: float
    replies: list = field(default_factory=list)

    def plan(self, context):
        return Plan(
            reuse=[Reuse(each) for each in context.texts],
            audit=Audit(routes=[context.route(each) for each in context.texts]),
            min_margin=self.min_margin,
            after_reply=self.replies.append,
        )


def stored(llm, seed, words=150):
    """Messages whose passage another agent has read."""
    llm.prefill(chat("writer", passage := text(seed, words)), agent="writer", policy="prefix")
    return chat("reader", passage, text(("question", seed), 5))


def unkept(llm, call, messages, **options):
    found = call(messages, request=(request := llm.request()), **options)
    llm.engine.discard_request(request)
    return found


def margins(llm, messages, reply):
    """Before each token of `reply`, by the stock model on top of the reused KV."""
    found = unkept(llm, llm.prefill, messages, policy=Guarded(0))
    later = stock_pass(llm.model, torch.tensor([reply]), found.cache, found.input_ids.shape[1])
    best = torch.cat([found.logits[None], later[:-1]]).topk(2).values
    return (best[:, 0] - best[:, 1]).tolist()


@torch.no_grad()
def stock_logits_along(llm, messages, reply):
    ids = stock_ids(llm.tokenizer, messages)
    return llm.model(torch.cat([ids, torch.tensor([reply[:-1]])], 1)).logits[0, ids.shape[1] - 1 :]


def late_tie(llm, seed):
    """Messages, their unguarded reply, the place of its least margin, and a `min_margin` that only that is under."""
    messages = stored(llm, seed)
    plain = unkept(llm, llm.generate, messages, policy=Guarded(0), max_new_tokens=24).token_ids
    found = margins(llm, messages, plain)[:16]
    return messages, plain, found.index(min(found)), sum(sorted(found)[:2]) / 2


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_reply_is_the_stock_models_from_its_first_near_tie_on_and_leaves_exact_kv(make_llm, family):
    llm, places, changed = make_llm(build(family)), set(), 0
    for seed in range(6):
        messages, plain, at, least = late_tie(llm, seed)
        reply = llm.generate(messages, policy=Guarded(least), max_new_tokens=24)
        assert reply.token_ids[:at] == plain[:at]
        assert reply.token_ids[at:] == stock_logits_along(llm, messages, reply.token_ids).argmax(-1)[at:].tolist()
        report = reply.report
        assert (report.reused_tokens, report.exact_tokens + report.computed_tokens) == (0, report.prompt_tokens)
        assert len(positions(report, "near tie")) > 50
        computed = unkept(llm, llm.prefill, messages, policy="prefix").report.computed_tokens
        assert computed == 1 if family == "llama" else computed < 16  # a hybrid goes on from its last snapshot
        assert logit_error(llm, messages, policy="prefix") < 1e-4
        places, changed = places | {at}, changed + (reply.token_ids != plain)
    assert len(places) > 2
    assert changed > 2


def test_a_tie_among_accepted_drafts_drops_the_rest_of_them(llm):
    """The unguarded reply is stored, so it is drafted."""
    accepted = 0
    for seed in range(6):
        messages, plain, at, least = late_tie(llm, seed)
        llm.replay(chat(("other", seed), "bam"), llm.tokenizer.decode(plain), policy="prefix")
        before = llm.engine.stats()["accepted_tokens"]
        reply = llm.generate(messages, policy=Guarded(least), max_new_tokens=24).token_ids
        assert reply == plain[:at] + stock_logits_along(llm, messages, reply).argmax(-1)[at:].tolist()
        accepted += llm.engine.stats()["accepted_tokens"] - before
    assert accepted


def test_clear_leads_later_ties_and_sampled_replies_keep_their_reuse(llm):
    messages, plain, at, _ = late_tie(llm, 0)
    policy = Guarded(0.99 * margins(llm, messages, plain)[at])
    reply = unkept(llm, llm.generate, messages, policy=policy, max_new_tokens=100)
    assert min(margins(llm, messages, reply.token_ids)[16:]) < policy.min_margin
    assert reply.report.reused_tokens
    assert policy.replies == [Decoded(False, False, pytest.approx(policy.min_margin / 0.99, abs=1e-4))]
    sampled = Guarded(inf)
    assert llm.generate(messages, policy=sampled, temperature=1, seed=0, max_new_tokens=4).report.reused_tokens
    assert not sampled.replies


def test_a_call_that_was_made_exact_saves_nothing_and_is_not_audited_as_reuse(timed):
    llm, _ = timed("prefix", audit_share=None)
    llm.prefill(chat("warm", text("warm", 400)), policy="prefix")
    for seed, least in enumerate((inf, 0)):
        messages = stored(llm, seed)
        reply = llm.generate(messages, policy=Guarded(least), max_new_tokens=8)
        llm.engine.drain()
        stats = llm.engine.stats()
        assert stats["audited_calls"] == stats["reusing_calls"] == seed
        assert stats["tied_calls"] == 1
        assert (reply.token_ids == stock_tokens(llm, messages, 8)) == bool(least)
        assert seed or (stats["unaudited_tokens"], stats["saved_seconds"] < 0) == (0, True)


def test_the_benchmarks_score_the_logits_that_the_reply_was_chosen_from(llm):
    for seed in range(3):
        messages, plain, at, least = late_tie(llm, seed)
        wanted = unkept(llm, llm.generate, messages, policy=Guarded(least), max_new_tokens=24).token_ids
        reply, logits = generate_along(llm, messages, np.array(plain), 24, policy=Guarded(least))
        assert reply.token_ids == wanted
        dense = stock_logits_along(llm, messages, plain)
        assert error(logits[at:], dense[at:]) < 1e-4
        assert not at or error(logits[:at], dense[:at]) > 0.01


def test_tokens_that_a_grammar_forces_are_not_among_those_that_are_watched(llm):
    key, policy = text("key", 30), Guarded(100)
    schema = {"properties": {key: {"enum": ["bam", "dam"]}}, "required": [key], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "object", **schema}}}
    reply = llm.generate(stored(llm, 0), policy=policy, response_format=wanted, max_new_tokens=100)
    assert len(reply.token_ids) > 30
    assert (policy.replies[0].short, policy.replies[0].finished, reply.report.reused_tokens) == (True, True, 0)


def test_a_margin_that_is_no_number_is_refused(llm):
    with pytest.raises(ConfigError, match="min_margin must be a number"):
        llm.generate(stored(llm, 0), policy=Guarded("1"))


def ask(llm, seeds, agent="reader", **options):
    """For each call: whether it gave the stock model's tokens, and its report."""
    found = []
    for seed in seeds:
        messages = stored(llm, seed, 400)
        reply = llm.generate(messages, agent=agent, max_new_tokens=20, **options)
        found.append((reply.token_ids == stock_tokens(llm, messages, len(reply.token_ids)), reply.report))
    return found


def test_learned_settles_the_ties_of_short_answers_and_stops_reusing_where_all_have_one(make_llm):
    """This model's logits are nearly even, so each reply has a near tie."""
    llm, short = make_llm(tiny_model(initializer_range=0.04)), {"stop": [" "]}
    assert all(report.reused_tokens for _, report in ask(llm, range(6), "essayist")[3:])
    first, *later = ask(llm, range(10, 22), **short)
    assert first[1].reused_tokens
    assert all(same and not report.reused_tokens for same, report in later[1:])
    assert positions(later[0][1], "came to a near tie")
    assert positions(later[-1][1], "short replies here")
    assert positions(ask(llm, [30], "newcomer", **short)[0][1], "near tie")
    assert ask(llm, [31], "essayist")[0][1].reused_tokens
    assert ask(llm, [32], policy=Learned(max_kl=0.2), **short)[0][1].reused_tokens


def test_until_it_is_audited_a_route_with_short_replies_recomputes_more(make_llm):
    def reused(**ending):
        llm = make_llm(tiny_model(initializer_range=0.04), config={"audit_share": 0})
        ask(llm, range(4), policy=Learned(0.1), **ending)
        return llm.prefill(stored(llm, 9, 400), agent="reader", policy=Learned(0.15)).report.reused_tokens

    assert 0 < reused(stop=[" "]) < reused() - 20


def test_the_margin_to_trust_follows_the_expected_kl_and_clear_answers_bring_reuse_back():
    answers = Answers()
    assert answers.min_margin(0.01) == 0
    for _ in range(8):
        answers = answers.after(Decoded(True, True, 0.2))
    assert [answers.min_margin(kl) for kl in (0.0001, 0.01, 0.05)] == pytest.approx([0.1, 1, 1])
    assert (answers.tie_chance(0.0001), answers.tie_chance(0.01)) == (0, 8 / 9)
    for _ in range(8):
        answers = answers.after(Decoded(True, True, 4))
    assert answers.tie_chance(0.01) == 0 < answers.min_margin(0.01)
    for reply in [Decoded(True, False, 0), Decoded(False, True, 0)] * 2:
        answers = answers.after(reply)
    assert answers.min_margin(0.01) == 0
