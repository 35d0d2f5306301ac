"""Reading and revising what an engine has learned, without holding its lock across any work on tensors."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from kvcomm.engine.memory import Memory
from kvcomm.engine.scope import salt_and_variant
from kvcomm.reuse.calibration import Calibration
from kvcomm.reuse.estimator import Audited, Finding
from kvcomm.reuse.knowledge import Knowledge, RouteState
from kvcomm.reuse.observation import Observation, Route
from kvcomm.reuse.regression import Moments, Regression
from kvcomm.reuse.statefile import Reader, State, read_state, write_state


class RouteStats(Audited):
    producer: str
    reader: str
    slot: str
    salt: str
    variant: str
    observations: float


class Learning:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def anchors(self, route: Route) -> tuple[Observation, ...]:
        return self._memory.with_knowledge(lambda known: known.anchors.on(route))

    def state(self, route: Route) -> RouteState:
        return self._memory.with_knowledge(lambda known: known.state(route))

    def calibration(self, salt: str) -> Calibration:
        return self._memory.with_knowledge(lambda known: known.calibrations.get(salt, Calibration()))

    def learn(self, route: Route, moments: Moments, kept: float) -> None:
        """Add to a route's regression."""
        self._add(route, moments, kept)
        self.note_lesson()

    def record(self, routes: Iterable[Route], finding: Finding) -> None:
        """Enter an audit's finding on every route of its call."""

        def enter(known: Knowledge) -> None:
            known.audits, known.unshared = known.audits + finding.tally, True
            for route in routes:
                state = known.state(route)
                known.put(route, replace(state, ledger=state.ledger.after_audit(finding, pooled=not route.reader)))

        self._memory.with_knowledge(enter)

    def audited(self) -> Audited:
        return self._memory.with_knowledge(lambda known: known.audits).figures()

    def routes(self) -> list[RouteStats]:
        states = self._memory.with_knowledge(lambda known: dict(known.states))
        return [
            RouteStats(
                producer=route.producer,
                reader=route.reader,
                slot=route.slot,
                salt=salt,
                variant=variant,
                observations=state.observations,
                **state.ledger.tally.figures(),
            )
            for route, state in sorted(states.items())
            if route.reader
            for salt, variant in [salt_and_variant(route.salt)]
        ]

    def save(self, path: Path, model: str) -> None:
        self.note_file(write_state(path, self.snapshot(), model))

    def load(self, path: Path, reader: Reader) -> None:
        self.merge(*read_state(path, reader, most_bytes=self._memory.limit // 2))
        self.note_lesson()

    def files(self) -> set[str]:
        """The checksums of the states that it holds whole."""
        return self._memory.with_knowledge(lambda known: set(known.files))

    def note_file(self, checksum: str) -> None:
        self._memory.with_knowledge(lambda known: known.files.append(checksum))

    def has_unshared(self) -> bool:
        return self._memory.with_knowledge(lambda known: known.unshared)

    def note_lesson(self) -> None:
        self._memory.with_knowledge(lambda known: setattr(known, "unshared", True))

    def snapshot(self, shared: bool = False) -> State:
        """`shared` says that it is for the store."""

        def snapshot(known: Knowledge) -> State:
            known.unshared &= not shared
            return State(
                {route: state.ledger for route, state in known.states.items()},
                {route: state.regression.moments for route, state in known.states.items() if state.regression},
                dict(known.anchors.routes),
                dict(known.calibrations),
                list(known.files),
            )

        return self._memory.with_knowledge(snapshot)

    def merge(self, state: State, checksum: str) -> None:
        if checksum in (files := self.files()):
            return
        # Two states with an ancestor in common both hold what it knew, and their sum would count that twice.
        related = not files.isdisjoint(state.contains)

        def merge(known: Knowledge) -> None:
            known.files.extend(each for each in (*state.contains, checksum) if each not in files)
            for route, ledger in state.ledgers.items():
                own = known.state(route)
                better = max(own.ledger, ledger, key=lambda each: each.tally.audits)
                known.put(route, replace(own, ledger=better if related else own.ledger + ledger))
            for route, anchors in state.anchors.items():
                held = [anchor._signature.energy for anchor in known.anchors.routes.get(route, ())]
                for anchor in anchors:
                    if anchor._signature.energy not in held:
                        known.anchors.append(route, anchor)
            for salt, calibration in state.calibrations.items():
                if not (related and salt in known.calibrations):
                    known.calibrate(salt, calibration)

        self._memory.with_knowledge(merge)
        for route, moments in state.moments.items():
            if related and self.state(route).regression:
                self._add(route, moments.halved(), kept=0.5)
            else:
                self._add(route, moments, kept=1)

    def _add(self, route: Route, moments: Moments, kept: float) -> None:
        """If another thread changed the regression meanwhile, the sum is taken again."""
        while not self._swap(route, earlier := self.state(route).regression, Regression.fit(earlier, moments, kept)):
            pass

    def _swap(self, route: Route, earlier: Regression | None, fitted: Regression | None) -> bool:
        if fitted and fitted.nbytes > self._memory.limit // 2:
            self._memory.count_fault()
            return True

        def swap(known: Knowledge) -> bool:
            state = known.state(route)
            if state.regression is earlier:
                known.put(route, replace(state, regression=fitted))
            return state.regression is earlier

        return self._memory.with_knowledge(swap)
