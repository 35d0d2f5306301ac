"""Engines that prefill for each other."""

import asyncio

import pytest
import torch

from kvcomm import ConfigError, InvalidRequest, ModelError
from kvcomm.store import MemoryStore
from kvcomm.transfer import LookupBuffer
from tests.families import MOVABLE, build
from tests.support import chat, logit_error, stock_ids, stock_tokens, text, tiny_model

A = text("A", 150)


@pytest.fixture
def side(make_llm):
    buffer, store = LookupBuffer(), MemoryStore()

    def make(model=None, policy="prefix", **config):
        llm = make_llm(
            model, policy=policy, config={"transfer": buffer, "store": store, "transfer_timeout": 0.1, **config}
        )
        llm.computed = []
        llm.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: llm.computed.append(ids[0].numel()))
        return llm

    yield make
    buffer.close()


@pytest.mark.filterwarnings("ignore:the KV of")
@pytest.mark.parametrize(
    "family", ["llama", "gpt2", *(name for name in MOVABLE if name.startswith(("deepseek", "gemma4", "mistral")))]
)
def test_the_decode_side_computes_one_token_of_the_prompt_and_gives_the_stock_reply(side, family):
    prefill, decode = (side(build(family), store=None) for _ in range(2))
    report = prefill.hand_over(chat(1, A), "r1")
    reply = decode.generate(chat(1, A), handover="r1", max_new_tokens=12)
    assert set(decode.computed) == {1}
    assert (reply.report, reply.token_ids) == (report, stock_tokens(decode, chat(1, A), 12))


def test_layers_of_several_shapes_are_not_stacked(side):
    (llm := side(build("gemma4_text"))).hand_over(chat(1, A), "r1")
    with pytest.raises(InvalidRequest, match="differ in shape"):
        llm.engine.config.transfer.drop_select(stock_ids(llm.tokenizer, chat(1, A)), None, "r1", 0)


def test_the_decode_side_may_start_first(side):
    prefill, decode = side(), side(transfer_timeout=60, store=None)

    async def both():
        decoding = asyncio.create_task(decode.agenerate(chat(1, A), handover="r1", max_new_tokens=4))
        await asyncio.sleep(0.1)
        prefill.hand_over(chat(1, A), "r1")
        return await decoding

    assert asyncio.run(both()).token_ids == stock_tokens(prefill, chat(1, A), 4)
    assert set(decode.computed) == {1}


def test_if_nothing_arrives_the_decode_side_computes_it(side):
    reply = (decode := side()).generate(chat(1, A), handover="lost", max_new_tokens=4)
    assert reply.report.computed_tokens == decode.computed[0] > 150
    assert reply.token_ids == stock_tokens(decode, chat(1, A), 4)


def test_a_team_reuses_as_in_one_process_and_approximate_kv_stays_approximate(side, make_llm):
    prefill, decode, alone = side(policy="rotate"), side(policy="rotate"), make_llm(policy="rotate")
    said = [A]
    for number in range(3):
        messages, reply = chat(number, *said), text(f"reply {number}", 60)
        wanted = alone.generate(messages, max_new_tokens=8, request="unkept")
        alone.engine.discard_request("unkept")
        alone.replay(messages, reply)
        for name in "ab":
            prefill.hand_over(messages, name, request="unkept" if name == "a" else None)
            prefill.engine.discard_request("unkept")
        found = decode.generate(messages, handover="a", max_new_tokens=8, request="unkept")
        decode.engine.discard_request("unkept")
        assert found.token_ids == wanted.token_ids
        assert found.report.reused_tokens == wanted.report.reused_tokens >= 150 * bool(number) + 58 * number
        decode.replay(messages, reply, handover="b")
        decode.engine.drain()
        said.append(reply)
    assert logit_error(decode, messages, policy="prefix") < 1e-4


def test_an_entry_that_does_not_fit_the_call_is_refused_by_name(side):
    prefill, decode = side(policy="rotate"), side(policy="rotate")
    prefill.prefill(chat(1, A))
    prefill.hand_over(chat(2, A), "r1")
    for llm, messages, options, words in [
        (side(tiny_model(seed=1)), chat(2, A), {}, "is from the model"),
        (decode, chat(3, A), {}, "other input_tokens"),
        (decode, chat(2, A), {"salt": "s"}, "another salt"),
        (decode, chat(2, A), {"policy": "prefix"}, "approximate"),
        (decode, chat(2, A), {"policy": {"max_kl": 0}}, "approximate"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            llm.generate(messages, handover="r1", **options)
    buffer, ids = decode.engine.config.transfer, stock_ids(decode.tokenizer, chat(2, A))
    key, value, hidden, roi = selected = buffer.drop_select(ids, None, "r1", 0)
    assert (key.shape, hidden, selected.origin.exact) == ((3, ids.shape[1] - 1, 2, 16), None, False)
    buffer.insert(ids, roi, key.half(), value.half(), torch.ones(1, 4), "r2", selected.origin)
    with pytest.raises(InvalidRequest, match="the dtype"):
        decode.generate(chat(2, A), handover="r2")


def test_a_role_needs_its_setting_and_a_model_whose_cache_can_be_cut(llm, side):
    for call in (lambda: llm.hand_over(chat(1, A), "r"), lambda: llm.generate(chat(1, A), handover="r")):
        with pytest.raises(ConfigError, match="`transfer` setting"):
            call()
    with pytest.raises(ConfigError, match="redis://"):
        side(transfer="/a/folder")
    with pytest.raises(ModelError, match="can't be handed"):
        side(build("lfm2"))
