"""What a lookup buffer needs of whatever carries its entries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

Result = TypeVar("Result")


@dataclass(frozen=True)
class Parcel:
    header: bytes
    pieces: Iterable[bytes | memoryview]  # each is valid only until the next is taken
    nbytes: int  # of both


class Pipe(ABC):
    """Parcels by name, each read once. Safe for any thread."""

    @abstractmethod
    def _put(self, name: str, parcel: Parcel, cap: int, ttl: float, timeout: float) -> None:
        """In place of any with this name. It is `Unavailable` if no room under `cap` comes within `timeout`."""

    @abstractmethod
    def _take(
        self, name: str, timeout: float, accept: Callable[[bytes], Callable[[Iterator[bytes]], Result]]
    ) -> Result | None:
        """`accept` sees the header, and returns what reads the pieces. If it raises, the parcel stays."""

    @abstractmethod
    def _usage(self) -> tuple[int, int]:
        """How many parcels are held, and their bytes."""

    @abstractmethod
    def _close(self) -> None:
        """Free the unread parcels that were put through this object, and end the waits on it."""
