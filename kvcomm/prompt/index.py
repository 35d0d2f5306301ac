"""Finding stored tokens in a prompt: the longest exact prefix, and runs at any offset."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, Protocol, TypeVar

from kvcomm.prompt.table import Table
from kvcomm.prompt.tokens import Tokens, common_length

# Every third 6-gram is indexed and every 6-gram of a prompt is looked up, which finds any run of 8 tokens.
_GRAM, _STRIDE = 6, 3
SHORTEST_RUN = _GRAM + _STRIDE - 1
INDEX_BYTES_PER_TOKEN = 160  # a key, a bucket and their dict slots for each indexed gram, rounded up

# A stock phrase is in thousands of texts. Trying a few is enough, because a run is also found by its rarer grams.
_OLDEST_TRIED, _NEWEST_TRIED = 4, 12


class Stored(Protocol):
    """What the indexes need to know of a segment."""

    @property
    def tokens(self) -> Tokens: ...
    @property
    def start(self) -> int: ...
    @property
    def salt(self) -> str: ...


Item = TypeVar("Item", bound=Stored)


@dataclass(frozen=True)
class Hit(Generic[Item]):
    """The prompt's tokens [start, end) are those of `item`, from its token `offset` on."""

    start: int
    end: int
    item: Item
    offset: int

    def __len__(self) -> int:
        return self.end - self.start


class PrefixIndex(Generic[Item]):
    """A radix tree without pointers: an item is listed under a hash of all tokens up to and with its first.

    So a branch can leave an item at any token without splitting it, and items can be removed in any order.
    """

    def __init__(self) -> None:
        self.table: Table[Item] = Table()

    def add(self, item: Item, sequence: Tokens) -> None:
        """Add an item that was cut from `sequence`."""
        digest = hashlib.sha256(sequence[: item.start + 1].tobytes()).digest()
        self.table.add(item, [((item.salt, digest), 0)])

    def find(self, tokens: Tokens, salt: str, visible: Callable[[Item], bool]) -> list[Hit[Item]]:
        """The items that make up the longest stored prefix of `tokens`, in order."""
        # Concurrent requests store the same tokens cut in different places, so every item's end is followed up.
        paths: dict[int, list[Hit[Item]]] = {0: []}
        hasher, hashed = hashlib.sha256(), 0
        while (start := min((end for end in paths if hashed <= end < len(tokens)), default=None)) is not None:
            hasher.update(tokens[hashed : start + 1].tobytes())
            hashed = start + 1
            for item in filter(visible, self.table.get((salt, hasher.digest()))):
                hit = Hit(start, start + common_length(item.tokens, tokens[start:]), item, 0)
                paths.setdefault(hit.end, [*paths[start], hit])
        return paths[max(paths)]


class RunIndex(Generic[Item]):
    """An index of token n-grams. A hit is extended both ways by comparing tokens."""

    def __init__(self) -> None:
        self.table: Table[Item] = Table()

    def add(self, item: Item) -> None:
        offsets = range(_first_movable(item), len(item.tokens) - _GRAM + 1, _STRIDE)
        self.table.add(item, (((item.salt, item.tokens[at : at + _GRAM].tobytes()), at) for at in offsets))

    def find(
        self,
        tokens: Tokens,
        within: range,
        shortest: int,
        salt: str,
        visible: Callable[[Item], bool],
        preference: Callable[[Item], tuple[int, ...]],
    ) -> Iterator[Hit[Item]]:
        """Runs of at least `shortest` tokens, left to right. The longest wins, then the highest `preference`."""
        floor = at = max(within.start, 1)
        last = within.stop - _GRAM
        tokens = tokens[: within.stop]

        def hits(gram: int) -> list[Hit[Item]]:
            return [hit for hit in self._extend(tokens, gram, floor, salt, visible) if len(hit) >= shortest]

        while at <= last:
            if found := hits(at):
                # Another item that holds this run has it indexed at one of the next grams.
                found += [hit for gram in range(at + 1, min(at + _STRIDE, last + 1)) for hit in hits(gram)]
                best = max(found, key=lambda hit: (len(hit), preference(hit.item)))
                yield best
                floor = at = best.end
            else:
                at += 1

    def _extend(
        self, tokens: Tokens, at: int, floor: int, salt: str, visible: Callable[[Item], bool]
    ) -> Iterator[Hit[Item]]:
        bucket = self.table.get((salt, tokens[at : at + _GRAM].tobytes()))
        if not bucket:
            return
        oldest = islice(filter(visible, bucket), _OLDEST_TRIED)
        newest = islice(filter(visible, reversed(bucket)), _NEWEST_TRIED)
        for item in dict.fromkeys([*oldest, *newest]):
            offset = bucket[item]
            back = common_length(item.tokens[_first_movable(item) : offset][::-1], tokens[floor:at][::-1])
            ahead = common_length(item.tokens[offset:], tokens[at:])
            yield Hit(at - back, at + ahead, item, offset - back)


def _first_movable(item: Stored) -> int:
    """Models pile attention on a sequence's first token. Its KV is like no other's, so it never moves."""
    return int(item.start == 0)
