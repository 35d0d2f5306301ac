"""Finding a chat's messages and slots among its tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvcomm.prompt.messages import Messages
from kvcomm.prompt.template import FilledText
from kvcomm.prompt.tokens import Part, PartKind


class _Edge(NamedTuple):
    """The character at which a part begins."""

    at: int
    kind: PartKind
    slot: str | None = None


def find_parts(messages: Messages, text: str, offsets: Sequence[tuple[int, int]]) -> tuple[Part, ...]:
    """Divide the tokens of the rendered chat `text`, whose character ranges are `offsets`.

    Parts only steer matching, which compares tokens. A message that the chat template rewrote counts as plain text.
    """
    edges = list(_edges(messages, text))
    last = len(offsets) - 1
    starts = [0]
    for edge in edges[1:]:
        # A token that straddles a slot's edge changes with the value, so it belongs to the slot.
        if edge.kind == "slot":
            token = bisect_right(offsets, edge.at, key=lambda offset: offset[1])
        else:
            token = bisect_left(offsets, edge.at, key=lambda offset: offset[0])
        starts.append(min(max(token, starts[-1]), last))
    ends = [*starts[1:], len(offsets)]
    parts = (Part(start, end, edge.kind, edge.slot) for start, end, edge in zip(starts, ends, edges, strict=True))
    return tuple(part for part in parts if part.start < part.end)


def _edges(messages: Messages, text: str) -> Iterator[_Edge]:
    templated = isinstance(messages[0]["content"], FilledText)
    yield _Edge(0, "opening" if templated else "plain")
    end, found = 0, -1
    for index, message in enumerate(messages):
        content = message["content"]
        body = content.strip()  # many chat templates trim it
        found = text.find(body, end)
        if found < 0:
            templated = False
            yield _Edge(end, "plain")
            continue
        if templated != isinstance(content, FilledText):
            templated = not templated
            yield _Edge(end, "opening" if templated else "plain")
        elif not templated and index == 1 and messages[0]["role"] == "system":
            # The system message is a part of its own, so that it outlives the first question in the cache.
            yield _Edge(found, "plain")
        origin, end = found - (len(content) - len(content.lstrip())), found + len(body)
        for slot in content.slots if templated else ():
            yield _Edge(max(origin + slot.start, found), "slot", slot.name)
            yield _Edge(min(origin + slot.end, end), "literal", slot.name)
    yield _Edge(end if found >= 0 else len(text), "closing")
