"""Half precision, and weights that are offloaded or spread over devices."""

import pytest
import torch
from accelerate import dispatch_model
from transformers import AutoModelForCausalLM

from kvcomm import ConfigError
from kvcomm.policies import Anchor, Learned
from kvcomm.policies.registry import POLICIES
from tests.families import build
from tests.support import chat, error, stock_logits, stock_tokens, text, tiny_model, train

A = text("A", 60)
MODULES = ["model.embed_tokens", *(f"model.layers.{layer}" for layer in range(3)), "model.norm", "lm_head"]
EAGER = {"anchor": Anchor(threshold=1), "learned": Learned(100)}  # they reuse whenever they can
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def under_every_policy(llm):
    """The logits of a reusing call after two others, by policy."""
    found = {}
    for name in POLICIES:
        _, found[name] = train(llm, range(3), policy=EAGER.get(name, name), salt=name)[-1]
        assert (found[name].report.reused_tokens > 100) == (name not in ("dense", "prefix"))
    assert llm.engine.stats()["dropped"] == 0
    return {name: each.logits.cpu() for name, each in found.items()}


def offloaded(folder, scratch, places):
    device_map = {**dict(zip(MODULES, places, strict=True)), "model.rotary_emb": "cpu"}
    return AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, offload_folder=scratch)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3, YaRN"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.05)])
@pytest.mark.heavy
def test_every_policy_gives_in_half_precision_what_it_gives_in_fp32(make_llm, family, dtype, tolerance):
    full, half = (make_llm(build(family, initializer_range=0.05).to(each)) for each in (torch.float32, dtype))
    wanted = under_every_policy(full)
    for name, logits in under_every_policy(half).items():
        assert error(logits, wanted[name]) < tolerance * float(wanted[name].abs().max()), name


@pytest.mark.parametrize("policy", ["rotate", "epic", "cacheblend"])
def test_in_bf16_a_segment_is_the_same_after_100_reuses(make_llm, policy):
    llm = make_llm(tiny_model().to(torch.bfloat16), policy=policy)
    llm.prefill(chat(0, A))

    def first_and_last():
        found = llm.prefill(chat(1, "bam", A, "dam?"), request="dropped", agent="judge")
        llm.engine.discard_request("dropped")
        assert found.report.reused_tokens > 20
        return found.logits

    llm.prefill(chat(1, "fam"))
    first = first_and_last()
    for number in range(100):
        moved = llm.prefill(chat(0.5, "gam " * (number % 7), str(number), A), agent=str(number % 3))
        assert moved.report.reused_tokens > 20
    assert first_and_last().equal(first)


@pytest.mark.parametrize(
    "places", [["cpu", "cpu", "disk", "disk", "cpu", "cpu"], ["disk", "disk", "cpu", *["disk"] * 3]]
)
@pytest.mark.heavy
def test_offloaded_layers_change_nothing(make_llm, llm, model_folder, tmp_path, places):
    spread, wanted = make_llm(offloaded(model_folder, tmp_path, places)), under_every_policy(llm)
    assert any(weight.is_meta for weight in spread.model.parameters())
    assert max(error(logits, wanted[name]) for name, logits in under_every_policy(spread).items()) < 1e-4
    assert spread.generate(chat(1, A), policy="prefix", max_new_tokens=6).token_ids == stock_tokens(llm, chat(1, A), 6)


@pytest.mark.parametrize("tied", [False, True])
def test_learned_state_knows_offloaded_weights_by_their_values(make_llm, tmp_path, tied):
    model, places = tiny_model(tie_word_embeddings=tied), ["disk", "cpu", "disk", "cpu", "cpu", "disk"]
    model.save_pretrained(tmp_path / "same")
    make_llm(model).engine.save(tmp_path / "plain.state")
    same = make_llm(offloaded(tmp_path / "same", tmp_path / "a", places))
    same.engine.load(tmp_path / "plain.state")
    same.engine.save(tmp_path / "offloaded.state")
    model.model.layers[1].mlp.up_proj.weight.data += 1
    model.save_pretrained(tmp_path / "other")
    with pytest.raises(ConfigError, match="another model"):
        make_llm(offloaded(tmp_path / "other", tmp_path / "b", places)).engine.load(tmp_path / "offloaded.state")


@needs_cuda
@pytest.mark.parametrize("main", ["cpu", 0])
def test_cuda_and_cpu_layers_give_what_the_cpu_gives(make_llm, llm, main):
    """With the CPU as the main device, each layer runs where it is. With the GPU, the CPU's are offloaded."""
    places = {**dict(zip(MODULES, ["cpu", 0, "cpu", 0, 0, "cpu"], strict=True)), "model.rotary_emb": "cpu"}
    spread, wanted = make_llm(dispatch_model(tiny_model(), places, main_device=main)), under_every_policy(llm)
    assert len(spread._engine.backend.capabilities.layout.devices) == (2 if main == "cpu" else 1)
    assert max(error(logits, wanted[name]) for name, logits in under_every_policy(spread).items()) < 1e-2
    assert error(spread.prefill(chat(1, A), policy="prefix").logits.cpu(), stock_logits(llm, chat(1, A))) < 1e-3
