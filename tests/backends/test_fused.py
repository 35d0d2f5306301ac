"""The fused CPU pass, against the stock model."""

import copy
import platform
import threading

import numpy as np
import pytest
import torch

from kvcomm import ConfigError, KVCommConfig
from kvcomm.backends.cpu import kernel
from kvcomm.policies import Plan, Policy
from kvcomm.store import CacheControl
from tests.programs import program
from tests.support import chat, error, logit_error, stock_logits, stock_tokens, text, wide_model

MODELS = {
    "llama": {"mlp_bias": True, "attention_bias": True, "intermediate_size": 387},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 48},
    "mistral": {"sliding_window": 70},
}
X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these flags are for x86")


@pytest.fixture(autouse=True)
def compiler():
    program("cc", "gcc")


def fused_chat(make_llm, family="llama", dtype=torch.float32, checkpoint=torch.bfloat16, **options):
    model = wide_model(family, eos_token_id=10_000, **MODELS[family])
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.add_(torch.randn_like(weight) * 0.1 * ("norm" in name or "bias" in name))
            weight.data = weight.data.to(checkpoint).to(dtype)
    llm = make_llm(model, **{"policy": "prefix", **options})
    assert llm._engine.backend.unfused_because is None
    return llm


def fused_of(llm):
    return llm._engine.backend.variant().model.fused


def check_against_stock(llm):
    for messages in (chat(1, text(1, 450)), chat(1, text(1, 450), text(2, 9))):
        assert logit_error(llm, messages) < 1e-4
    assert llm.generate(messages, max_new_tokens=12).token_ids == stock_tokens(llm, messages, 12)


@pytest.mark.parametrize("family", MODELS)
def test_it_gives_the_stock_models_logits_and_tokens(make_llm, family):
    check_against_stock(fused_chat(make_llm, family))


@pytest.mark.heavy
@X86
@pytest.mark.parametrize(("flags", "panel"), [("-march=haswell", 16), ("-march=x86-64", 8)])
def test_so_does_it_with_avx2_and_with_the_four_lanes_that_arm_has(make_llm, monkeypatch, flags, panel):
    monkeypatch.setenv("KVCOMM_CFLAGS", flags)
    assert kernel.load_kernel().panel_width() == panel
    for family in ("llama", "mistral"):
        check_against_stock(fused_chat(make_llm, family))
    test_with_int8_it_is_the_stock_model_on_rounded_weights(make_llm, "qwen2")


def test_weights_are_kept_in_16_bits_only_where_that_loses_nothing(make_llm):
    narrow, wide = (fused_chat(make_llm, checkpoint=each) for each in (torch.bfloat16, torch.float32))
    assert 1.9 < fused_of(wide).nbytes / fused_of(narrow).nbytes <= 2
    check_against_stock(wide)


def rounded_to_int8(model):
    """Weights in blocks of 32 inputs, each a whole multiple of a 127th of the block's largest."""
    model = copy.deepcopy(model)
    for layer in (each for each in model.modules() if isinstance(each, torch.nn.Linear) and not each.in_features % 32):
        blocks = layer.weight.detach().reshape(-1, 32)
        unit = (blocks.abs().amax(1, keepdim=True) / 127).bfloat16().float()
        layer.weight = torch.nn.Parameter(
            ((blocks / unit).nan_to_num().round().clamp(-127, 127) * unit).view_as(layer.weight)
        )
    return model


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # one has a matrix that isn't in whole blocks
def test_with_int8_it_is_the_stock_model_on_rounded_weights(make_llm, family):
    llm = fused_chat(make_llm, family, config={"weight_bits": 8})
    rounded, messages = make_llm(rounded_to_int8(llm.model), policy="prefix"), chat(1, text(1, 200))
    found = llm.prefill(messages).logits
    assert error(found, stock_logits(rounded, messages)) < 1e-4 < error(found, stock_logits(llm, messages))
    assert llm.generate(messages, max_new_tokens=12).token_ids == stock_tokens(rounded, messages, 12)
    assert fused_of(llm).nbytes < 0.7 * fused_of(fused_chat(make_llm, family)).nbytes


def test_the_kv_of_int8_weights_never_serves_the_exact_model(make_llm, tmp_path):
    found = []
    for bits in (8, None, 8):
        with fused_chat(make_llm, config={"weight_bits": bits, "store": str(tmp_path)}) as llm:
            found.append(llm.prefill(chat(1, text(1, 600))).report.exact_tokens > 0)
    assert found == [False, False, True]
    with CacheControl(str(tmp_path), llm.tokenizer) as control:
        for held in (True, False):
            outcomes = [control.lookup(chat(1, text(1, 600)), weight_bits=bits) for bits in (None, 8)]
            assert [each.tiers["disk"].prefix_tokens > 500 for each in outcomes] == [held, held]
            control.evict(chat(1, text(1, 600)))


