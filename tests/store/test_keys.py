import hashlib
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvcomm import InvalidRequest
from kvcomm.store import resolve_keys
from kvcomm.store.keys import KeySpace

IDS = list(range(1000, 1200))


def test_keys_are_the_documented_chain():
    link = hashlib.sha256(b'[1, "m", "s", "", 2]').digest()
    wanted = []
    for start in (0, 64, 128):
        link = hashlib.sha256(link + struct.pack("<64I", *IDS[start : start + 64])).digest()
        wanted.append((f"chunk/{link.hex()[:40]}-0", f"chunk/{link.hex()[:40]}-1"))
    for ids in (IDS, np.array(IDS, np.int32), torch.tensor([IDS])):
        assert resolve_keys(ids, "m", world_size=2, salt="s") == wanted
    assert resolve_keys(IDS, "m", world_size=2, salt="s", mla=True) == [(first, first) for first, _ in wanted]
    assert resolve_keys(IDS[:63], "m") == resolve_keys([], "m") == []


def test_whatever_changes_the_bytes_changes_the_key():
    found = [
        resolve_keys(IDS, "m"),
        resolve_keys([0, *IDS[1:]], "m"),
        resolve_keys(IDS, "n"),
        resolve_keys(IDS, "m", salt="n"),
        resolve_keys(IDS, "mn"),
        resolve_keys(IDS, "m", world_size=2),
        resolve_keys(IDS, "m", chunk_tokens=50),
    ]
    keys = [key for chunks in found for ranks in chunks for key in ranks]
    assert len(set(keys)) == len(keys) == 25


@given(*[st.lists(st.integers(0, 50), min_size=least, max_size=80) for least in (0, 0, 32, 0, 0)])
def test_texts_that_share_32_tokens_share_a_mark(a, b, shared, c, d):
    left, right = ({key for _, key in KeySpace("m").marks(np.array(each))} for each in (a + shared + c, b + shared + d))
    assert left & right


@pytest.mark.parametrize(
    ("ids", "options", "words"),
    [
        (range(1_000_001), {}, "the most is 1,000,000"),
        ("1 2 3", {}, "a list of whole numbers"),
        ([1.0], {}, "whole numbers"),
        ([True], {}, "whole numbers"),
        ([[1]], {}, "whole numbers"),
        ([-1], {}, "from 0 to"),
        ([1 << 70], {}, "from 0 to"),
        (IDS, {"model": ""}, "model must be"),
        (IDS, {"salt": 3}, "salt must be"),
        (IDS, {"world_size": 0}, "world_size must be"),
        (IDS, {"chunk_tokens": "64"}, "chunk_tokens must be"),
        (range(1_000_000), {"world_size": 1024}, "more than 4,000,000 keys"),
    ],
)
def test_a_bad_field_is_named(ids, options, words):
    with pytest.raises(InvalidRequest, match=words):
        resolve_keys(ids, **{"model": "m", **options})
