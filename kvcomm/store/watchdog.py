"""A stall timeout for reads that may hang, as those of a disk do."""

import threading
from collections.abc import Callable
from time import monotonic

from loguru import logger

from kvcomm.errors import first_line

Heartbeat = Callable[[], None]
"""Work calls it after each step. It raises, and so ends the work, if nobody waits for that any more."""


class _Abandoned(Exception):
    pass


class Watchdog:
    """A runner of work on threads of its own, which stops waiting for one that stalls. Logs call the source `name`."""

    def __init__(self, name: str) -> None:
        self._name, self._abandoned = name, set[threading.Thread]()

    @property
    def stalled(self) -> bool:
        """Whether work that was given up on still hasn't come back."""
        self._abandoned -= {thread for thread in self._abandoned.copy() if not thread.is_alive()}
        return bool(self._abandoned)

    def run(self, work: Callable[[Heartbeat], object], timeout: float) -> None:
        """Wait until `work` has ended, or has gone `timeout` seconds without a heartbeat."""
        deadline = monotonic() + timeout

        def heartbeat() -> None:
            nonlocal deadline
            if thread in self._abandoned:
                raise _Abandoned
            deadline = monotonic() + timeout

        thread = threading.Thread(target=self._work, args=[work, heartbeat], name="kvcomm-reader", daemon=True)
        thread.start()
        while thread.is_alive() and (left := deadline - monotonic()) > 0:
            thread.join(left)
        if thread.is_alive():
            self._abandoned.add(thread)
            logger.warning("{} was silent for {} s, and is no longer waited for", self._name, timeout)

    def _work(self, work: Callable[[Heartbeat], object], heartbeat: Heartbeat) -> None:
        try:
            work(heartbeat)
        except _Abandoned:
            pass
        except Exception as error:  # such as no memory for what was read: a miss, like any other fault
            logger.warning("could not read from {}: {}", self._name, first_line(error))
