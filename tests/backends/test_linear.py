"""kvcomm's kernels for linear layers, against the stock model's."""

import ctypes
import threading
import weakref
from functools import partial

import pytest
import torch
from torch import nn

from kvcomm.backends.hf.linear import HostLinear, with_host_linears
from tests.support import chat, logit_error, stock_tokens, text, wide_model

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the kernels are for x86")


@pytest.fixture(autouse=True)
def unfused(monkeypatch):
    """These kernels serve the models that the fused pass doesn't."""
    monkeypatch.setattr("kvcomm.backends.hf.fusing._ARCHITECTURES", ())


def running(llm):
    return [each for each in llm._engine.backend.variant().model.model.modules() if type(each) is HostLinear]


@pytest.mark.parametrize("packed_bytes", [0, 1 << 30])
@pytest.mark.parametrize("bias", [False, True])
def test_any_number_of_rows_gives_what_the_stock_layer_gives(packed_bytes, bias):
    model = wide_model(mlp_bias=bias, intermediate_size=387)
    stock, ours = model.model.layers[0].mlp.up_proj, with_host_linears(model, packed_bytes).model.layers[0].mlp.up_proj
    assert (type(stock), type(ours), ours.packed is None) == (nn.Linear, HostLinear, not packed_bytes)
    with torch.no_grad():
        for weight in [stock.bias] if bias else ():
            weight.normal_()
        for rows in (0, 1, 2, 3, 4, 5, 8, 9, 127, 129, 512, 513, 1100):
            for inputs in (torch.randn(1, rows, 256), torch.randn(256, rows).T, torch.randn(rows, 2, 256)[:, 1:]):
                torch.testing.assert_close(ours(inputs), stock(inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt_neox"])
def test_a_chat_gives_the_stock_models_logits_and_tokens_and_leaves_the_model_alone(make_llm, family):
    llm = make_llm(wide_model(family), policy="prefix")
    assert running(llm)
    for messages in (chat(1, text(1, 90)), chat(1, text(1, 90), text(2, 30))):
        assert logit_error(llm, messages) < 1e-4
        assert llm.generate(messages, max_new_tokens=8).token_ids == stock_tokens(llm, messages, 8)
    assert not any(isinstance(each, HostLinear) for each in llm.model.modules())


@pytest.mark.parametrize(("memory", "packed"), [("2MB", False), ("100MB", True)])
def test_weights_are_copied_only_if_they_are_small_beside_the_budget(make_llm, memory, packed):
    assert any(each.packed is not None for each in running(make_llm(wide_model(), config={"memory": memory}))) == packed


class Steer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.strengths = inner, [1]

    def forward(self, states):
        return self.inner(states) * self.strengths[0]


@pytest.mark.parametrize(
    "change", ["in place", "data", "new data", "fused optimiser", "weight", "module", "attribute", "forward"]
)
def test_a_change_to_the_model_is_followed_each_time(make_llm, change):
    llm, messages = make_llm(wide_model(), policy="dense"), chat(1, text(1))
    layer = llm.model.model.layers[1]
    for number in (2, 3, 4):
        before, weight = llm.prefill(messages).logits, layer.mlp.up_proj.weight
        if change == "in place":
            with torch.no_grad():
                weight[5:] *= 2
        elif change == "data":
            weight.data *= 2
        elif change == "new data":
            weight.data = torch.cat([weight.data[:1], 2 * weight.data[1:]])
        elif change == "fused optimiser":
            weight.grad = weight.detach().clone()
            torch.optim.AdamW([weight], lr=0.1, fused=True).step()
        elif change == "weight":
            layer.mlp.up_proj.weight = nn.Parameter(2 * weight)
        elif change == "module":
            del layer.mlp.act_fn
            layer.mlp.act_fn = nn.LeakyReLU(number)
        elif change == "attribute":
            layer.self_attn.scaling = number / 7
        else:
            layer.mlp.forward = partial(torch.mul, other=number)
        assert logit_error(llm, messages) < 1e-4
        assert (llm.prefill(messages).logits - before).abs().max() > 0.1


def test_a_change_that_goes_unseen_is_followed_after_a_reset(make_llm):
    llm, messages = make_llm(wide_model(), policy="prefix"), chat(1, text(1))
    before = llm.prefill(messages).logits
    llm.model.model.layers[1].mlp.up_proj.weight.data[5:] *= 2
    llm.engine.reset()
    assert logit_error(llm, messages) < 1e-4
    assert (llm.prefill(messages).logits - before).abs().max() > 0.1


def test_running_the_stock_model_is_no_change(make_llm):
    llm = make_llm(wide_model())
    before = running(llm)
    stock_tokens(llm, chat(1, "bam"), 2)
    assert running(llm) == before != []


def test_asking_the_stock_model_for_its_hidden_states_leaves_the_kernels_on(make_llm):
    llm = make_llm(wide_model())
    llm.model(torch.tensor([[1, 2, 3]]), output_hidden_states=True)
    assert running(llm)
    assert logit_error(llm, chat(1, text(1))) < 1e-4


def test_a_users_own_module_and_hook_run_on_the_original(make_llm):
    llm, messages, seen = make_llm(wide_model(), policy="dense"), chat(1, text(1)), []
    layer = llm.model.model.layers[1]
    with layer.register_forward_hook(lambda module, *_: seen.append(module)):
        llm.prefill(messages)
    assert seen == [layer]
    assert running(llm)
    layer.mlp = Steer(layer.mlp)
    for strength in (2, 5):
        layer.mlp.strengths[0] = strength
        assert logit_error(llm, messages) < 1e-4


def test_weights_that_were_made_in_inference_mode_are_followed_too(make_llm):
    with torch.inference_mode():
        model = wide_model()
    llm = make_llm(model, policy="dense")
    with torch.inference_mode():
        model.model.layers[1].mlp.up_proj.weight[5:] *= 2
    assert running(llm)
    assert logit_error(llm, chat(1, text(1))) < 1e-4


def test_a_global_hook_and_a_patched_class_are_run(make_llm, monkeypatch):
    llm, messages = make_llm(wide_model(), policy="dense"), chat(1, text(1))
    mlp = llm.model.model.layers[1].mlp
    with nn.modules.module.register_module_forward_hook(lambda module, _, out: 3 * out if module is mlp else out):
        assert logit_error(llm, messages) < 1e-4
    monkeypatch.setattr(nn.Linear, "forward", lambda self, states: 2 * states @ self.weight.T)
    assert logit_error(llm, messages) < 1e-4


@pytest.mark.parametrize("thing", [threading.Lock(), ctypes.pointer(ctypes.c_int())], ids=["lock", "pointer"])
def test_a_model_that_cannot_be_copied_runs_as_it_is(make_llm, thing):
    (model := wide_model()).thing = thing
    assert logit_error(make_llm(model), chat(1, text(1))) < 1e-4


def test_closing_frees_the_packed_weights(make_llm):
    llm = make_llm(wide_model())
    llm.generate(chat(1, text(1)), max_new_tokens=2)
    packed = weakref.ref(running(llm)[0].packed)
    llm.close()
    assert packed() is None
