from dataclasses import dataclass

from kvcomm.reuse.observation import Route
from kvcomm.reuse.pool import AnchorPool

ROUTE, OTHER = Route("a", "b", "prompt", ""), Route("a", "c", "prompt", "")


@dataclass(eq=False)
class Anchor:
    nbytes: int
    uses: int = 0

    def __len__(self):
        return self.nbytes


def sizes(pool, route):
    return [len(anchor) for anchor in pool.routes.get(route, ())]


def test_a_full_route_drops_the_least_used_of_its_oldest():
    pool = AnchorPool()
    for size, uses in [(1, 5), (2, 3), (3, 4), (4, 0), (5, 0)]:
        pool.add(ROUTE, Anchor(size, uses), max_anchors=4, window=3)
    assert sizes(pool, ROUTE) == [1, 3, 4, 5]
    assert pool.nbytes == 13


def test_eviction_empties_an_idle_route_before_a_busy_one_and_keeps_long_anchors():
    pool = AnchorPool()
    for route in (ROUTE, OTHER):
        for size in (5, 9, 2):
            pool.add(route, Anchor(size), 20, 5)
    for _ in range(4):
        pool.tick()
        pool.on(ROUTE)
    for _ in range(4):
        pool.evict()
    assert (sizes(pool, ROUTE), OTHER in pool.routes, pool.nbytes) == ([5, 9], False, 14)
