from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvcomm.prompt.index import SHORTEST_RUN, PrefixIndex, RunIndex


@dataclass(eq=False)
class Item:
    tokens: np.ndarray
    start: int = 1
    salt: str = ""


def anything(item):
    return True


def runs(index, tokens, shortest=SHORTEST_RUN, salt=""):
    return list(index.find(np.array(tokens), range(len(tokens)), shortest, salt, anything, lambda item: ()))


SEQUENCES = st.lists(st.integers(0, 2), min_size=1, max_size=12)


@given(st.lists(SEQUENCES, max_size=8), SEQUENCES)
def test_the_prefix_found_is_the_longest_stored(stored, query):
    index = PrefixIndex()
    for sequence in map(np.array, stored):
        for start in range(sum(map(len, index.find(sequence, "", anything))), len(sequence), 5):
            index.add(Item(sequence[start : start + 5], start), sequence)
    hits = index.find(np.array(query), "", anything)
    longest = max(n for n in range(len(query) + 1) if any(each[:n] == query[:n] for each in [[], *stored]))
    assert [token for hit in hits for token in hit.item.tokens[: len(hit)]] == query[:longest]


@given(st.integers(0, 60), st.integers(SHORTEST_RUN, 40), st.integers(1, 20))
def test_any_part_of_a_segment_is_found_whole_at_any_offset(offset, length, at):
    index = RunIndex()
    index.add(Item(np.arange(100)))
    [hit] = runs(index, [-1] * at + list(range(offset, offset + length)) + [-1] * 3)
    assert (hit.start, hit.end, hit.offset) == (at, at + length, offset)


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=8, max_size=40), max_size=4), st.lists(st.integers(0, 1), max_size=60)
)
def test_runs_in_repetitive_text_are_true_and_never_overlap(stored, query):
    index, end = RunIndex(), 0
    for tokens in stored:
        index.add(Item(np.array(tokens)))
    for hit in runs(index, query):
        assert hit.start >= end
        assert hit.item.tokens[hit.offset : hit.offset + len(hit)].tolist() == query[hit.start : hit.end]
        end = hit.end


@given(st.integers(0, 5), st.integers(1, 6))
def test_the_preferred_copy_wins_however_the_grams_line_up(lead, at):
    index, base = RunIndex(), Item(np.arange(-lead, 30))
    index.add(base)
    index.add(Item(np.arange(30)))
    query = np.array([99] * at + list(range(30)))
    [hit] = index.find(query, range(len(query)), 16, "", anything, lambda item: (item is base,))
    assert hit.item is base


def test_a_text_is_found_among_many_that_open_alike():
    index = RunIndex()
    items = [Item(np.array([*range(20), *range(100 * n, 100 * n + 30)])) for n in range(1, 200)]
    for item in items:
        index.add(item)
    hits = runs(index, [-1, *items[100].tokens], shortest=16)
    assert sum(map(len, hits)) == 50
    assert hits[-1].item is items[100]


def test_a_sequences_first_token_never_moves():
    index = RunIndex()
    index.add(Item(np.arange(30), start=0))
    assert [(hit.start, hit.offset) for hit in runs(index, [-1, -1, *range(30)])] == [(3, 1)]
    assert [hit.start for hit in runs(index, list(range(5, 30)))] == [1]


def test_removing_an_item_leaves_no_entry():
    index, item = RunIndex(), Item(np.zeros(50, dtype=np.int64))
    index.add(item)
    index.table.remove(item)
    assert len(index.table) == 0


def test_a_longer_item_that_leads_nowhere_does_not_hide_a_stored_prefix():
    index, sequence = PrefixIndex(), np.arange(100)
    for start, end in [(0, 30), (0, 20), (20, 100)]:
        index.add(Item(sequence[start:end], start), sequence)
    assert [(hit.start, hit.end) for hit in index.find(sequence, "", anything)] == [(0, 20), (20, 100)]
