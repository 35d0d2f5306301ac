"""Moving KV between positions under rotary position embeddings."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvcomm.cache.devices import send


@dataclass(frozen=True, eq=False)
class Rotation:
    """How one tensor of a layer depends on position: its leading `2 * len(inv_freq)` dimensions turn in pairs."""

    inv_freq: Tensor  # [pairs], the model's own values
    interleaved: bool  # a pair is (2i, 2i + 1), not (i, i + pairs)
    _placed: dict[torch.device, Tensor] = field(default_factory=dict, init=False, repr=False)

    def angles(self, start: int, length: int, device: torch.device) -> Tensor:
        """[length, pairs] in fp64, rounded as the model rounds them, so that un-rotating leaves no residue."""
        device = device if device.type == "cuda" else self.inv_freq.device  # not every other kind has fp64
        if device not in self._placed:
            self._placed[device] = send(self.inv_freq, device)
        positions = torch.arange(start, start + length, dtype=torch.float32, device=device)
        return (positions[:, None] * self._placed[device]).double()

    def turn(self, angles: Tensor, device: torch.device) -> "Turn":
        """A turn by `angles`, [tokens or 1, pairs]. It has no scale: YaRN's is already in the stored keys."""
        cos, sin = angles.cos().float().to(device), angles.sin().float().to(device)
        pairs = len(self.inv_freq)
        if self.interleaved:
            return Turn(cos.repeat_interleave(2, dim=-1), sin, slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        return Turn(cos.repeat(1, 2), sin, slice(0, pairs), slice(pairs, 2 * pairs))

    def shift(self, offset: int, device: torch.device) -> "Turn":
        """The turn that moves any token by `offset` positions."""
        return self.turn(offset * self.inv_freq.double()[None], device)


@dataclass(frozen=True, eq=False)
class Turn:
    """A rotation by given angles, ready for every layer that shares them."""

    cos: Tensor  # [tokens or 1, 2 * pairs]
    sin: Tensor  # [tokens or 1, pairs]
    first: slice  # the dimensions that come first in their pair
    second: slice

    def __call__(self, source: Tensor, out: Tensor | None = None) -> Tensor:
        """Turn `source`, [..., tokens, size], in fp32. The result goes into `out`, or into a new fp32 tensor."""
        source = source.float()
        direct = out is not None and out.dtype == torch.float32
        turned = out if out is not None and direct else torch.empty_like(source)
        width = self.cos.shape[-1]
        torch.mul(source[..., :width], self.cos, out=turned[..., :width])
        turned[..., self.first].addcmul_(source[..., self.second], self.sin, value=-1)
        turned[..., self.second].addcmul_(source[..., self.first], self.sin)
        if width < source.shape[-1]:
            turned[..., width:] = source[..., width:]
        return turned if out is None or direct else out.copy_(turned)
