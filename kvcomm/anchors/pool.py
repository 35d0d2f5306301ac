"""The anchors of every route, and the updates that a request stages for them."""

from dataclasses import dataclass
from typing import Protocol

from kvcomm.anchors.observation import Observation, Route


class AnchorPool:
    """It has no lock: its owner holds one."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.routes: dict[Route, tuple[Observation, ...]] = {}  # oldest first
        self._clock = 0
        self._consulted: dict[Route, int] = {}

    def on(self, route: Route) -> tuple[Observation, ...]:
        if route in self.routes:
            self._consulted[route] = self._clock
        return self.routes.get(route, ())

    def add(self, route: Route, anchor: Observation, max_anchors: int, window: int) -> None:
        """A full route first drops the least used of its `window` oldest anchors."""
        while len(self.routes.get(route, ())) >= max_anchors:
            self._drop(route, min(self.routes[route][:window], key=lambda anchor: anchor.uses))
        self.routes[route] = (*self.routes.get(route, ()), anchor)
        self._consulted[route] = self._clock
        self.nbytes += anchor.nbytes

    def tick(self) -> None:
        """Count a finished request. Routes age by this clock."""
        self._clock += 1

    def evict(self) -> None:
        """Free memory from the route that is largest and idlest. Its shortest anchor is eligible least often."""

        def waste(route: Route) -> int:
            return len(self.routes[route]) * (self._clock - self._consulted[route] + 1)

        route = max(self.routes, key=waste)
        self._drop(route, min(self.routes[route], key=len))

    def _drop(self, route: Route, anchor: Observation) -> None:
        self.nbytes -= anchor.nbytes
        self.routes[route] = tuple(other for other in self.routes[route] if other is not anchor)
        if not self.routes[route]:
            del self.routes[route], self._consulted[route]


class Update(Protocol):
    """An entry in a request's log. Entries are applied to the live pool, so concurrent requests lose none."""

    @property
    def nbytes(self) -> int: ...

    def apply(self, pool: AnchorPool) -> None: ...


@dataclass(frozen=True, eq=False)
class AddAnchor:
    route: Route
    anchor: Observation
    max_anchors: int
    window: int

    @property
    def nbytes(self) -> int:
        return self.anchor.nbytes

    def apply(self, pool: AnchorPool) -> None:
        pool.add(self.route, self.anchor, self.max_anchors, self.window)


@dataclass(frozen=True, eq=False)
class CountUse:
    """Names the anchor by its source, so that a log never keeps an evicted one alive."""

    route: Route
    source: tuple[int, int]
    nbytes: int = 512

    def apply(self, pool: AnchorPool) -> None:
        for anchor in pool.routes.get(self.route, ()):
            anchor.uses += anchor.signature.source == self.source
