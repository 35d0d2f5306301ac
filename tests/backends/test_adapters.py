"""The reference is the model with the adapter activated in PEFT's own way."""

import asyncio
import subprocess
import sys

import peft
import pytest
import torch

from kvcomm import InvalidRequest, ModelError
from kvcomm.policies import Learned
from tests.families import long_rope
from tests.support import chat, error, logit_error, measured_kl, stock_logits, stock_tokens, text, tiny_model, train

A = text("A", 60)
pytestmark = pytest.mark.filterwarnings("ignore:Adapter")


def lora(**settings):
    return peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False, **settings)


def adapted(config=None, seed=1):
    model = tiny_model()
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config or lora(task_type="CAUSAL_LM"), "a")
    model.add_adapter("b", config or lora(modules_to_save=["lm_head"]))
    return model


def stock_under(llm, name, messages):
    if name == "__base__":
        with llm.model.disable_adapter():
            return stock_logits(llm, messages)
    llm.model.set_adapter(name)
    return stock_logits(llm, messages)


@pytest.mark.parametrize(
    "config",
    [
        None,
        lora(use_dora=True),
        peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False),
    ],
)
def test_agents_share_weights_but_no_kv(make_llm, config):
    llm, logits = make_llm(adapted(config)), []
    for name in ("a", "b", "__base__"):
        found = llm.prefill(chat(1, A), adapter=name, policy="rotate")
        assert found.report.computed_tokens == found.report.prompt_tokens
        assert error(found.logits, stock_under(llm, name, chat(1, A))) < 1e-4
        logits.append(found.logits)
    assert min(error(logits[at], logits[at - 1]) for at in range(3)) > 0.01
    assert llm.prefill(chat(2, A), adapter="a", policy="rotate").report.reused_tokens == 60
    assert llm.prefill(chat(1, A), adapter="b").report.computed_tokens == 1


def test_the_active_adapter_is_the_default_and_is_never_changed(make_llm):
    llm, seen = make_llm(adapted()), []
    for name in ("a", "b"):
        llm.model.set_adapter(name)
        assert logit_error(llm, chat(1, A)) < 1e-4
    with llm.model.disable_adapter():
        assert logit_error(llm, chat(1, A)) < 1e-4
    layer = llm.model.base_model.model.model.layers[0].self_attn.k_proj
    layer.register_forward_hook(lambda *_: seen.append(layer.active_adapters))
    llm.prefill(chat(2, A), adapter="a", policy="prefix")
    assert seen == [["b"]]


def test_concurrent_calls_each_keep_their_adapter(make_llm):
    llm = make_llm(adapted())
    streams = {name: llm.stream(chat(1, A), adapter=name, max_new_tokens=12) for name in "ab"}
    for name, stream in streams.items():
        list(stream)
        llm.model.set_adapter(name)
        assert stream.result.token_ids == stock_tokens(llm, chat(1, A), 12)


def test_an_audit_runs_under_its_calls_adapter(make_llm):
    llm = make_llm(adapted())
    llm.preload(text("B", 200), adapter="b")
    messages = chat(1, text("B", 200), "bam?")
    found = llm.prefill(messages, adapter="b", policy=Learned(100))
    llm.engine.drain()
    llm.model.set_adapter("b")
    [route] = llm.engine.stats()["routes"]
    assert (route["salt"], route["variant"][:2]) == ("", "b@")
    assert route["audited_kl"] == pytest.approx(measured_kl(llm, messages, found), 0.02)


def replace_it(model):
    model.delete_adapter("a")
    model.add_adapter("a", lora())
    model.set_adapter("a")


def swap_it(model):
    next(weight for name, weight in model.named_parameters() if "lora_B.a" in name).data.mul_(2)


def rescale_it(model):
    model.base_model.model.model.layers[0].self_attn.k_proj.set_scale("a", 3)


@pytest.mark.parametrize("change", [replace_it, swap_it, rescale_it, lambda model: model.merge_adapter()])
def test_one_name_with_other_weights_is_a_miss(make_llm, change):
    llm = make_llm(adapted())
    llm.prefill(chat(1, A), adapter="a")
    change(llm.model)
    found = llm.prefill(chat(1, A), adapter="a")
    assert error(found.logits, stock_logits(llm, chat(1, A))) < 1e-4
    assert found.report.exact_tokens == 0 or llm.model.base_model.model.model.layers[0].self_attn.k_proj.merged


