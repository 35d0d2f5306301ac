import random
from dataclasses import dataclass, replace

import pytest
import torch
from transformers import DynamicCache

from kvcomm import ModelError
from kvcomm.policies import Anchor, CacheBlend, Epic, Learned, Plan, Policy, QCFuse, Reuse
from kvcomm.policies.registry import POLICIES, resolve_policy
from tests.support import (
    chat,
    error,
    logit_error,
    measured_kl,
    stock_ids,
    stock_logits,
    stock_pass,
    stock_tokens,
    text,
    tiny_model,
)

A, B = text("A", 60), text("B", 60)
MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
FAMILIES = {
    "llama": {},
    "llama, eager": {"attention": "eager"},
    "qwen3": {},
    "mistral": {"sliding_window": 24},
    "gemma2": {"sliding_window": 24, "attention": "eager"},
    "gemma3_text": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "gpt_neox": {},
    "cohere": {},
    "deepseek_v3": {**MLA, "head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 3},
}


@dataclass
class Recompute(Policy):
    """Reuses every match, but for a random share of its tokens."""

    share: float

    def plan(self, context):
        positions = [at for match in context.matches for at in range(match.start, match.end)]
        chosen = random.Random(0).sample(positions, round(self.share * len(positions)))
        return Plan(reuse=[Reuse(match) for match in context.matches], recompute=chosen)


@pytest.fixture(params=FAMILIES)
def family_llm(request, make_llm):
    return make_llm(tiny_model(request.param.split(",")[0], **FAMILIES[request.param]))


@pytest.mark.parametrize("policy", ["dense", "prefix"])
def test_exact_policies_give_the_stock_tokens_and_logits(family_llm, policy):
    llm = family_llm
    for messages in (chat(1, A), chat(1, A, B), chat(1, A, B), chat(2, B)):
        assert llm.generate(messages, policy=policy, max_new_tokens=8).token_ids == stock_tokens(llm, messages, 8)
    assert logit_error(llm, chat(1, B), policy=policy) < 1e-4
    assert (llm.engine.stats()["exact_tokens"] > 200) == (policy == "prefix")


@dataclass
class RecomputeAll(Policy):
    """Another policy's plan, probes and all, with every token recomputed."""

    policy: Policy

    def plan(self, context):
        return replace(self.policy.plan(context), recompute=range(len(context.tokens)))


def test_recomputing_everything_equals_dense_under_every_policy(family_llm):
    llm, reusing = family_llm, {"anchor": Anchor(threshold=1), "learned": Learned(max_kl=0.01)}
    passages = [text(seed, 150) for seed in range(3)]
    llm.preload(passages)
    for passage in passages[:2]:
        llm.prefill(chat(1, passage), policy="anchor")
    policies = [RecomputeAll(reusing.get(name) or resolve_policy(name)) for name in POLICIES]
    for policy in (*policies, Learned(0), CacheBlend(1), Epic(150), QCFuse(1)):
        request = llm.request()
        assert logit_error(llm, chat(1, passages[2], *passages[:2], "bam?"), policy=policy, request=request) < 1e-4
        llm.engine.discard_request(request)
    assert llm.engine.stats()["reused_tokens"] == 0


def test_probes_audits_and_corrections_work_on_every_family(family_llm):
    llm, passages = family_llm, [text(seed, 200) for seed in range(3)]
    llm.preload(passages)
    for number, policy in enumerate([Learned(0.02), Learned(100), CacheBlend(), QCFuse(critical_layers=[1])]):
        messages = chat(1, *passages[number % 3 :], *passages[: number % 3], "bam?")
        found = llm.prefill(messages, policy=policy)
        llm.engine.drain()
        assert found.report.reused_tokens > 0
        if number == 0:
            assert llm.engine.stats()["audited_kl"] == pytest.approx(measured_kl(llm, messages, found), 0.02, 1e-5)
    stats = llm.engine.stats()
    assert (stats["audits"], stats["dropped"], stats["routes"][0]["observations"]) == (2, 0, 1.95)


def test_moved_kv_gives_what_the_stock_model_gives_on_the_same_kv(family_llm):
    """The reference computes the passage after its first context, shifted to stand where the second has it."""
    llm, first, second = family_llm, chat(1, A), chat(2, "bam dam fam?", A, "gam")
    source = stock_ids(llm.tokenizer, first)
    llm.prefill(first)
    found = llm.prefill(second, policy="rotate")
    [span] = [span for span in found.report.spans if span.kind == "reused"]
    at = source[0].tolist().index(llm.tokenizer.encode(A)[0])
    shifted, spliced = DynamicCache(), DynamicCache()
    stock_pass(llm.model, source[:, : at + span.end - span.start], shifted, start=span.start - at)
    stock_pass(llm.model, found.input_ids[:, : span.start], spliced)
    for index, layer in enumerate(shifted.layers):
        spliced.update(layer.keys[:, :, at:], layer.values[:, :, at:], index)
    wanted = stock_pass(llm.model, found.input_ids[:, span.end :], spliced, start=span.end)[-1]
    assert error(found.logits, wanted) < 1e-4 < error(found.logits, stock_logits(llm, second))


def test_scattered_queries_see_what_the_stock_model_lets_them_see(family_llm):
    """The stored KV is the true KV here, so any fault in a mask or a position shows in the logits."""
    llm = family_llm
    messages = chat(1, text("long", 700))
    true = llm.prefill(messages)
    tokens = true.input_ids[0].numpy()
    matches = llm.engine._memory.prefix(tokens, "", None)
    computed = torch.arange(len(tokens))[torch.rand(len(tokens), generator=torch.Generator().manual_seed(0)) < 0.6]
    computed = torch.cat([computed[computed < len(tokens) - 1], torch.tensor([len(tokens) - 1])]).numpy()
    executor = llm.engine._executor
    logits = executor.prefill(executor.open(len(tokens)), tokens, map(Reuse, matches), computed)
    assert error(logits, stock_logits(llm, messages)) < 1e-4


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_no_token_sees_a_later_one(make_llm, attention):
    caches = []
    for ending in (B, text("other", 60)):
        llm = make_llm(tiny_model(attention=attention))
        llm.prefill(chat(1, A))
        llm.prefill(chat(3, ending))
        found = llm.prefill(chat(2, A, ending), policy=Recompute(0.3))
        caches.append(found.cache.layers[-1].values)
    shared = len(stock_ids(llm.tokenizer, chat(2, A))[0]) - 5
    assert error(caches[0][:, :, :shared], caches[1][:, :, :shared]) < 1e-5
    assert error(caches[0][:, :, -1], caches[1][:, :, -1]) > 1e-2


@pytest.mark.parametrize("share", [0, 0.01, 0.15, 0.5, 0.99, 1])
def test_any_share_can_be_recomputed_after_a_cached_prefix_and_all_of_it_is_dense(llm, share):
    llm.prefill(chat(1, A, B))
    llm.prefill(chat(2, "bam"))
    found = llm.prefill(chat(2, B, A), policy=Recompute(share))
    assert found.report.exact_tokens > 20
    assert found.report.reused_tokens == 120 - round(share * 120)
    assert found.logits.isfinite().all()
    assert (error(found.logits, stock_logits(llm, chat(2, B, A))) < 1e-4) == (share == 1)


def test_a_call_made_with_gradients_enabled_keeps_no_graph(llm):
    tracked = []
    llm.model.register_forward_hook(lambda module, inputs, output: tracked.append(output.logits.requires_grad))
    with torch.enable_grad():
        results = [llm.prefill(chat(system, A), policy="rotate") for system in (1, 2)]
    assert tracked == [False, False]
    assert not any(result.logits.requires_grad or result.cache.layers[0].keys.requires_grad for result in results)


def test_a_reusing_call_is_one_pass_over_the_computed_tokens_with_one_row_of_logits(llm):
    llm.prefill(chat(1, A, B))
    passes, rows = [], []
    llm.model.register_forward_pre_hook(
        lambda _, args, kwargs: passes.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    llm.model.lm_head.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    report = llm.prefill(chat(2, B, "bam", A), policy="rotate").report
    assert (passes, rows) == ([report.computed_tokens], [1])


def test_every_step_of_a_call_attends_to_one_buffer(llm, monkeypatch):
    storages = set()
    attend = torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, value, **options):
        storages.update((key.untyped_storage().data_ptr(), value.untyped_storage().data_ptr()))
        return attend(query, key, value, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    assert len(llm.generate(chat(1, A), max_new_tokens=6).token_ids) == 6
    assert len(storages) == 1


def test_the_models_attention_is_its_own_again_after_a_pass_that_raises(llm):
    llm.prefill(chat(1, A))
    hook = llm.model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.prefill(chat(2, A), policy="rotate")
    hook.remove()
    assert llm.model.config._attn_implementation == "sdpa"


def test_half_precision_reuses_as_fp32_does(make_llm):
    logits = []
    for dtype in (torch.float32, torch.bfloat16):
        llm = make_llm(tiny_model(initializer_range=0.05).to(dtype))
        for seed in range(3):
            llm.prefill(chat(1, text(seed)))
            found = llm.prefill(chat(2, text(seed)), policy={"threshold": 1})
        assert found.report.reused_tokens >= 40
        logits.append(found.logits)
    assert error(*logits) < 0.1 * float(logits[0].abs().max())


def test_a_model_whose_kv_cannot_move_keeps_to_exact_prefixes(make_llm):
    llm = make_llm(tiny_model("gpt2"))
    llm.prefill(chat(1, A))
    reply = llm.generate(chat(1, A, B), max_new_tokens=5)
    assert (reply.report.policy, reply.token_ids) == ("prefix", stock_tokens(llm, chat(1, A, B), 5))
    assert reply.report.exact_tokens > 60
    with pytest.raises(ModelError, match="the rotate policy moves KV"):
        llm.prefill(chat(2, A), policy="rotate")


def test_a_model_with_recurrent_state_is_refused(make_llm):
    with pytest.raises(ModelError, match="layers other than full or sliding attention"):
        make_llm(tiny_model("lfm2", layer_types=["conv", "full_attention", "conv"]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("policy", ["prefix", "rotate", {"threshold": 1}])
def test_cuda_gives_what_the_cpu_gives(make_llm, policy):
    logits = []
    for device in ("cpu", "cuda"):
        llm = make_llm(tiny_model().to(device), policy=policy)
        for seed in range(3):
            llm.prefill(chat(1, text(seed, 400)))
            found = llm.prefill(chat(2, text(seed, 400)))
        logits.append(found.logits.cpu())
    assert error(*logits) < 1e-3


def test_a_model_put_in_training_mode_is_refused(llm):
    llm.model.train()
    with pytest.raises(ModelError, match="training mode"):
        llm.prefill(chat(1, A))
