"""The anchors of every route."""

from kvcomm.reuse.observation import Observation, Route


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
        self.append(route, anchor)

    def append(self, route: Route, anchor: Observation) -> None:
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
