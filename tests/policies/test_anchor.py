from math import log2

import pytest
import torch
from transformers import DynamicCache

from kvcomm import ConfigError
from kvcomm.policies import Anchor
from tests.support import (
    READER,
    WRITER,
    chat,
    error,
    reused_text,
    stock_ids,
    stock_logits,
    stock_pass,
    team_request,
    text,
)

OPEN = Anchor(threshold=1)


@pytest.fixture
def llm(make_llm):
    return make_llm(policy="anchor")


def reasons(found):
    return " ".join(span.reason or "" for span in found.report.spans)


def counts(llm):
    return {route.slot: len(anchors) for route, anchors in llm.engine.anchors.items()}


def test_calls_are_exact_and_yield_anchors_until_a_route_has_two(llm):
    for seed in range(2):
        messages, found = team_request(llm, seed, policy=OPEN)
        assert error(found.logits, stock_logits(llm, messages)) < 1e-4
        assert f"has {seed} of the 2 anchors" in reasons(found)
        assert counts(llm) == {"user_question": seed + 1, "agent_writer_current": seed + 1}
    messages, found = team_request(llm, 2, policy=OPEN)
    assert reused_text(llm, found) == messages[1]["content"]
    assert counts(llm) == {"user_question": 2, "agent_writer_current": 2}


def test_only_anchors_at_least_as_long_are_eligible(llm):
    reused = [
        team_request(llm, seed, words=words, policy=OPEN)[1].report.reused_tokens > 0
        for seed, words in enumerate([30, 50, 40, 40, 45])
    ]
    assert reused == [False, False, False, True, False]


@pytest.mark.parametrize(("words", "computed"), [(40, 0), (41, 1), (43, 3), (44, 44)])
def test_a_few_tokens_past_the_anchors_are_computed_and_the_rest_is_reused(llm, words, computed):
    for seed in range(2):
        team_request(llm, seed, policy=OPEN)
    spans = team_request(llm, 2, words=words, policy=OPEN)[1].report.spans
    question = [span for span in spans if (span.slot, span.producer) == ("user_question", "writer")]
    assert sum(span.end - span.start for span in question if span.kind == "computed") == computed


def test_one_segment_that_fails_makes_the_whole_call_exact_and_alone_yields_an_anchor(llm):
    for seed in range(2):
        team_request(llm, seed, policy=OPEN)
    question, reply = text("new"), text("longer", 80)
    llm.replay(WRITER.fill(user_question=question), reply, agent="writer")
    messages = READER.fill(user_question=question, agent_writer_current=reply)
    found = llm.prefill(messages, agent="reader", policy=OPEN)
    assert error(found.logits, stock_logits(llm, messages)) < 1e-4
    assert "another segment of this call failed the gate" in reasons(found)
    assert counts(llm) == {"user_question": 2, "agent_writer_current": 3}


def question_start(llm, messages):
    return stock_ids(llm.tokenizer, messages[:1]).shape[1]  # the user's header is as long as the assistant's


class Method:
    """The method as the paper gives it, from the stock model's caches and nothing of ours."""

    def __init__(self, llm, seed, length):
        self.question = text(seed, length).replace(text(seed, 1), ["bam", "dam", "fam", "gam"][seed], 1)
        self.written = WRITER.fill(user_question=self.question)
        self.read = READER.fill(user_question=self.question, agent_writer_current="")
        self.kv = {}
        for name, messages in (("base", self.written), ("true", self.read)):
            cache, start = DynamicCache(), question_start(llm, messages)
            # Positions are shifted so that the question stands where the reader has it. That stands in for rotation.
            stock_pass(llm.model, stock_ids(llm.tokenizer, messages), cache, question_start(llm, self.read) - start)
            self.kv[name] = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])[
                ..., start:, :
            ]
        self.length = length

    def run(self, llm, policy):
        with llm.request() as request:
            llm.prefill(self.written, agent="writer", request=request)
            return llm.prefill(self.read, agent="reader", request=request, policy=policy)


