"""Several sequences' rows in one pass."""

import numpy as np
import pytest
import torch

from kvcomm.backends.base import BatchItem
from tests.families import MOVABLE, build, long_rope
from tests.programs import eventually
from tests.support import chat, error, stock_tokens, text, tiny_model

# It expands its KV after the cache, so attention never sees what the cache returned.
ONE_BY_ONE = ("deepseek",)


def rows_of_passes(llm):
    sizes = []
    llm.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    return sizes


class Text:
    """A sequence of random tokens with a buffer of its own, and the stock model's logits for it."""

    def __init__(self, llm, length):
        self.llm, self.tokens = llm, np.random.default_rng(length).integers(2, 300, length)
        self.kv, self.variant = llm._engine.cache.allocate(length), llm._engine.backend.variant(None, length)
        with torch.no_grad():
            self.stock = llm.model(torch.tensor(self.tokens, device=llm.model.device)[None]).logits[0]

    def rows(self, positions, logits=None):
        positions = np.array(positions)
        wanted = len(positions) if logits is None else logits
        return BatchItem(self.kv, self.variant, self.tokens[positions], positions, wanted)


def check(batch):
    """`batch` has each item's text."""
    outcomes = next(iter(batch.values())).llm._engine.backend.run(list(batch), lambda: False)
    for (item, source), logits in zip(batch.items(), outcomes, strict=True):
        assert len(logits) == item.logits
        assert not item.logits or error(logits, source.stock[item.positions[-item.logits :]]) < 1e-4


@pytest.mark.parametrize("family", MOVABLE)
def test_decoding_chunks_and_scattered_rows_share_a_pass_and_get_the_stock_logits_inside_and_past_windows(
    make_llm, family
):
    llm = make_llm(build(family))
    short, middle, long, late = (Text(llm, length) for length in (9, 30, 70, 50))
    sizes = rows_of_passes(llm)
    check({short.rows(range(6), 0): short, middle.rows(range(22), 1): middle, long.rows(range(66), 0): long})
    for step in range(3):
        decoding = {each.rows([at + step]): each for each, at in ((short, 6), (middle, 22), (long, 66))}
        check(decoding | {late.rows(range(15 * step, 15 * step + 15), 2): late})
    check({long.rows([0, 3, 30, 31, 50, 69]): long, middle.rows([25]): middle, late.rows(range(45, 50)): late})
    assert (sizes == [94, 18, 18, 18, 12]) != family.startswith(ONE_BY_ONE)
    assert llm._engine.backend.capabilities.ragged != family.startswith(ONE_BY_ONE)


def test_rows_on_both_sides_of_longropes_switch_and_one_that_crosses_it(make_llm):
    llm = make_llm(tiny_model("phi3", eos_token_id=10_000, **long_rope(40)))
    texts = [Text(llm, length) for length in (8, 30, 60, 70)]
    check({each.rows(range(len(each.tokens) - 1), 0): each for each in texts})
    check({each.rows([len(each.tokens) - 1]): each for each in texts})
    prompts = [[{"role": "user", "content": text(words, words)}] for words in (3, 29, 50)]
    alone = [llm.generate(each, max_new_tokens=12, policy="dense").token_ids for each in prompts]
    streams = [llm.stream(each, max_new_tokens=12, policy="dense") for each in prompts]
    assert [stream.result.token_ids for stream in streams] == alone
    assert streams[1].result.report.prompt_tokens < 40 < streams[1].result.report.prompt_tokens + 11


def test_calls_join_and_leave_and_each_gets_the_tokens_that_it_gets_alone(make_llm):
    llm = make_llm(tiny_model(eos_token_id=10_000), policy="prefix")
    calls = [(chat(seed, text(seed, 10 + 30 * seed)), limit) for seed, limit in enumerate([600, 200, 260, 150])]
    wanted, sizes = [stock_tokens(llm, *call) for call in calls], rows_of_passes(llm)
    streams = [llm.stream(messages, max_new_tokens=limit) for messages, limit in calls]
    assert [stream.result.token_ids for stream in streams] == wanted
    assert set(sizes) >= {1, 2, 3, 4}
    assert len(sizes) < 620


def test_a_row_that_fails_harms_no_other(llm):
    texts = [Text(llm, length) for length in (6, 8, 10)]
    check({each.rows(range(4)): each for each in texts})
    texts[1].tokens[4] = 10**6
    outcomes = llm._engine.backend.run([each.rows([4]) for each in texts], lambda: False)
    assert [isinstance(outcome, IndexError) for outcome in outcomes] == [False, True, False]
    check({each.rows([5]): each for each in texts[::2]})
    assert texts[0].variant.model.ragged


def test_a_call_that_is_cancelled_in_its_prefill_stops_at_the_next_layer(llm):
    streams, later = [], []
    llm.model.model.layers[0].register_forward_hook(lambda *_: eventually(lambda: streams)[0].close())
    llm.model.model.layers[1].register_forward_hook(lambda *_: later.append(1))
    streams.append(llm.stream(chat(1, text(1))))
    llm.engine.drain()
    assert (later, llm.engine.stats()["bytes"]) == ([], 0)
