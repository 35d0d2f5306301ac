"""One buffer that call after call borrows. Touching new host memory costs more than assembling KV in it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from kvcomm.kv.layout import KV, KVLayout

_LEAST_BYTES = 4 << 20  # the allocator itself reuses smaller ones
_SHARE = 8  # it may take one part in this many of the engine's budget
ROOM_STEP = 512  # tokens

_Borrower = TypeVar("_Borrower")


@dataclass(frozen=True, eq=False)
class Loan:
    buffer: KV
    room: int


class Spare:
    """It is free again once its borrower is gone, so no view of it may outlive that. Only the worker lends it."""

    def __init__(self, layout: KVLayout, budget: int, for_graphs: bool = False) -> None:
        self._layout, self._least, self._most = layout, 0 if for_graphs else _LEAST_BYTES, budget // _SHARE
        self._loan: Loan | None = None
        self._borrower: Callable[[], object] = lambda: None

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes(loan.room) if (loan := self._loan) else 0

    def lend(self, room: int, borrow: Callable[[Loan], _Borrower]) -> _Borrower | None:
        """None if it is in use, or `room` is too little or too much to keep. Its contents are an earlier call's."""
        if self._borrower() is not None or not self._least <= self._layout.nbytes(room) <= self._most:
            return None
        if (loan := self._loan) is None or loan.room < room:
            generous = -(-(room + room // 4) // ROOM_STEP) * ROOM_STEP  # so that it seldom grows
            room = generous if self._layout.nbytes(generous) <= self._most else room
            self._loan = loan = None  # first, so that its memory can serve the next
            self._loan = loan = Loan(self._layout.allocate(room), room)
        borrower = borrow(loan)
        self._borrower = weakref.ref(borrower)
        return borrower

    def drop(self) -> None:
        """From any thread. A borrower keeps it for as long as it needs it."""
        self._loan = None
