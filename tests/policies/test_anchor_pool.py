from dataclasses import dataclass

from kvcomm.cache.budget import MemoryBudget
from kvcomm.cache.layout import KVLayout
from kvcomm.cache.manager import KVCacheManager
from kvcomm.cache.pool import KVPool
from kvcomm.policies import Route, Update
from kvcomm.policies.anchor_pool import AnchorPool
from kvcomm.reuse.state import LearnedState

ROUTE, OTHER = Route("a", "b", "prompt", ""), Route("a", "c", "prompt", "")


@dataclass(eq=False)
class Anchor:
    nbytes: int
    uses: int = 0

    def __len__(self):
        return self.nbytes


def sizes(pool):
    return [len(anchor) for anchor in pool.anchors]


def test_a_full_route_drops_the_least_used_of_its_oldest():
    pool = AnchorPool()
    for size, uses in [(1, 5), (2, 3), (3, 4), (4, 0), (5, 0)]:
        pool = pool.with_anchor(Anchor(size, uses), max_anchors=4, window=3)
    assert sizes(pool) == [1, 3, 4, 5]
    assert pool.nbytes == 13


def test_eviction_empties_an_idle_route_before_a_busy_one_and_keeps_long_anchors():
    cache = KVCacheManager(MemoryBudget(10**6, KVPool(KVLayout((), False), 0, 10**6)))
    learned = LearnedState(cache, [])
    for route in (ROUTE, OTHER):
        learned.apply(Update(AnchorPool, route, lambda _: AnchorPool(tuple(map(Anchor, (5, 9, 2))))), "")
    for _ in range(4):
        with cache.transactions.open("uid"):
            pass
        learned.get(AnchorPool, ROUTE)
    for _ in range(4):
        learned.evict()
    assert (sizes(learned.get(AnchorPool, ROUTE)), OTHER in learned.all_of(AnchorPool), learned.nbytes) == (
        [5, 9],
        False,
        14,
    )
