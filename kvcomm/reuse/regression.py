"""A route's ridge regressions: how a token's KV changes, from its base KV and its place in its text."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kvcomm.cache.assemble import Additive, Unrotated
from kvcomm.cache.layout import KVHandle, KVLayout
from kvcomm.cache.segment import SegmentMatch
from kvcomm.reuse.attention_prior import PLACES

PLACE_FEATURES = 4
_PLACE_PENALTY = 0.02  # of the other features' penalty
FADING = 0.95  # what is kept of the earlier sums at each new observation: old traffic fades


def place_features(tokens: int) -> Tensor:
    """[tokens, PLACE_FEATURES]. A text's first tokens change most, because what they lean on most is gone."""
    index = torch.arange(tokens, dtype=torch.float32)
    return torch.stack([torch.ones(tokens), (index == 0).float(), 1 / (1 + index), (-index / 16).exp()], dim=1)


@dataclass(frozen=True, eq=False)
class Moments:
    """All that is kept of the observations. Its size is constant, and two merge by addition.

    There is one regression for each layer, tensor and KV head. X is the tensor, un-rotated, beside the place features,
    and Y is true minus base. Predicting keys from values too, and values from keys, costs double and gains nothing.
    """

    sums: tuple[Tensor, ...]  # layer 0's keys, its values, layer 1's keys...: XᵀX beside XᵀY, [heads, features, *]
    regard: Tensor  # [2, PLACES]; see `observe_regard`
    observations: float

    @classmethod
    def observe(cls, layout: KVLayout, truth: KVHandle, runs: Mapping[SegmentMatch, Tensor]) -> "Moments":
        """Compare the base KV of a route's runs with `truth`, the exact KV of the whole prompt.

        Each run comes with its observed regard.
        """
        sums = [torch.zeros(shape, device=device) for shape, device in cls.shapes(layout)]
        for run in runs:
            base, true = Unrotated.base(layout, run), Unrotated(layout, truth, run.start, run.start, len(run))
            places = place_features(len(run))
            for layer in range(len(layout.layers)):
                for total, (before,), (after,) in zip(sums[2 * layer :], base[layer], true[layer], strict=False):
                    both = torch.cat([before, places.to(before.device).expand(len(before), -1, -1), after - before], 2)
                    total.baddbmm_(both[:, :, : total.shape[1]].mT, both)
        return cls(tuple(sums), sum(runs.values(), torch.zeros(2, PLACES)), 1)

    @staticmethod
    def shapes(layout: KVLayout) -> list[tuple[tuple[int, int, int], torch.device]]:
        return [
            ((tensor.heads, tensor.size + PLACE_FEATURES, 2 * tensor.size + PLACE_FEATURES), tensor.device)
            for layer in layout.layers
            for tensor in layer.tensors
        ]

    @property
    def finite(self) -> bool:
        return all(bool(total.isfinite().all()) for total in (*self.sums, self.regard))

    @property
    def fitted_bytes(self) -> int:
        """Its size with that of the weights."""
        return sum(total.nbytes + total[:, :, total.shape[1] :].nbytes + 1024 for total in self.sums)

    def halved(self) -> "Moments":
        return Moments(tuple(total / 2 for total in self.sums), self.regard / 2, self.observations / 2)

    def plus(self, other: "Moments", kept: float = 1) -> "Moments":
        sums = (torch.add(new, old, alpha=kept) for old, new in zip(self.sums, other.sums, strict=True))
        return Moments(tuple(sums), kept * self.regard + other.regard, kept * self.observations + other.observations)


@dataclass(frozen=True, eq=False)
class Regression:
    moments: Moments
    weights: tuple[Tensor, ...]  # in the order of the sums: [heads, features, size]

    @classmethod
    def fit(cls, earlier: "Regression | None", moments: Moments, kept: float) -> "Regression | None":
        """The share `kept` of `earlier`, plus `moments`; or just `earlier`, if a sum wouldn't be a number."""
        total = earlier.moments.plus(moments, kept) if earlier else moments
        return cls(total, tuple(map(_solve, total.sums))) if total.finite else earlier

    @cached_property
    def nbytes(self) -> int:
        return self.moments.fitted_bytes


def _solve(sums: Tensor) -> Tensor:
    """A head whose system has no solution predicts no change."""
    features = sums.shape[1]
    size = features - PLACE_FEATURES
    squares, products = sums[:, :, :features], sums[:, :, features:]
    tokens = squares[:, size, size, None]  # the first place feature is 1
    # In proportion to each feature's mean square, so that no scale of keys or values matters.
    penalty = squares.diagonal(dim1=1, dim2=2) / tokens * 2 * size
    penalty[:, size:] *= _PLACE_PENALTY
    penalty[penalty == 0] = 1  # a feature that was always 0
    factor, failed = torch.linalg.cholesky_ex(squares + torch.diag_embed(penalty))
    weights = torch.cholesky_solve(products, factor)
    solved = (failed == 0) & weights.isfinite().flatten(1).all(1)
    return torch.where(solved[:, None, None], weights, 0).contiguous()


class Corrector(Additive):
    """One run's correction. It notes how far it moved each token, which is where the remaining error is too."""

    def __init__(self, regression: Regression, tokens: int, strength: float) -> None:
        self.features, self.strength, self._weights = place_features(tokens), strength, regression.weights
        self._squares = torch.zeros(2, len(self._weights) // 2, tokens, device=self._weights[0].device)

    def change(self, layers: range, side: int, inputs: Tensor) -> Tensor:
        change = inputs @ torch.stack(self._weights[2 * layers.start + side : 2 * layers.stop : 2])
        squares = torch.linalg.vector_norm(change, dim=3).square_().sum(1).to(self._squares.device)
        self._squares[side, layers.start : layers.stop] = squares
        return change

    def changes(self) -> Tensor:
        """Once it has run: the squared change of each token's KV, [layers, tokens], on the CPU."""
        return self._squares.sum(0).cpu()
