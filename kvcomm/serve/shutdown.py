"""Keeping what a server has learned when it ends."""

from pathlib import Path

from kvcomm.engine.engine import KVCOMMEngine


def wind_down(engine: KVCOMMEngine, patience: float, state: Path | None = None) -> None:
    """Give waiting audits `patience` seconds. It saves before them too, because a kill may come while they run."""
    for wait in (0, patience) if state or engine._storage else ():
        engine._worker.drain(timeout=wait)
        if state:
            engine._save(state)
        if engine._storage:
            engine._storage.writes.flush()
