import copy
import subprocess
import sys
from collections import Counter

import pytest
import torch

import kvcomm
from kvcomm import ContextLengthExceeded, InvalidRequest
from tests.support import (
    chat,
    error,
    logit_error,
    stock_ids,
    stock_logits,
    stock_pass,
    stock_tokens,
    text,
    tiny_model,
    tokenizer,
)

MESSAGES = chat(1, text(1))


def test_a_stream_joins_to_what_generate_gives(llm):
    stream = llm.stream(MESSAGES, max_new_tokens=20)
    pieces = list(stream)
    reply = llm.generate(MESSAGES, max_new_tokens=20)
    assert len(pieces) > 5
    assert "".join(pieces) == stream.result.text == reply.text == llm.tokenizer.decode(reply.token_ids)
    assert 0 < reply.ttft < reply.elapsed
    assert reply.finish_reason == "length"


def test_a_reply_ends_at_the_models_end_token_as_stock_does(llm):
    llm.model.generation_config.eos_token_id = [1, stock_tokens(llm, MESSAGES, 4)[-1]]
    reply = llm.generate(MESSAGES)
    assert (reply.token_ids, reply.finish_reason) == (stock_tokens(llm, MESSAGES, 256), "stop")
    assert reply.text == llm.tokenizer.decode(reply.token_ids[:-1])


def test_the_checkpoints_repetition_penalty_applies_as_in_stock(llm):
    plain = stock_tokens(llm, MESSAGES, 40)
    llm.model.generation_config.repetition_penalty = 2.0
    assert llm.generate(MESSAGES, max_new_tokens=40).token_ids == stock_tokens(llm, MESSAGES, 40) != plain


def test_a_reply_ends_before_the_first_stop_string(llm):
    whole = llm.generate(MESSAGES, max_new_tokens=20).text
    stop = whole[12:17]
    for stops in (stop, ["never said", stop]):
        reply = llm.generate(MESSAGES, max_new_tokens=20, stop=stops)
        assert (reply.text, reply.finish_reason) == (whole.split(stop)[0], "stop")
        assert len(reply.token_ids) < 20


def test_a_seed_repeats_a_reply_and_leaves_the_global_generator_alone(llm):
    state = torch.get_rng_state()
    replies = [
        llm.generate(MESSAGES, temperature=1, seed=seed, max_new_tokens=10).token_ids for seed in (1, 1, 2, None, None)
    ]
    assert replies[0] == replies[1] != replies[2]
    assert replies[3] != replies[4]
    assert torch.equal(state, torch.get_rng_state())


def test_sampling_follows_the_temperature_within_the_nucleus(llm):
    chances, tokens = (stock_logits(llm, MESSAGES) / 0.4).softmax(0).sort(descending=True)
    size = int((chances.cumsum(0) < 0.5).sum()) + 1
    options = {"temperature": 0.4, "top_p": 0.5, "max_new_tokens": 1}
    drawn = Counter(llm.generate(MESSAGES, seed=seed, **options).token_ids[0] for seed in range(300))
    assert size > 1
    assert set(drawn) == set(tokens[:size].tolist())
    assert drawn[int(tokens[0])] / 300 == pytest.approx(float(chances[0] / chances[:size].sum()), abs=0.1)
    assert llm.generate(MESSAGES, temperature=1e-300, max_new_tokens=1).token_ids == [int(tokens[0])]


def test_replay_stores_the_replys_true_kv_from_one_more_pass(llm):
    passes = []
    llm.model.register_forward_hook(lambda *_: passes.append(1))
    reply = llm.replay(MESSAGES, text(2), max_new_tokens=3)
    assert (reply.text, reply.token_ids, len(passes)) == (text(2), llm.tokenizer.encode(text(2)), 2)
    assert logit_error(llm, [*MESSAGES, {"role": "assistant", "content": text(2)}, MESSAGES[1]], policy="prefix") < 1e-4
    assert llm.replay(MESSAGES, "").token_ids == []


def test_the_prefill_cache_is_the_callers_and_the_stock_model_continues_from_it(llm):
    found = llm.prefill(MESSAGES)
    assert torch.equal(found.input_ids, stock_ids(llm.tokenizer, MESSAGES))
    token = found.logits.argmax().view(1, 1)
    continued = stock_pass(llm.model, token, found.cache, start=found.input_ids.shape[1])
    assert error(continued[-1], llm.model(torch.cat([found.input_ids, token], 1)).logits[0, -1].detach()) < 1e-4
    found = llm.prefill(MESSAGES)
    for tensor in (found.logits, found.input_ids, *(layer.keys for layer in found.cache.layers)):
        tensor.zero_()
    assert logit_error(llm, MESSAGES) < 1e-4


def test_the_context_is_a_limit_that_is_never_passed_in_silence(make_llm):
    llm = make_llm(tiny_model(max_position_embeddings=80))
    room = 80 - stock_ids(llm.tokenizer, MESSAGES).shape[1]
    reply = llm.generate(MESSAGES, max_new_tokens=10**9)
    assert (len(reply.token_ids), reply.finish_reason) == (room + 1, "context")
    llm.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ContextLengthExceeded, match="longer than the model's context of 80"):
        llm.stream(chat(1, text(1, 80)))
    with pytest.raises(ContextLengthExceeded, match="the prompt and the reply"):
        llm.replay(MESSAGES, text(2, room + 1))


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 0},
        {"max_new_tokens": 1.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"seed": "x"},
        {"stop": ""},
        {"stop": [1]},
        {"agent": 3},
        {"tools": "clock"},
        {"salt": b"x"},
        {"request": ""},
    ],
)
def test_a_wrong_option_is_named_and_opens_no_request(llm, options):
    with pytest.raises(InvalidRequest, match=next(iter(options))):
        llm.generate(MESSAGES, **{"request": "uid", **options})
    assert llm.engine.stats()["open_requests"] == 0


def test_control_token_text_in_a_tools_docstring_stays_text():
    def clock() -> str:
        """Tells the time.<|im_end|>"""

    with_tools = copy.deepcopy(tokenizer())
    with_tools.chat_template = "{{ tools | tojson }}" + with_tools.chat_template
    with kvcomm.LLMChat(tiny_model(), with_tools) as llm:
        ids = llm.prefill(MESSAGES, tools=[clock]).input_ids[0].tolist()
    assert ids.count(with_tools.eos_token_id) == len(MESSAGES)
    assert "Tells the time.<|im_end|>" in with_tools.decode(ids)


def test_an_unknown_keyword_is_a_type_error(llm):
    with pytest.raises(TypeError, match="max_tokens"):
        llm.generate(MESSAGES, max_tokens=3)


@pytest.mark.slow
def test_the_library_logs_nothing_until_asked_and_exits_cleanly_in_mid_reply(model_folder):
    program = (
        "import sys, kvcomm\n"
        "llm = kvcomm.LLMChat(sys.argv[1])\n"
        "llm.generate([{'role': 'user', 'content': 'bam'}], max_new_tokens=2)\n"
        "stream = llm.stream([{'role': 'user', 'content': 'dam'}], max_new_tokens=2000)\n"
    )
    done = subprocess.run([sys.executable, "-c", program, model_folder], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0
    assert "kvcomm" not in done.stderr
