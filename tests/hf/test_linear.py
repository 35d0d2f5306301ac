"""kvcomm's kernels for linear layers, against the stock model's."""

import pytest
import torch
from torch import nn

from kvcomm.hf.linear import HostLinear, with_host_linears
from tests.support import chat, logit_error, stock_tokens, text, wide_model

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the kernels are for x86")


def running(llm):
    return [
        each for each in llm.engine._executor.variants.select().forward._model.modules() if type(each) is HostLinear
    ]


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


@pytest.mark.parametrize("change", ["trained", "weight", "module", "forward", "data, then reset"])
def test_a_change_to_the_model_is_followed(make_llm, change):
    llm, messages = make_llm(wide_model(), policy="dense"), chat(1, text(1))
    before, mlp = llm.prefill(messages).logits, llm.model.model.layers[1].mlp
    if change == "trained":
        with torch.no_grad():
            mlp.up_proj.weight.mul_(2)
    elif change == "weight":
        mlp.up_proj.weight = nn.Parameter(2 * mlp.up_proj.weight)
    elif change == "module":
        mlp.act_fn = nn.Tanh()
    elif change == "forward":
        mlp.forward = lambda states: states
    else:
        mlp.up_proj.weight.data *= 2
        llm.engine.reset()
    assert logit_error(llm, messages) < 1e-4
    assert (llm.prefill(messages).logits - before).abs().max() > 0.1


def test_a_hook_that_is_added_later_sees_the_pass(make_llm):
    llm, rows = make_llm(wide_model()), []
    llm.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, output: rows.append(output.shape[1]))
    assert [llm.prefill(chat(1, text(1))).report.prompt_tokens] == rows
