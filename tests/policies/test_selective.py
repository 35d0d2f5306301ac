"""cacheblend, epic and qcfuse choose the tokens that their papers do, worked out here with the stock model."""

import pytest
import torch
from transformers import DynamicCache

from kvcomm import ConfigError
from kvcomm.backends.hf.compat import cache_argument
from kvcomm.policies import CacheBlend, Epic, QCFuse, Route
from kvcomm.policies.qcfuse import Calibration
from tests.support import chat, positions, stock_pass, text, tiny_model

A, B = text("A", 60), text("B", 40)
MESSAGES = chat(1, B, A, "bam dam fam gam kam?")


@pytest.fixture
def llm(make_llm):
    """Its attention is eager, so that the stock model can return it."""
    llm = make_llm(tiny_model(attention="eager", num_hidden_layers=5))
    llm.preload([A, B])
    return llm


def prefill(llm, policy, messages=MESSAGES):
    request = llm.request()
    found = llm.prefill(messages, policy=policy, request=request)
    llm.engine.discard_request(request)
    return found


def chosen(llm, policy, messages=MESSAGES):
    return positions(prefill(llm, policy, messages).report, "chose to recompute")


def texts(found):
    return [range(span.start, span.end) for span in found.report.spans if span.kind == "reused"]


def top(scores, found, count):
    return sorted(sorted((at for span in texts(found) for at in span), key=lambda at: -scores[at])[:count])


@torch.no_grad()
def query_attention(llm, found, hidden):
    """What the query pays each token in each layer, where no layer's output draws on its `hidden` tokens."""
    paid, start = [], texts(found)[-1].stop
    found.cache.crop(start - found.report.prompt_tokens)

    def hide(module, arguments, options):
        whole = {
            **options,
            cache_argument(llm.model): DynamicCache((each.keys, each.values) for each in found.cache.layers),
        }
        paid.append(module.forward(*arguments, **whole)[1][0].mean((0, 1)))
        mask = options["attention_mask"].clone()
        mask[..., hidden(module.layer_idx)] = -torch.inf
        return arguments, {**options, "attention_mask": mask}

    hooks = [layer.self_attn.register_forward_pre_hook(hide, with_kwargs=True) for layer in llm.model.model.layers]
    stock_pass(llm.model, found.input_ids[:, start:], found.cache, start)
    for hook in hooks:
        hook.remove()
    return torch.stack(paid)


def test_epic_recomputes_the_first_tokens_of_each_text(llm):
    first, second = texts(prefill(llm, "rotate"))
    assert chosen(llm, Epic(5)) == [*first[:5], *second[:5]]
    assert chosen(llm, Epic(50)) == [*first, *second[:50]]
    assert chosen(llm, Epic(0)) == []


def test_cacheblend_recomputes_the_tokens_that_deviate_most_after_the_first_layer(llm):
    moved, true = prefill(llm, "rotate"), DynamicCache()
    stock_pass(llm.model, moved.input_ids, true)
    stale, fresh = moved.cache.layers[1], true.layers[1]
    deviation = ((stale.keys - fresh.keys).square() + (stale.values - fresh.values).square()).sum((0, 1, 3))
    assert chosen(llm, CacheBlend()) == top(deviation, moved, 15)
    assert (prefill(llm, CacheBlend()).cache.layers[1].values - fresh.values).abs().max() < 1e-5


@pytest.mark.parametrize(("digest_ratio", "digest"), [(1, 60), (0.2, 12)])
def test_qcfuse_recomputes_what_the_query_attends_to_over_sinks_and_each_layers_top_tokens(llm, digest_ratio, digest):
    messages = chat(1, A, "bam dam fam gam kam?")
    found = prefill(llm, "rotate", messages)
    [span] = texts(found)
    salience = next(each.salience for each in llm._engine.cache.budget.charges if len(each.tokens) == len(span) == 60)

    def hidden(layer):
        seen = {0, 1, *(salience[layer, 2:].topk(digest - 2).indices + 2).tolist()}
        return [at for index, at in enumerate(span) if index not in seen]

    wanted = top(query_attention(llm, found, hidden)[2:4].mean(0), found, 18)
    assert chosen(llm, QCFuse(0.3, digest_ratio, 2, range(2, 4)), messages) == wanted
    assert chosen(llm, QCFuse(0.3, 0.05, 2, range(2, 4)), messages) != wanted


def test_qcfuse_calibrates_on_its_first_calls_and_then_stops_at_the_deepest_critical_layer(llm):
    reached = []
    for index, layer in enumerate(llm.model.model.layers):
        layer.register_forward_pre_hook(lambda *_, index=index: reached.append(index))
    for seed in range(3):
        assert llm._engine.learned.get(Calibration, Route("", "", "")).critical_layers == []
        llm.prefill(chat(seed, A, B, text(seed, 6)), policy="qcfuse")
    found = llm._engine.learned.get(Calibration, Route("", "", ""))
    assert len(found.critical_layers) == 3
    assert sorted(found.recall[layer] for layer in found.critical_layers) == sorted(found.recall)[-3:]
    assert chosen(llm, QCFuse()) == chosen(llm, QCFuse(critical_layers=found.critical_layers))
    reached.clear()
    chosen(llm, QCFuse(critical_layers="0-1"))
    assert reached == [0, 1, 0, 1, 2, 3, 4]


def test_critical_layers_may_be_a_list_a_range_or_text():
    forms = ([3, 1, 2], range(1, 4), "1-3", " 1, 2-3 ")
    assert {QCFuse(critical_layers=form) for form in forms} == {QCFuse(critical_layers=(1, 2, 3))}


@pytest.mark.parametrize(
    ("policy", "setting", "value"),
    [
        *((CacheBlend, "ratio", value) for value in (-0.1, 1.5, float("nan"), "0.1", True)),
        *((Epic, "tokens", value) for value in (-1, 1.5)),
        (QCFuse, "ratio", 30),
        (QCFuse, "digest_ratio", 2),
        (QCFuse, "sinks", -1),
        *((QCFuse, "critical_layers", value) for value in ([], [-1], [1.5], "3-1", "deep", range(10**30), True)),
    ],
)
def test_a_setting_out_of_range_is_refused(policy, setting, value):
    with pytest.raises(ConfigError, match=f"{setting} must be"):
        policy(**{setting: value})


def test_a_critical_layer_that_the_model_lacks_is_refused(llm):
    with pytest.raises(ConfigError, match="0 to 4"):
        prefill(llm, QCFuse(critical_layers=[5]))
