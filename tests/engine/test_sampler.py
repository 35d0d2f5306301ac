"""Choosing for a whole batch, against transformers' processors and `torch.multinomial` a token at a time."""

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from kvcomm import ModelError
from kvcomm.backends.base import GenerationDefaults
from kvcomm.engine import core, sampler
from kvcomm.engine.sampler import Draw, Sampler, SamplingParams, choose
from tests.support import chat, stock_tokens, text

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]
SETTINGS = [
    {},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.6, "logprobs": 2},
    {"temperature": 2, "top_k": 3, "logit_bias": {4: 2.0, 999: 1.0}},
    {"temperature": 1, "top_k": 999, "top_p": 1e-9},
    {"presence_penalty": 1, "frequency_penalty": 0.5, "logprobs": 0},
]
PROMPT, TOKENS = [1, 2, 3], 24


def logits_after(reply, device):
    return torch.randn(12, generator=torch.Generator().manual_seed(hash(tuple(reply)) % 1000)).to(device)


def one_by_one(params, penalty, device):
    generator, reply = torch.Generator(device).manual_seed(params.seed), []
    for _ in range(TOKENS):
        scores = logits_after(reply, device)
        for token in range(12):
            scores[token] += params.logit_bias.get(token, 0) - params.frequency_penalty * reply.count(token)
            scores[token] -= params.presence_penalty * (token in reply)
        scores = RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([PROMPT + reply], device=device), scores[None])
        if params.temperature:
            scores = TopKLogitsWarper(params.top_k or 12)(None, scores.double() / params.temperature)
            chances = TopPLogitsWarper(params.top_p)(None, scores).softmax(1)
        reply.append(int(torch.multinomial(chances, 1, generator=generator) if params.temperature else scores.argmax()))
    return reply


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_a_mixed_batch_with_right_and_wrong_drafts_gives_each_call_its_own_tokens(device, penalty):
    params = [SamplingParams(seed=seed, **each) for seed, each in enumerate(SETTINGS)]
    wanted, rng = [one_by_one(each, penalty, device) for each in params], np.random.default_rng(0)
    replies = {Sampler(each, GenerationDefaults(frozenset(), penalty), None): [] for each in params}
    while any(len(reply) < TOKENS for reply in replies.values()):
        draws = []
        for (own, reply), true in zip(replies.items(), wanted, strict=True):
            draft = [token if rng.random() < 0.7 else 0 for token in true[len(reply) :][: rng.integers(4)]]
            logits = torch.stack([logits_after(reply + draft[:at], device) for at in range(len(draft) + 1)])
            draws.append(Draw(own, logits, np.array(PROMPT + reply), draft))
        choose(draws)
        for draw, reply in zip(draws, replies.values(), strict=True):
            for guess in [*draw.draft, None]:
                reply.append(draw.sampler(None, np.array(PROMPT + reply)))
                if reply[-1] != guess:
                    break
    assert [reply[:TOKENS] for reply in replies.values()] == wanted
    scored, true = list(replies)[2].scores[5], logits_after(wanted[2][:5], device).log_softmax(0)
    assert (scored.token, scored.logprob) == (wanted[2][5], pytest.approx(float(true[wanted[2][5]])))
    assert [token for token, _ in scored.likeliest] == true.topk(2).indices.tolist()


def test_logits_that_are_no_numbers_fail_only_their_own_call():
    good, bad = (Sampler(SamplingParams(temperature=1, top_p=0.1), GenerationDefaults(frozenset(), 1), 0) for _ in "ab")
    seen = np.array(PROMPT)
    choose([Draw(good, torch.eye(5)[3:4], seen, []), Draw(bad, torch.full((1, 5), torch.nan), seen, [])])
    assert good(None, seen) == 3
    with pytest.raises(ModelError, match="aren't numbers"):
        bad(None, seen)


def test_a_call_whose_choice_fails_takes_no_other_with_it(llm):
    with llm.stream(chat(1, text(1)), max_new_tokens=200) as stream:
        with pytest.raises(OverflowError):
            llm.generate(chat(2, "bam"), temperature=10**400)
        assert stream.result.token_ids == stock_tokens(llm, chat(1, text(1)), 200)


def test_the_engine_chooses_once_for_each_pass(llm, monkeypatch):
    sizes = []
    monkeypatch.setattr(core, "choose", lambda draws: (sizes.append(len(draws)), choose(draws)))
    monkeypatch.setattr(sampler, "choose", lambda _: pytest.fail("a call chose alone"))
    streams = [llm.stream(chat(seed, text(seed)), max_new_tokens=40, temperature=1, seed=seed) for seed in range(3)]
    assert sum(each.result.steps + 1 for each in streams) == sum(sizes) > len(sizes)
