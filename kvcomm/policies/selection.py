"""Choosing the tokens to recompute."""

from collections.abc import Iterable
from math import ceil

import numpy as np
from torch import Tensor

from kvcomm.reuse.interface import Context, Match, Tokens, positions_of


def share_of(count: int, share: float) -> int:
    """Rounded up, but not for the last bit of a product such as 0.07 * 100."""
    return ceil(round(share * count, 6))


def uncovered(context: Context, matches: Iterable[Match]) -> Tokens:
    """The positions that are in neither `matches` nor the exact prefix."""
    return np.setdiff1d(np.arange(context.exact_tokens, len(context.tokens)), positions_of(matches), assume_unique=True)


def highest(positions: Tokens, scores: Tensor, count: int) -> list[int]:
    """The `count` of `positions` with the highest `scores`."""
    chosen: list[int] = positions[scores.topk(min(count, len(positions))).indices.cpu().numpy()].tolist()
    return chosen
