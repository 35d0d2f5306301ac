import random
from dataclasses import dataclass

import pytest
import torch

from kvcomm import ModelError
from kvcomm.policies import Plan, Policy, Reuse
from tests.support import (
    chat,
    error,
    stock_ids,
    stock_logits,
    text,
    tiny_model,
)

A, B = text("A", 60), text("B", 60)


@dataclass
class Recompute(Policy):
    """Reuses every match, but for a random share of its tokens."""

    share: float

    def plan(self, context):
        positions = [at for match in context.matches for at in range(match.start, match.end)]
        chosen = random.Random(0).sample(positions, round(self.share * len(positions)))
        return Plan(reuse=[Reuse(match) for match in context.matches], recompute=chosen)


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
