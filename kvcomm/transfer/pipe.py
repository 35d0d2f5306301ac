"""Pipes, which carry a lookup buffer's entries, and the transport that does a pipe's work."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar
from weakref import WeakKeyDictionary

Result = TypeVar("Result")
Accept = Callable[[bytes], Callable[[Iterator[bytes]], Result]]
"""It sees a message's header, and returns what reads the pieces. If it raises, the message stays."""


@dataclass(frozen=True, eq=False)
class Message:
    """An entry as bytes."""

    header: bytes
    pieces: Iterable[bytes | memoryview]  # each is valid only until the next is taken
    nbytes: int  # of both


class Transport(Protocol):
    """Messages by name, each read once. Safe for any thread."""

    def put(self, name: str, message: Message, cap: int, ttl: float, timeout: float) -> None:
        """In place of any with this name. It is `Unavailable` if no room under `cap` comes within `timeout`."""

    def take(self, name: str, timeout: float, accept: Accept[Result]) -> Result | None:
        """Wait for a message, and remove it. None if nothing came."""

    def usage(self) -> tuple[int, int]:
        """How many messages are held, and their bytes."""

    def close(self) -> None:
        """Free the unread messages that were put through this object, and end the waits on it."""


class Pipe:
    """The public handle of a transport."""


TRANSPORTS = WeakKeyDictionary[Pipe, Transport]()  # they are no members of the pipes, because those are public
