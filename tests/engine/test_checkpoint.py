"""What a checkpoint says about decoding, against stock `generate`."""

import pytest
import torch

from kvcomm import ContextLengthExceeded
from tests.support import chat, stock_ids, stock_tokens, text, tiny_model

ASKED = chat(1, text(1))


@pytest.mark.parametrize(
    "settings",
    [
        lambda said: {"suppress_tokens": said[:3]},
        lambda said: {"begin_suppress_tokens": said[:1]},
        lambda said: {"bad_words_ids": [said[2:4], said[7:8]]},
        lambda said: {"sequence_bias": [[said[1:3], -50.0]]},
        lambda said: {"eos_token_id": said[2], "min_new_tokens": 6},
        lambda said: {"eos_token_id": said[2], "min_length": 80},
        lambda said: {"no_repeat_ngram_size": 1},
        lambda said: {"no_repeat_ngram_size": 2, "sequence_bias": [[said[:1], 50.0]]},
    ],
)
def test_dense_says_what_stock_generate_says(make_llm, settings):
    plain, model = stock_tokens(make_llm(), ASKED, 30), tiny_model()
    model.generation_config.update(**settings(plain))
    llm = make_llm(model, policy="dense")
    assert llm.generate(ASKED, max_new_tokens=30).token_ids == stock_tokens(llm, ASKED, 30) != plain


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_k": 0, "min_p": 0.5}])
def test_sampling_keeps_to_the_checkpoints_top_k_and_min_p(make_llm, settings):
    (model := tiny_model()).generation_config.update(do_sample=True, **settings)
    llm = make_llm(model, policy="dense")
    logits = model(stock_ids(llm.tokenizer, ASKED)).logits[0, -1]
    allowed = logits.topk(3).indices if settings["top_k"] else torch.where((logits - logits.max()).exp() >= 0.5)[0]
    found = {llm.generate(ASKED, max_new_tokens=1, temperature=1, seed=seed).token_ids[0] for seed in range(20)}
    assert len(found) > 1
    assert found <= set(allowed.tolist())


def test_yarn_lengthens_the_context(make_llm):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 10_000.0}
    llm, messages = (
        make_llm(tiny_model("qwen2", max_position_embeddings=256, rope_parameters=yarn)),
        chat(1, text(1, 500)),
    )
    assert llm.generate(messages, max_new_tokens=4).token_ids == stock_tokens(llm, messages, 4)
    with pytest.raises(ContextLengthExceeded, match="context of 1,024"):
        llm.generate(chat(1, text(1, 1100)))
