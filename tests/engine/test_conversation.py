"""An agent that continues its own conversation carries its earlier KV on as it is."""

from tests.support import chat, error, logit_error, text


def continued(messages, reply):
    return [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": "bam dam"}]


def begin(llm):
    llm.prefill(chat(1, text(1)))
    messages = chat(2, text(1))
    before = llm.prefill(messages, policy="rotate")
    llm.replay(messages, text(2), policy="rotate")
    return messages, before


def test_approximate_kv_is_carried_on_unchanged_and_counts_as_reused(llm):
    messages, before = begin(llm)
    after = llm.prefill(continued(messages, text(2)), policy="anchor")  # it has no anchor, and needs none
    length = before.report.prompt_tokens
    assert after.report.exact_tokens + after.report.reused_tokens == length + 40
    assert after.report.reused_tokens > 80
    assert error(after.cache.layers[-1].keys[:, :, :length], before.cache.layers[-1].keys) < 1e-5


def test_neither_a_repeated_prompt_nor_another_agent_is_a_continuation(llm):
    messages, _ = begin(llm)
    assert logit_error(llm, continued(messages, text(2)), agent="other", policy="anchor") < 1e-4
    llm.engine.reset()
    messages, _ = begin(llm)
    assert logit_error(llm, messages, policy="anchor") < 1e-4


def test_a_conversation_that_was_exact_stays_exact(llm):
    llm.replay(chat(1, text(1)), text(2))
    later = continued(chat(1, text(1)), text(2))
    assert logit_error(llm, later) < 1e-4
    assert llm.engine.stats()["exact_tokens"] > 100


def test_an_agent_keeps_one_conversation(llm):
    messages, _ = begin(llm)
    held = llm.engine.stats()["segments"]
    for _ in range(5):
        llm.replay(messages, "bam", policy="rotate")
    assert llm.engine.stats()["segments"] == held
