"""One buffer that call after call borrows. Touching new host memory costs more than assembling KV in it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

from kvcomm.cache.layout import KV, KVLayout

_LEAST_BYTES = 4 << 20  # the allocator itself reuses smaller ones
_SHARE = 8  # it may take one part in this many of the engine's budget
ROOM_STEP = 512  # tokens


@dataclass(frozen=True, eq=False)
class Allocation:
    """The buffer is free again once this object is gone, so no view of it may outlive that."""

    buffer: KV
    room: int


class KVPool:
    """Only the worker lends it."""

    def __init__(self, layout: KVLayout, budget: int, for_graphs: bool = False) -> None:
        self._layout, self._least, self._most = layout, 1 if for_graphs else _LEAST_BYTES, budget // _SHARE
        self._kept: Allocation | None = None  # a copy of it is lent
        self._lent: Callable[[], Allocation | None] = lambda: None

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes(kept.room) if (kept := self._kept) else 0

    def lend(self, room: int) -> Allocation | None:
        """None if it is in use, or `room` is too little or too much to keep. Its contents are an earlier call's."""
        if self._lent() or not self._least <= self._layout.nbytes(room) <= self._most:
            return None
        if (kept := self._kept) is None or kept.room < room:
            generous = -(-(room + room // 4) // ROOM_STEP) * ROOM_STEP  # so that it seldom grows
            room = generous if self._layout.nbytes(generous) <= self._most else room
            self._kept = kept = None  # first, so that its memory can serve the next
            self._kept = kept = Allocation(self._layout.allocate(room), room)
        self._lent = weakref.ref(loan := replace(kept))
        return loan

    def drop(self) -> None:
        """From any thread. A borrower keeps it for as long as it needs it."""
        self._kept = None
