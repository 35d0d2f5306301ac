"""Under LongRoPE a sequence's length decides how all of its tokens turn. The reference is the model without a cache."""

import pytest
import torch
from transformers import DynamicCache

from kvcomm.policies import Learned
from kvcomm_agents.bench.reference import References
from tests.families import long_rope
from tests.support import cache_error, chat, logit_error, measured_kl, stock_ids, stock_pass, text, tiny_model

SWITCH = 128
A, B = text("A", 60), text("B", 700)


@pytest.fixture
def llm(make_llm):
    return make_llm(tiny_model("phi3", **long_rope(SWITCH)))


@torch.no_grad()
def uncached_tokens(llm, messages, count):
    ids = stock_ids(llm.tokenizer, messages)
    for _ in range(count):
        ids = torch.cat([ids, llm.model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return ids[0, -count:].tolist()


def test_short_and_long_prompts_each_reuse_only_their_own_kv(llm):
    exact = []
    for messages in (chat(1, A), chat(1, A, B), chat(1, A, "bam"), chat(1, A, B, "bam")):
        assert logit_error(llm, messages, policy="prefix") < 1e-4
        exact.append(llm.engine.stats()["exact_tokens"] - sum(exact))
    assert exact[0] == exact[1] == 0 < 80 < exact[2] < SWITCH < 700 < exact[3]


def test_a_reply_that_crosses_the_switch_is_the_models_and_leaves_no_kv(llm):
    messages = chat(1, text("C", 90))
    assert SWITCH - 15 < stock_ids(llm.tokenizer, messages).shape[1] < SWITCH
    assert llm.generate(messages, max_new_tokens=20).token_ids == uncached_tokens(llm, messages, 20)
    assert llm.engine.stats()["segments"] == 0


def test_long_prompts_move_and_are_audited_at_the_long_frequencies(llm):
    llm.prefill(chat(1, B))
    found = llm.prefill(chat(2, A, B), policy=Learned(100))
    llm.engine.drain()
    stats = llm.engine.stats()
    assert found.report.reused_tokens > 600
    assert stats["routes"][0]["variant"] == "long"
    true = DynamicCache()
    stock_pass(llm.model, found.input_ids, true)
    assert (found.cache.layers[0].keys - true.layers[0].keys).abs().max() < 1e-3  # it depends on position alone
    assert stats["audited_kl"] == pytest.approx(measured_kl(llm, chat(2, A, B), found), 0.02)


def test_where_only_short_prompts_can_be_moved_long_ones_are_served_exactly(make_llm):
    model = tiny_model("phi3", **long_rope(SWITCH))

    def unlisted(_, args, kwargs, turns):
        """Past the switch, it turns at frequencies that are in no buffer."""
        far = kwargs["position_ids"].max() >= SWITCH
        return tuple(each.roll(1, -1) for each in turns) if far else turns

    model.model.rotary_emb.register_forward_hook(unlisted, with_kwargs=True)
    llm = make_llm(model, policy="rotate")
    llm.prefill(chat(1, A))
    assert llm.prefill(chat(2, A)).report.reused_tokens == 60
    llm.prefill(chat(1, B))
    assert logit_error(llm, chat(2, B)) < 1e-4
    assert llm.prefill(chat(2, B)).report.policy == "prefix"


def test_after_a_reset_long_prompts_see_weights_that_were_replaced(llm):
    llm.prefill(chat(1, B))
    llm.model.load_state_dict(tiny_model("phi3", seed=1, **long_rope(SWITCH)).state_dict(), assign=True)
    llm.engine.reset()
    assert logit_error(llm, chat(1, B)) < 1e-4


def test_the_benchmarks_reference_crosses_the_switch_too(llm):
    references = References(llm.model, llm.tokenizer)
    for messages in (chat(1, text("C", 90)), chat(1, text("C", 90), A), chat(1, text("C", 40))):
        found = references.to(stock_ids(llm.tokenizer, messages)[0].numpy(), 20).reply.tolist()
        assert found == uncached_tokens(llm, messages, 20)


def test_a_long_cache_is_moved_at_the_long_frequencies(llm):
    ids, caches = stock_ids(llm.tokenizer, chat(1, A, A, A)), (DynamicCache(), DynamicCache())
    for cache, start in zip(caches, (0, 50), strict=True):
        stock_pass(llm.model, ids, cache, start)
    assert cache_error(llm.engine.apply_rotary_pos_emb(caches[0], 50), caches[1]) < 1e-4
