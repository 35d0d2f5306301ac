"""Decoding several calls as one batch."""

import numpy as np
import pytest
import torch

from tests.families import MOVABLE, build, long_rope
from tests.programs import eventually
from tests.support import chat, error, stock_ids, stock_tokens, text, tiny_model

# It expands its KV after the cache, so attention never sees what the cache returned.
ONE_BY_ONE = ("deepseek",)


def batch_sizes(llm):
    sizes = []
    llm.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    return sizes


def started(llm, lengths):
    executor, sequences, prompts = llm.engine._executor, [], []
    for words in lengths:
        prompts.append(ids := stock_ids(llm.tokenizer, [{"role": "user", "content": text(words, words)}])[0].tolist())
        sequences.append(executor.open(len(ids) + 1, executor.variants.select(None, len(ids))))
        executor.extend(sequences[-1], np.array(ids))
    return sequences, prompts


@torch.no_grad()
def check_steps(llm, sequences, prompts, steps=3):
    for step in range(steps):
        tokens = [300 + 7 * step + row for row in range(len(prompts))]
        for prompt, token, logits in zip(prompts, tokens, llm.engine._executor.step(sequences, tokens), strict=True):
            prompt.append(token)
            assert error(logits, llm.model(torch.tensor([prompt], device=llm.model.device)).logits[0, -1]) < 1e-4


@pytest.mark.parametrize("family", MOVABLE)
def test_each_row_gets_the_stock_logits_inside_and_past_windows_as_its_buffer_grows(make_llm, family):
    llm = make_llm(build(family))
    sequences, prompts = started(llm, [3, 13, 60])
    sizes = batch_sizes(llm)
    check_steps(llm, sequences, prompts)
    assert sizes.count(3) == (1 if family.startswith(ONE_BY_ONE) else 3)


def test_rows_on_both_sides_of_longropes_switch_and_one_that_crosses_it(make_llm):
    llm = make_llm(tiny_model("phi3", **long_rope(40)))
    check_steps(llm, *started(llm, [3, 5, 29, 50, 60]), steps=6)


def test_calls_join_and_leave_and_each_gets_the_tokens_that_it_gets_alone(make_llm):
    llm = make_llm(tiny_model(eos_token_id=10_000), policy="prefix")
    calls = [(chat(seed, text(seed, 10 + 30 * seed)), limit) for seed, limit in enumerate([600, 200, 260, 150])]
    wanted, sizes = [stock_tokens(llm, *call) for call in calls], batch_sizes(llm)
    streams = [llm.stream(messages, max_new_tokens=limit) for messages, limit in calls]
    assert [stream.result.token_ids for stream in streams] == wanted
    assert set(sizes) == {1, 2, 3, 4}
    assert len(sizes) < 620


def test_a_row_that_fails_harms_no_other(llm):
    sequences, prompts = started(llm, [3, 5, 7])
    results = llm.engine._executor.step(sequences, [300, 10**6, 300])
    assert [isinstance(result, IndexError) for result in results] == [False, True, False]
    check_steps(llm, sequences[::2], [[*prompt, 300] for prompt in prompts[::2]])
    assert sequences[0].variant.forward.batches


def test_a_call_that_is_cancelled_in_its_prefill_stops_at_the_next_layer(llm):
    streams, later = [], []
    llm.model.model.layers[0].register_forward_hook(lambda *_: eventually(lambda: streams)[0].close())
    llm.model.model.layers[1].register_forward_hook(lambda *_: later.append(1))
    streams.append(llm.stream(chat(1, text(1))))
    llm.engine.drain()
    assert (later, llm.engine.stats()["bytes"]) == ([], 0)