def test_int8_without_the_fused_pass_says_so_and_other_widths_are_refused(make_llm):
    with pytest.warns(UserWarning, match="weight_bits has no effect without the fused pass: it is for SiLU"):
        llm = make_llm(wide_model(hidden_act="relu"), policy="prefix", config={"weight_bits": 8})
    assert logit_error(llm, chat(1, text(1))) < 1e-4
    with pytest.raises(ConfigError, match="weight_bits: Input should be 8"):
        KVCommConfig(weight_bits=4)


def test_in_bf16_it_is_no_further_from_fp32_than_the_stock_model_is(make_llm):
    llm, messages = fused_chat(make_llm, dtype=torch.bfloat16), chat(1, text(1, 100))
    true = stock_logits(fused_chat(make_llm), messages)
    assert error(llm.prefill(messages).logits, true) <= 1.5 * error(stock_logits(llm, messages).float(), true)


@pytest.mark.parametrize("policy", ["epic", "cacheblend"])
def test_scattered_rows_and_probes_give_what_the_stock_pass_gives(make_llm, policy):
    found = []
    for llm in (fused_chat(make_llm, policy=policy), fused_chat(make_llm, policy=policy)):
        if found:
            llm._engine.backend.variant().model.fused = None
        llm.prefill(chat(1, text(1, 200), text(2, 200)))
        found.append(llm.prefill(chat(2, text(2, 200), text(1, 200))))
    assert found[0].report == found[1].report
    assert found[0].report.reused_tokens > 200
    assert error(found[0].logits, found[1].logits) < 1e-4


def test_a_probe_may_give_its_positions_in_32_bits(make_llm):
    llm, found = fused_chat(make_llm), []

    class Probing(Policy):
        def plan(self, context):
            found.extend(context.probe_kv([], np.arange(40, dtype=kind), 1).content(1) for kind in (np.int32, np.int64))
            return Plan()

    llm.prefill(chat(1, text(1)), policy=Probing())
    assert found[0].equal(found[1])


def test_calls_in_one_batch_on_three_threads_give_the_stock_tokens(make_llm):
    llm = fused_chat(make_llm, config={"threads": 3})
    prompts = [chat(seed, text(seed, 5 + 90 * seed)) for seed in range(6)]
    streams = [llm.stream(each, max_new_tokens=10) for each in prompts]
    assert [each.result.token_ids for each in streams] == [stock_tokens(llm, each, 10) for each in prompts]


def test_the_threads_setting_is_the_engines_alone(make_llm):
    llm, seen = make_llm(config={"threads": 3}), []
    llm.model.register_forward_pre_hook(lambda *_: seen.append(torch.get_num_threads()))
    llm.prefill(chat(1, "bam"))
    (later := threading.Thread(target=lambda: seen.append(torch.get_num_threads()))).start()
    later.join()
    assert [*seen, torch.get_num_threads()] == [3, 1, 1]


@pytest.mark.parametrize(
    ("command", "cause"), [("no-such-compiler", "couldn't be built"), ("false", "couldn't compile")]
)
def test_without_a_compiler_the_stock_model_runs(make_llm, monkeypatch, command, cause):
    monkeypatch.setenv("CC", command)
    llm = make_llm(wide_model(), policy="prefix")
    assert cause in llm._engine.backend.unfused_because
    assert logit_error(llm, chat(1, text(1))) < 1e-4


def test_a_model_that_computes_something_else_is_found_out(make_llm):
    assert "not relu" in make_llm(wide_model(hidden_act="relu"))._engine.backend.unfused_because
    (model := wide_model()).model.layers[1].mlp.act_fn = torch.nn.ReLU()
    llm = make_llm(model, policy="prefix")
    assert "other logits" in llm._engine.backend.unfused_because
    assert logit_error(llm, chat(1, text(1))) < 1e-4


def test_weights_are_not_copied_past_the_budget(make_llm):
    assert "more than `memory`" in make_llm(wide_model(), config={"memory": "1MB"})._engine.backend.unfused_because


@pytest.mark.parametrize("change", ["data", "weight", "attribute", "module"])
def test_a_change_to_the_model_is_followed(make_llm, change):
    llm, messages = fused_chat(make_llm, policy="dense"), chat(1, text(1))
    layer, before = llm.model.model.layers[1], llm.prefill(messages).logits
    if change == "data":
        layer.mlp.up_proj.weight.data *= 2
    elif change == "weight":
        layer.mlp.up_proj.weight = torch.nn.Parameter(2 * layer.mlp.up_proj.weight)
    elif change == "attribute":
        layer.self_attn.scaling = 0.5
    else:
        layer.mlp.act_fn = torch.nn.ReLU()
    assert logit_error(llm, messages) < 1e-4 < error(before, stock_logits(llm, messages))


def test_a_later_hook_or_change_of_weights_takes_effect(make_llm):
    llm, messages, passes = fused_chat(make_llm, policy="dense"), chat(1, text(1)), []
    before = llm.prefill(messages).logits
    with torch.no_grad():
        llm.model.model.layers[1].input_layernorm.weight.mul_(2)
    assert logit_error(llm, messages) < 1e-4 < error(before, stock_logits(llm, messages))
    assert fused_of(llm)
    llm.model.model.layers[0].register_forward_pre_hook(lambda *_: passes.append(1))
    llm.prefill(messages)
    assert passes
