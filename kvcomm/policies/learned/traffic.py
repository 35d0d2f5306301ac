"""Noticing, before any audit does, that a route's calls are no longer like those that it learned from."""

from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import torch

from kvcomm.reuse.interface import KVView, Tokens

Sketch = npt.NDArray[np.float64]  # [2, features]: the reused text, and the reader's system prompt

_MEMORY = 16  # calls
_SETTLED = 4  # calls, before anything counts as novel
_NOVEL = 4.0  # times the usual squared distance


def sketch(texts: list[KVView], opening: Tokens) -> Sketch:
    """The texts' mean value vector in the middle layer, which follows language, topic and form; and a bag of tokens."""
    tensors = [text.content(text.layers // 2) for text in texts]
    mean = torch.cat(tensors, 2).float().mean(2).flatten().cpu().double().numpy()
    return np.stack([mean, np.bincount(opening % len(mean), minlength=len(mean)) / len(opening)])


@dataclass(frozen=True, eq=False)
class Traffic:
    """The running mean of a route's sketches, and their usual squared distance from it."""

    calls: int = 0
    centre: Sketch | None = None
    spread: npt.NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))

    @property
    def nbytes(self) -> int:
        return 0 if self.centre is None else self.centre.nbytes

    def is_novel(self, sketch: Sketch) -> bool:
        if self.centre is None or self.calls < _SETTLED:
            return False
        rounding = 1e-3 * np.square(self.centre).sum(1)
        return bool((np.square(sketch - self.centre).sum(1) > _NOVEL * self.spread + rounding).any())

    def after(self, sketch: Sketch) -> "Traffic":
        if not np.isfinite(sketch).all():
            return self
        if self.centre is None:
            return Traffic(1, sketch)
        distance = np.square(sketch - self.centre).sum(1)
        return Traffic(
            self.calls + 1,
            self.centre + (sketch - self.centre) / min(self.calls + 1, _MEMORY),
            self.spread + (distance - self.spread) / min(self.calls, _MEMORY),
        )
