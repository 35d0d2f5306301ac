"""The attention prior: where in a route's texts the reply looks, such as at a question that ends a document."""

import numpy as np
import torch
from torch import Tensor

from kvcomm.reuse.interface import Match, Tokens, positions_of

PLACES = 8
_FROM_END = torch.tensor([8, 16, 32, 64, 128])


def places(tokens: int) -> Tensor:
    """Sorts a text's tokens into its first, its next seven, and six bands by distance from its end."""
    found = 2 + torch.bucketize(torch.arange(tokens).flip(0), _FROM_END, right=True)
    found[:8], found[0] = 1, 0
    return found


def expected_attention(positions: Tokens, prompt_length: int) -> Tensor:
    """The attention that `positions` get before anything is learned: most at the prompt's end. It sums to 1."""
    nearness = torch.from_numpy(1 + 8 * np.exp((positions - prompt_length) / 48)).float()
    return nearness / nearness.sum()


def observe_attention(texts: list[Match], paid: Tensor) -> dict[Match, Tensor]:
    """From what a reply paid each token of the prompt: each text's share, paid and expected, by place: [2, PLACES]."""
    stored = positions_of(texts)
    both = torch.stack([paid[stored] / paid[stored].sum().clamp_min(1e-9), expected_attention(stored, len(paid))])
    parts = zip(texts, both.split(list(map(len, texts)), 1), strict=True)
    return {text: torch.zeros(2, PLACES).index_add_(1, places(len(text)), part) for text, part in parts}


def attention_prior(sums: Tensor, tokens: int) -> Tensor:
    """From sums of `observe_attention`: how many times the expected attention each token of a text gets."""
    paid, expected = sums + 1e-3  # so that a place that was never seen gets 1
    return torch.div(paid, expected)[places(tokens)]
