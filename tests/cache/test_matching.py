"""Matching, seen through the reports of real calls."""

from itertools import permutations

import pytest

from kvcomm import Template
from kvcomm.cache.index import MIN_RUN
from tests.support import READER, chat, logit_error, reused_text, team_request, text

A, B, C = (text(name, 60) for name in "ABC")


@pytest.fixture
def llm(make_llm):
    return make_llm(policy="rotate")


def test_passages_are_found_again_in_another_order_and_then_again(llm):
    llm.generate(chat(1, A, B), max_new_tokens=2)
    replies = [llm.generate(chat(1, B, A), max_new_tokens=4) for _ in range(2)]
    assert [reply.report.reused_tokens for reply in replies] == [120, 120]
    assert replies[0].token_ids == replies[1].token_ids


@pytest.mark.parametrize("reader", [1, 2])
def test_new_text_after_stored_text_is_stored_too(llm, reader):
    llm.prefill(chat(1, A))
    assert llm.prefill(chat(reader, A, B)).report.computed_tokens > 60
    assert llm.prefill(chat(reader, A, B)).report.computed_tokens < 10


def test_three_passages_in_all_six_orders_are_each_stored_once(llm):
    sizes = []
    for order in permutations([A, B, C]):
        assert llm.prefill(chat(1, *order)).report.computed_tokens < 12 or not sizes
        sizes.append(llm.engine.stats()["bytes"])
    assert sizes[-1] - sizes[0] < 60 * llm._engine.backend.capabilities.layout.bytes_per_token


@pytest.mark.parametrize("evicted", ["first", "second"])
def test_when_one_of_two_copies_goes_the_other_is_found(llm, evicted):
    for system, agent in enumerate(["first", "second"]):
        llm.prefill(chat(system, A), agent=agent, policy="prefix")
    cache = llm._engine.cache
    cache.remove({segment for segment in cache.budget.charges if segment.producer == evicted})
    found = llm.prefill(chat(3, A))
    assert A in reused_text(llm, found)
    assert evicted not in {span.producer for span in found.report.spans}


def test_the_oldest_copy_is_the_base(llm):
    for system in range(6):
        llm.prefill(chat(system, A), agent=str(system), policy="prefix")
    assert {span.producer for span in llm.prefill(chat(9, A)).report.spans if span.kind == "reused"} == {"0"}


def test_a_passage_whose_first_token_changes_still_matches(llm):
    llm.prefill(chat(1, A))
    assert reused_text(llm, llm.prefill(chat(2, "bam " + A))) == A[3:]


def test_a_reply_still_matches_when_the_template_drops_its_reasoning(llm):
    llm.replay(chat(1, A), f"<think>{B}</think>\n{C}")
    later = llm.prefill([*chat(1, A), {"role": "assistant", "content": C}, {"role": "user", "content": "bam"}])
    assert reused_text(llm, later) == C
    assert later.report.exact_tokens > 80


def test_a_decoded_reply_is_reused_by_the_next_agent(llm):
    head = llm.model.lm_head
    words = [llm.tokenizer.encode(" " + word)[0] for word in A.split()]
    hook = head.register_forward_hook(
        lambda module, inputs, output: output.index_fill(-1, output.new_tensor([words.pop(0)]).long(), 99)
    )
    reply = llm.generate(chat(1, B), agent="writer", max_new_tokens=30)
    hook.remove()
    spans = llm.prefill(chat(2, "bam" + reply.text)).report.spans
    assert [(span.end - span.start, span.slot, span.producer) for span in spans if span.kind == "reused"] == [
        (29, "reply", "writer")  # the last token was never fed to the model
    ]


@pytest.mark.parametrize(("words", "reused"), [(MIN_RUN - 1, 0), (MIN_RUN, MIN_RUN)])
def test_short_runs_in_plain_messages_are_computed(llm, words, reused):
    llm.prefill(chat(1, A))
    quote = " ".join(A.split()[5 : 5 + words])
    assert llm.prefill(chat(2, f"? {quote}?")).report.reused_tokens == reused


def test_a_placeholder_and_the_literal_after_it_are_both_reused(llm):
    _, first = team_request(llm, 1)
    _, second = team_request(llm, 2)
    assert "fam gam?" not in reused_text(llm, first)
    assert (
        reused_text(llm, second)
        == READER.fill(user_question=text("question 2"), agent_writer_current=text("reply 2"))[1]["content"]
    )
    assert [(span.slot, span.producer) for span in second.report.spans if span.kind == "reused"] == [
        ("user_question", "writer"),
        ("user_question", "reader"),
        ("agent_writer_current", "writer"),
        ("agent_writer_current", "reader"),
    ]


def test_a_short_value_that_fills_its_slot_is_reused(llm):
    _, found = team_request(llm, 1, words=10)
    assert found.report.reused_tokens == 20


def test_a_changed_literal_is_computed(llm):
    llm.prefill(Template(user="{user_question}\nbam").fill(user_question=A), agent="a")
    assert logit_error(llm, Template(user="{user_question}\ndam").fill(user_question=B), agent="a") < 1e-4


def test_a_reply_that_two_agents_gave_is_taken_from_the_one_that_the_slot_names(llm):
    for agent in "ab":
        llm.replay(chat(agent, "bam"), A, agent=agent)
    spans = llm.prefill(Template(user="{agent_b_current}").fill(agent_b_current=A)).report.spans
    assert [span.producer for span in spans if span.kind == "reused"] == ["b"]


def test_nothing_crosses_salts(llm):
    for seed in range(3):
        team_request(llm, seed, salt="one", policy="anchor")
    messages, _ = team_request(llm, 3, salt="one")
    report = llm.prefill(messages, agent="reader", salt="two").report
    assert report.computed_tokens == report.prompt_tokens
    assert team_request(llm, 4, salt="two", policy={"threshold": 1})[1].report.reused_tokens == 0
    assert team_request(llm, 4, salt="one", policy={"threshold": 1})[1].report.reused_tokens > 0


def test_exact_copies_kept_for_prefixes_never_become_a_second_base(llm):
    for number, order in enumerate(permutations([A, B, C])):
        spans = llm.prefill(chat(number, *order), agent=str(number), policy="anchor").report.spans
        assert {span.producer for span in spans} == ({None, "0"} if number else {None})
