"""Finding the few layers whose attention picks the same tokens as that of all layers together."""

from dataclasses import dataclass

import torch
from torch import Tensor

_CALLS = 3
_LAYERS = 3


@dataclass(frozen=True)
class Calibration:
    """Sums over calls that probed every layer."""

    calls: int = 0
    recall: tuple[float, ...] = ()  # for each layer: the share of all layers' choice that it chose too

    @classmethod
    def of(cls, paid: Tensor, count: int) -> "Calibration":
        """From the attention that each layer paid each token, where `count` tokens are to be chosen."""
        wanted = paid.mean(0).topk(count).indices
        return cls(1, tuple(torch.isin(paid.topk(count).indices, wanted).float().mean(1).tolist()))

    def __add__(self, other: "Calibration") -> "Calibration":
        if not (self.calls and other.calls):
            return self if self.calls else other
        return Calibration(self.calls + other.calls, tuple(map(sum, zip(self.recall, other.recall, strict=True))))

    @property
    def critical_layers(self) -> list[int]:
        """Empty until enough calls are in. Of equal layers the shallower wins, because the probe ends sooner."""
        best = sorted(range(len(self.recall)), key=lambda layer: -self.recall[layer])[:_LAYERS]
        return sorted(best) if self.calls >= _CALLS else []

    @property
    def nbytes(self) -> int:
        return 512 + 32 * len(self.recall)