def test_an_adapter_can_be_added_to_a_running_model(llm):
    before = llm.prefill(chat(1, A)).logits
    llm.model.add_adapter(lora(), "late")
    llm.model.eval()
    assert logit_error(llm, chat(1, A)) < 1e-4 < error(before, stock_logits(llm, chat(1, A)))
    assert llm.prefill(chat(1, A), adapter="__base__").report.computed_tokens == 1


@pytest.mark.parametrize("unload", ["unload", "merge_and_unload"])
def test_an_adapter_that_is_unloaded_leaves_no_trace(make_llm, unload):
    model = peft.get_peft_model(tiny_model(**long_rope(128)), lora())
    llm, prompts = make_llm(model), (chat(1, A), chat(1, A, A, A))
    for messages in prompts:
        llm.prefill(messages, adapter="__base__")
    getattr(model, unload)()
    assert max(logit_error(llm, messages) for messages in prompts) < 1e-4


def test_several_adapters_run_together_whether_active_named_or_merged(make_llm):
    llm = make_llm(adapted())
    llm.model.base_model.set_adapter(["a", "b"])
    for name, weight in llm.model.named_parameters():
        weight.data *= 2 if "modules_to_save" in name else 1
    assert logit_error(llm, chat(1, A)) < 1e-4
    assert llm.prefill(chat(1, A), adapter=["a", "b"]).report.computed_tokens == 1
    llm.model.set_adapter("a")
    llm.prefill(chat(2, A))
    llm.model.merge_adapter(["a", "b"])
    assert logit_error(llm, chat(2, A), policy="prefix") < 1e-4


def test_each_task_gets_the_adapter_that_was_active_when_it_called(make_llm):
    llm = make_llm(adapted())

    async def ask(name):
        llm.model.set_adapter(name)
        return (await llm.agenerate(chat(1, A), max_new_tokens=6)).token_ids

    async def both():
        return await asyncio.gather(ask("a"), ask("b"))

    wanted = [llm.generate(chat(1, A), adapter=name, max_new_tokens=6).token_ids for name in "ab"]
    assert asyncio.run(both()) == wanted != wanted[::-1]


def test_a_replaced_forward_never_runs_the_wrong_adapter(make_llm):
    model = adapted()
    inner, wanted = model.get_base_model(), stock_under(make_llm(adapted()), "b", chat(1, A))
    llm, original = make_llm(model), inner.forward
    inner.forward = lambda **arguments: original(**arguments)
    with pytest.raises(ModelError, match="forward of the model was replaced"):
        llm.prefill(chat(1, A), adapter="b")
    inner.forward = torch.compile(original, backend="eager")
    assert error(llm.prefill(chat(1, A), adapter="b").logits, wanted) < 1e-4


def test_no_salt_passes_for_an_adapter(make_llm):
    llm = make_llm(adapted())
    train(llm, [0], adapter="a", policy=Learned(100))
    tag = llm.engine.stats()["routes"][0]["variant"]
    llm.prefill(chat(1, A), adapter="a")
    for salt in (tag, "\0" + tag):
        assert llm.prefill(chat(1, A), adapter="__base__", salt=salt).report.exact_tokens < 1


@pytest.mark.heavy
def test_what_an_adapter_learned_is_found_by_another_process_and_not_by_other_weights(make_llm, tmp_path):
    program = (
        "from kvcomm import LLMChat; from tests import support; from tests.backends.test_adapters import adapted\n"
        "llm = LLMChat(adapted(), support.tokenizer()); support.train(llm, [0], policy={'max_kl': 100})\n"
        f"llm.engine.save({str(tmp_path / 'state')!r})"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    for seed, variants in ((1, 1), (2, 2)):
        llm = make_llm(adapted(seed=seed))
        llm.engine.load(tmp_path / "state")
        train(llm, [1], policy=Learned(100))
        assert len({route["variant"] for route in llm.engine.stats()["routes"]}) == variants


def test_what_cannot_be_done_is_named(make_llm, llm):
    with pytest.raises(InvalidRequest, match="no adapter 'a'; it has none"):
        llm.prefill(chat(1, A), adapter="a")
    llm = make_llm(adapted())
    with pytest.raises(InvalidRequest, match="no adapter 'c'; it has 'a', 'b'"):
        llm.prefill(chat(1, A), adapter="c")
    llm.model.merge_adapter()
    with pytest.raises(InvalidRequest, match="'a' is merged"):
        llm.prefill(chat(1, A), adapter="__base__")
    with pytest.raises(ModelError, match="does more than change weights"):
        make_llm(
            peft.get_peft_model(tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
        )
