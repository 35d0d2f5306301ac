"""Where in a route's texts the reply looks, such as at a question that ends a document."""

import numpy as np
import torch
from torch import Tensor

from kvcomm.prompt.tokens import Tokens

PLACES = 8
_FROM_END = torch.tensor([8, 16, 32, 64, 128])


def places(tokens: int) -> Tensor:
    """Sorts a text's tokens into its first, its next seven, and six bands by distance from its end."""
    found = 2 + torch.bucketize(torch.arange(tokens).flip(0), _FROM_END, right=True)
    found[:8], found[0] = 1, 0
    return found


def expected_attention(positions: Tokens, prompt_length: int) -> Tensor:
    """Before anything is learned, the end of the prompt gets most. It sums to 1."""
    nearness = torch.from_numpy(1 + 8 * np.exp((positions - prompt_length) / 48)).float()
    return nearness / nearness.sum()


def observe_regard(paid: Tensor, expected: Tensor) -> Tensor:
    """One text's attention, paid and expected, summed by place: [2, PLACES]."""
    return torch.zeros(2, PLACES).index_add_(1, places(len(paid)), torch.stack([paid, expected]))


def regard(sums: Tensor, tokens: int) -> Tensor:
    """For each token of a text: how many times the expected attention it gets."""
    paid, expected = sums + 1e-3  # so that a place that was never seen gets 1
    return torch.div(paid, expected)[places(tokens)]
