"""Attention without a full mask, against torch's with one."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from kvcomm.backends.hf.split_kv import SplitKVAttention
from tests.support import chat, error, logit_error, text, tiny_model

EDGES = st.sampled_from([0, 1, 510, 511, 512, 513, 1023, 1024, 1535, 1536])
RUNS = st.lists(st.tuples(EDGES | st.integers(0, 1700), st.sampled_from([1, 2, 9, 200, 600])), min_size=1, max_size=5)


@settings(max_examples=60)
@given(RUNS, st.sampled_from([1, 3]), st.sampled_from([torch.float32, torch.bfloat16]))
def test_it_is_masked_attention(runs, group, dtype):
    positions = np.unique(np.concatenate([np.arange(start, start + length) for start, length in runs]))
    length, draws = int(positions[-1]) + 1, torch.Generator().manual_seed(0)
    query = torch.randn(1, len(positions), 2 * group, 8, generator=draws).transpose(1, 2).to(dtype)
    key, value = torch.randn(2, 1, 2, length + 5, 8, generator=draws).to(dtype)[:, :, :, :length]
    found = SplitKVAttention(positions).attend(query, key, value, 0.9)
    seen = torch.from_numpy(np.arange(length) <= positions[:, None])
    wanted = scaled_dot_product_attention(query.float(), key.float(), value.float(), seen, scale=0.9, enable_gqa=True)
    assert (found.dtype, found.is_contiguous()) == (dtype, True)
    assert error(found, wanted.transpose(1, 2)) < (1e-5 if dtype is torch.float32 else 0.04)


def test_no_mask_takes_memory_for_all_queries_by_all_keys(llm):
    llm.prefill(chat(1, "bam"))
    masks = []
    llm.model.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    llm.prefill(chat(1, text(1, 900)))
    assert sum(mask.shape[2] for mask in masks) > 900
    assert {mask.untyped_storage().nbytes() for mask in masks} == {4}


@pytest.mark.parametrize("layers", [[0], [0, 1, 2]])
def test_a_model_that_works_on_its_mask_gets_a_real_one(make_llm, layers):
    def touch(_, args, kwargs):
        mask = kwargs["attention_mask"]
        return args, {**kwargs, "attention_mask": None if mask is None else mask * 1}

    llm = make_llm(model := tiny_model(), policy="prefix")
    for layer in layers:
        model.model.layers[layer].self_attn.register_forward_pre_hook(touch, with_kwargs=True)
    llm.prefill(chat(1, "bam"))
    assert logit_error(llm, chat(1, text(1))) < 1e-4
