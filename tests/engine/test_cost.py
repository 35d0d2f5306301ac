"""How many extra rows a step gets, on devices that are made up."""

import pytest

from kvcomm.engine.cost import PassCost

LIKELY = [0.8**count for count in range(1, 9)]


def measured(step, row, decodes=1):
    cost = PassCost(8)
    cost.note_prefill(100, 100 * row)
    cost.note_step(decodes, 0, step)
    return cost


def test_drafts_go_as_far_as_rows_are_cheap():
    lengths = [measured(1, row).draft_lengths([LIKELY])[0][0] for row in (0.001, 0.2, 1)]
    assert lengths[0] == 8 > lengths[1] > lengths[2] == 0


def test_the_likeliest_rows_of_a_batch_go_first():
    assert measured(1, 0.1, 3).draft_lengths([[0.02], [0.9, 0.8, 0.01], []])[0] == [0, 2, 0]


def test_rows_that_prove_dear_are_given_up_and_later_tried_again():
    cost = measured(1, 0.001)
    for _ in range(30):
        (count,), _ = cost.draft_lengths([LIKELY])
        cost.note_step(1, count, 10 if count else 1)
    assert cost.draft_lengths([LIKELY])[0] == [0]
    for _ in range(100):
        cost.note_step(1, 0, 1)
    assert cost.draft_lengths([LIKELY])[0] != [0]


@pytest.mark.parametrize(
    ("row", "exact", "rows"), [(0.001, True, 20), (0.001, False, 20), (0.2, True, 7), (0.2, False, 0)]
)
def test_a_prefill_ahead_at_most_doubles_a_step_and_replaces_reuse_only_if_it_is_nearly_free(row, exact, rows):
    assert measured(1, row).ahead_rows(1, 0, 1, 20, exact) == rows