def seeded(llm):
    anchors, new = [Method(llm, seed, length) for seed, length in enumerate([30, 34, 38])], Method(llm, 3, 25)
    for anchor in anchors:
        anchor.run(llm, Anchor(threshold=0))
    distances = [torch.dist(anchor.kv["base"][:, 1, :, :25], new.kv["base"][:, 1, :, :25]) for anchor in anchors]
    return anchors, new, torch.softmax(-torch.stack(distances), 0)


def test_the_correction_is_the_weighted_position_aligned_sum_of_the_anchors_changes(llm):
    anchors, new, weights = seeded(llm)
    assert weights.min() > 0.01
    found = new.run(llm, OPEN)
    question, literal = [span for span in found.report.spans if span.kind == "reused"][:2]
    kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in found.cache.layers])
    changes = [anchor.kv["true"][..., :25, :] - anchor.kv["base"][..., :25, :] for anchor in anchors]
    wanted = new.kv["base"][..., :25, :] + sum(weight * change for weight, change in zip(weights, changes, strict=True))
    assert error(kv[..., question.start : question.end, :], wanted) < 1e-3 < error(wanted, new.kv["base"][..., :25, :])
    after = [anchor.kv["true"][:, 1, :, anchor.length : anchor.length + 3] for anchor in anchors]
    wanted = sum(weight * values for weight, values in zip(weights, after, strict=True))
    assert error(kv[:, 1, :, literal.start : literal.start + 3], wanted) < 1e-3
    [kept] = llm.engine.anchors.values()
    assert [anchor.uses for anchor in kept] == [int(index == weights.argmax()) for index in range(3)]


@pytest.mark.parametrize("margin", [-0.01, 0.01])
def test_the_gate_passes_when_the_entropy_is_at_most_threshold_times_log2_n(llm, margin):
    _, new, weights = seeded(llm)
    share = float(-(weights * weights.log2()).sum()) / log2(3)
    found = new.run(llm, Anchor(threshold=share + margin))
    assert (found.report.reused_tokens > 0) == (margin > 0)
    assert ("entropy" in reasons(found)) == (margin < 0)


def test_an_anchor_of_the_very_same_text_restores_its_true_kv(llm):
    passage = text("same")
    llm.prefill(chat(1, passage))
    true, found = (llm.prefill(chat(2, opening, passage)) for opening in ("?", "?!"))  # not each other's prefix
    assert found.report.reused_tokens == 40
    last = [result.cache.layers[-1].values[:, :, -40:-10] for result in (found, true)]
    assert error(*last) < 1e-4


def test_a_threshold_of_0_shuts_the_gate_even_for_the_very_same_text(llm):
    llm.prefill(chat(1, text("same")))
    reports = [llm.prefill(chat(2, "?" * count, text("same")), policy=Anchor(0)).report for count in range(1, 5)]
    assert [report.reused_tokens for report in reports] == [0] * 4


def test_max_anchors_and_window_take_effect(llm):
    for seed in range(6):
        team_request(llm, seed, words=20 + 10 * seed, policy=Anchor(max_anchors=3, window=1))
    assert [[len(anchor) for anchor in anchors] for anchors in llm.engine.anchors.values()] == [[50, 60, 70]] * 2


def test_plain_messages_work_without_names(llm):
    for seed in range(3):
        reply = llm.replay(chat(1, text(seed)), text(-seed - 1.5), policy=OPEN)
        found = llm.prefill(chat(2, text(seed), reply.text), policy=OPEN)
    assert [span.slot for span in found.report.spans if span.kind == "reused"] == ["prompt", "reply"]


@pytest.mark.parametrize(
    "settings",
    [
        {"threshold": -0.1},
        {"threshold": 1.5},
        {"threshold": float("nan")},
        {"threshold": "1"},
        {"max_anchors": 1},
        {"window": 0},
    ],
)
def test_a_setting_out_of_range_is_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        Anchor(**settings)
