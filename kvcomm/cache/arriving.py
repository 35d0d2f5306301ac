"""KV that is still being read from a store while its call runs."""

from abc import ABC, abstractmethod

from kvcomm.cache.layout import LayerKV
from kvcomm.prompt.tokens import Tokens


class Lost(Exception):
    """It won't arrive. The call must be planned again without it."""


class Arriving(ABC):
    """A `KVHandle` whose layers arrive in order."""

    @abstractmethod
    def read(self, layer: int, start: int, length: int) -> LayerKV:
        """It waits for the layer, and raises `Lost` if that doesn't come."""

    @abstractmethod
    def has(self, layer: int) -> bool: ...

    @abstractmethod
    def sample(self, layer: int, start: int, length: int, wanted: Tokens) -> LayerKV:
        """As `read`, but out of turn, and right only at the indexes `wanted`.

        No checksum covers it. So it may steer a probe, and the pass that gives the answer must `read`.
        """
