"""All that an engine has learned, and the updates that a request stages for it."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field, replace
from typing import Protocol

from kvcomm.cache.segment import SegmentMatch
from kvcomm.reuse.calibration import Calibration
from kvcomm.reuse.estimator import KLEstimator, Tally
from kvcomm.reuse.observation import Observation, Route
from kvcomm.reuse.pool import AnchorPool
from kvcomm.reuse.regression import Regression
from kvcomm.reuse.traffic import Sketch, Traffic


def pooled_route(text: SegmentMatch) -> Route:
    """Where all routes with texts of this kind are summed, and their first audits entered. No agent's name is empty.

    Preloaded documents, prompts and replies change so differently that a correction for one harms the others.
    """
    segment = text.segment
    return Route("", "", segment.origin if segment.salience is None else "preloaded", segment.salt)


@dataclass(frozen=True, eq=False)
class RouteState:
    """What the learned policy knows of a route. It is replaced, never changed, so it can be read without a lock."""

    regression: Regression | None = None
    ledger: KLEstimator = field(default_factory=KLEstimator)
    traffic: Traffic = field(default_factory=Traffic)

    @property
    def nbytes(self) -> int:
        return 1024 + self.traffic.nbytes + (self.regression.nbytes if self.regression else 0)

    @property
    def observations(self) -> float:
        return self.regression.moments.observations if self.regression else 0


class Recall(Protocol):
    """What a policy may ask."""

    def anchors(self, route: Route) -> tuple[Observation, ...]: ...
    def state(self, route: Route) -> RouteState: ...
    def calibration(self, salt: str) -> Calibration: ...


class Knowledge:
    """It has no lock: its owner holds one."""

    def __init__(self) -> None:
        self.anchors = AnchorPool()
        self.states: OrderedDict[Route, RouteState] = OrderedDict()  # least recently used first
        self.calibrations: dict[str, Calibration] = {}  # by salt
        self.learned_bytes = 0  # of those two
        self.audits = Tally()  # this engine's own, on all routes
        self.files: deque[str] = deque(maxlen=256)  # the checksums of the latest state files that it holds whole
        self.unshared = False  # it has learned something that its store lacks

    @property
    def nbytes(self) -> int:
        return self.anchors.nbytes + self.learned_bytes

    def state(self, route: Route) -> RouteState:
        if route not in self.states:
            return RouteState()
        self.states.move_to_end(route)
        return self.states[route]

    def put(self, route: Route, state: RouteState) -> None:
        earlier = self.states.pop(route, None)
        self.learned_bytes += state.nbytes - (earlier.nbytes if earlier else 0)
        self.states[route] = state

    def calibrate(self, salt: str, calibration: Calibration) -> None:
        earlier = self.calibrations.pop(salt, None)
        self.calibrations[salt] = calibration + earlier if earlier else calibration
        self.learned_bytes += self.calibrations[salt].nbytes - (earlier.nbytes if earlier else 0)

    def evict(self) -> None:
        """Free some memory, from whichever holds more: the anchors, or the rest.

        The idlest route first loses only its regression. Its ledger is tiny, and spares it a new round of audits.
        """
        if self.anchors.nbytes > self.learned_bytes:
            self.anchors.evict()
        elif not self.states:
            self.learned_bytes -= self.calibrations.pop(next(iter(self.calibrations))).nbytes
        elif (idlest := next(iter(self.states.items())))[1].regression:
            self.put(idlest[0], replace(idlest[1], regression=None))
        else:
            self.learned_bytes -= self.states.pop(idlest[0]).nbytes


class Update(Protocol):
    """An entry in a request's log. Entries are applied to the live knowledge, so concurrent requests lose none."""

    @property
    def nbytes(self) -> int: ...

    def apply(self, knowledge: Knowledge) -> None: ...


@dataclass(frozen=True, eq=False)
class AddAnchor:
    route: Route
    anchor: Observation
    max_anchors: int
    window: int

    @property
    def nbytes(self) -> int:
        return self.anchor.nbytes

    def apply(self, knowledge: Knowledge) -> None:
        knowledge.anchors.add(self.route, self.anchor, self.max_anchors, self.window)
        knowledge.unshared = True


@dataclass(frozen=True, eq=False)
class CountUse:
    """Names the anchor by its source, so that a log never keeps an evicted one alive."""

    route: Route
    source: tuple[int, int]
    nbytes: int = 512

    def apply(self, knowledge: Knowledge) -> None:
        for anchor in knowledge.anchors.routes.get(self.route, ()):
            anchor.uses += anchor._signature.source == self.source


@dataclass(frozen=True, eq=False)
class CountCall:
    route: Route
    sketch: Sketch
    pool: KLEstimator = field(default_factory=KLEstimator)  # to borrow from, for as long as the route has no audit

    @property
    def nbytes(self) -> int:
        return 1024 + self.sketch.nbytes

    def apply(self, knowledge: Knowledge) -> None:
        knowledge.put(self.route, self.applied_to(knowledge.state(self.route)))

    def applied_to(self, state: RouteState) -> RouteState:
        ledger = state.ledger if state.ledger.tally.audits else state.ledger.borrowing(self.pool)
        ledger = ledger.after_call(novel=state.traffic.is_novel(self.sketch))
        return RouteState(state.regression, ledger, state.traffic.after(self.sketch))


@dataclass(frozen=True, eq=False)
class Calibrate:
    salt: str
    calibration: Calibration

    @property
    def nbytes(self) -> int:
        return self.calibration.nbytes

    def apply(self, knowledge: Knowledge) -> None:
        knowledge.calibrate(self.salt, self.calibration)
        knowledge.unshared = True
