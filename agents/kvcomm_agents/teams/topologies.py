"""Who hears whom. Agents are known here by their place in the team."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations, pairwise, permutations, product

Edge = tuple[int, int]  # from a speaker to a listener


@dataclass(frozen=True)
class Graph:
    now: frozenset[Edge]  # the listener waits for the speaker's reply in this round; they form no cycle
    later: frozenset[Edge]  # it reads the speaker's replies of earlier rounds

    @classmethod
    def of(cls, now: Iterable[Edge], back: Iterable[Edge] = ()) -> "Graph":
        edges = frozenset(now)
        return cls(edges, edges.union(back))

    @classmethod
    def from_edges(cls, edges: Iterable[Edge]) -> "Graph":
        """An edge that would close a cycle is heard a round later."""
        now: list[Edge] = []
        back: list[Edge] = []
        for speaker, listener in edges:
            reached = {listener}
            while more := {end for start, end in now if start in reached} - reached:
                reached |= more
            (back if speaker in reached else now).append((speaker, listener))
        return cls.of(now, back)


@dataclass(frozen=True)
class Shape:
    size: int
    width: int  # of a layer
    judged: bool  # the last agent decides; otherwise they vote

    @property
    def peers(self) -> range:
        return range(self.size - self.judged)

    @property
    def to_last(self) -> list[Edge]:
        return [(agent, self.size - 1) for agent in range(self.size - 1)]


def _full(shape: Shape) -> Graph:
    return Graph.of(combinations(range(shape.size), 2), permutations(range(shape.size), 2))


def _chain(shape: Shape) -> Graph:
    return Graph.of(pairwise(range(shape.size)))


def _star(shape: Shape) -> Graph:
    return Graph.of(shape.to_last, ((hub, spoke) for spoke, hub in shape.to_last))


def _layered(shape: Shape) -> Graph:
    layers = [shape.peers[at : at + shape.width] for at in shape.peers[:: shape.width]]
    layers += [range(shape.size - 1, shape.size)] * shape.judged
    return Graph.of(edge for earlier, later in pairwise(layers) for edge in product(earlier, later))


def _debate(shape: Shape) -> Graph:
    return Graph.of(shape.to_last if shape.judged else (), permutations(shape.peers, 2))


TOPOLOGIES: dict[str, Callable[[Shape], Graph]] = {
    "full": _full,
    "chain": _chain,
    "star": _star,
    "layered": _layered,
    "debate": _debate,
}
