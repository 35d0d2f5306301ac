"""Waiting for a store without trusting it to answer."""

import threading
from collections.abc import Callable

from loguru import logger

from kvcomm.errors import first_line


class _Abandoned(Exception):
    pass


class Errand:
    """Work on a thread of its own. Whoever waits for it gives up after `timeout` seconds without a step.

    From then until the thread comes back, it is in `stuck`, if that is given.
    """

    def __init__(self, work: Callable[["Errand"], object], timeout: float, stuck: set["Errand"] | None = None) -> None:
        self._timeout, self._stuck, self._changed = timeout, stuck, threading.Condition()
        self._steps, self._ended, self._abandoned = 0, False, False
        threading.Thread(target=self._run, args=[work], name="kvcomm-errand", daemon=True).start()

    def step(self) -> None:
        """For the work to call. It ends the work if nobody waits for it any more."""
        with self._changed:
            self._steps += 1
            self._changed.notify_all()
        if self._abandoned:
            raise _Abandoned

    def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        """Until that holds, or the work has ended or stalled."""
        with self._changed:
            while not (until() or self._ended or self._abandoned):
                steps = self._steps
                if not self._changed.wait(self._timeout) and steps == self._steps and not self._ended:
                    self._abandoned = True
                    if self._stuck is not None:
                        logger.warning(
                            "the store was silent for {} s, and is left alone until it answers", self._timeout
                        )
                        self._stuck.add(self)

    def _run(self, work: Callable[["Errand"], object]) -> None:
        try:
            work(self)
        except _Abandoned:
            pass
        except Exception as error:  # such as no memory for what was read: a miss, like any other fault
            logger.warning("could not read from the store: {}", first_line(error))
        finally:
            with self._changed:
                self._ended = True
                if self._stuck:
                    self._stuck.discard(self)
                self._changed.notify_all()
