import pytest
import torch
from transformers import DynamicCache

from kvcomm import InvalidRequest
from tests.support import error, stock_pass, tiny_model

IDS = torch.arange(300, 324)[None]
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 512}


def cache_at(model, start):
    cache = DynamicCache()
    stock_pass(model, IDS, cache, start)
    return cache


def assert_same(found, wanted, drop=0, tolerance=1e-4):
    for left, right in zip(found.layers, wanted.layers, strict=True):
        for name in ("keys", "values"):
            target = getattr(right, name)[:, :, drop:]
            assert error(getattr(left, name), target) <= tolerance * float(target.abs().max())


@pytest.mark.parametrize("offset", [0, 7, -100, 1500])
@pytest.mark.parametrize("drop", [0, 5])
def test_a_moved_cache_is_the_stock_models_at_that_offset(llm, offset, drop):
    moved = llm.engine.apply_rotary_pos_emb(cache_at(llm.model, 100), offset, drop_num=drop)
    assert moved.get_seq_length() == 24 - drop
    assert_same(moved, cache_at(llm.model, 100 + offset), drop, tolerance=1e-3)


def test_moving_by_3_and_then_4_is_moving_by_7_and_yarn_is_not_scaled_twice(make_llm):
    llm = make_llm(tiny_model(rope_parameters=YARN))
    move = llm.engine.apply_rotary_pos_emb
    assert_same(move(move(cache_at(llm.model, 0), 3), 4), cache_at(llm.model, 7))


def test_the_moved_cache_shares_nothing_with_the_original(llm):
    original = cache_at(llm.model, 0)
    for layer in llm.engine.apply_rotary_pos_emb(original, 0).layers:
        layer.keys.zero_()
        layer.values.zero_()
    assert_same(original, cache_at(llm.model, 0), tolerance=0)


@pytest.mark.parametrize(("prefix_offset", "prefix_start"), [(None, 33), (50, 74)])
def test_a_placeholder_and_its_prefix_move_together_or_apart(llm, prefix_offset, prefix_start):
    caches = cache_at(llm.model, 0), cache_at(llm.model, 24)
    placeholder, prefix = llm.engine.rotate_segments(*caches, 9, prefix_offset, drop_num=2)
    assert_same(placeholder, cache_at(llm.model, 9), drop=2)
    assert_same(prefix, cache_at(llm.model, prefix_start))


def test_bad_arguments_are_named(llm):
    cache = cache_at(llm.model, 0)
    for arguments, cause in [
        ((cache, 1, 25), "drop_num"),
        ((cache, 1, -1), "drop_num"),
        ((cache, 0.5), "offset"),
        ((DynamicCache(), 1), "empty"),
        (((), 1), "DynamicCache"),
        ((cache_at(tiny_model(num_hidden_layers=2), 0), 1), "another model's"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            llm.engine.apply_rotary_pos_emb(*arguments)
