"""Choosing the tokens to recompute."""

from math import ceil

from torch import Tensor

from kvcomm.prompt.tokens import Tokens


def share_of(count: int, share: float) -> int:
    """Rounded up, but not for the last bit of a product such as 0.07 * 100."""
    return ceil(round(share * count, 6))


def highest(positions: Tokens, scores: Tensor, count: int) -> list[int]:
    """The `count` of `positions` with the highest `scores`."""
    chosen: list[int] = positions[scores.topk(min(count, len(positions))).indices.cpu().numpy()].tolist()
    return chosen
