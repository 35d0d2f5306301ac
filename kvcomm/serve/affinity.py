"""Telling which team a call belongs to, from its text alone, so that a team's calls can go where its KV is."""

import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from uuid import uuid4

from xxhash import xxh3_64_intdigest

_SHINGLE, _SAMPLED = 8, 8  # words; and one shingle in this many is a mark
_MOST_CHARACTERS = 1 << 16
_MOST_MARKS = 1 << 18
_SURE = 16  # shared marks, about 130 words; fewer count if they are half of the call's


class Teams:
    """A call joins the team with which it shares most text. System messages don't count: every team has the same."""

    def __init__(self) -> None:
        self._teams: OrderedDict[int, str] = OrderedDict()  # by mark, least recently seen first

    def of(self, messages: object, scope: str, request: str | None) -> str:
        """Nothing is shared between scopes. Calls that name their `request` are known by that."""
        seed = xxh3_64_intdigest(scope.encode())
        if request:
            return f"{xxh3_64_intdigest(request.encode(), seed):x}"
        words = " ".join(_texts(messages))[:_MOST_CHARACTERS].encode().split()
        starts = (at for at in range(len(words) - _SHINGLE) if not zlib.crc32(words[at] + words[at + 1]) % _SAMPLED)
        marks = {xxh3_64_intdigest(b" ".join(words[at : at + _SHINGLE]), seed) for at in starts}
        votes = Counter(filter(None, map(self._teams.get, marks))).most_common(1)
        team = votes[0][0] if votes and votes[0][1] >= min(_SURE, len(marks) / 2) else uuid4().hex
        for mark in marks:
            self._teams[mark] = team
            self._teams.move_to_end(mark)
        while len(self._teams) > _MOST_MARKS:
            self._teams.popitem(last=False)
        return team


def _texts(messages: object) -> Iterator[str]:
    """The messages haven't been checked yet."""
    for message in _dicts(messages):
        if message.get("role") not in ("system", "developer"):
            content = message.get("content")
            texts = [content, *(part.get("text") for part in _dicts(content))]
            yield from (text for text in texts if isinstance(text, str))


def _dicts(value: object) -> Iterable[dict[str, object]]:
    return (each for each in value if isinstance(each, dict)) if isinstance(value, list) else ()
