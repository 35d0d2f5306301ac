"""Reading tool calls out of a reply, in the form that the model's own template writes them."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from kvcomm.errors import InvalidRequest
from kvcomm.prompt.codec import ChatCodec

_NAME, _ID = "kvcomm_trial", "call12345"
_ASKED = {"role": "user", "content": "Try it."}
_TOOL = {"name": _NAME, "description": "A trial.", "parameters": {"type": "object", "properties": {}, "required": []}}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"word": "trial"}}}
_DECODER = json.JSONDecoder()
_BETWEEN_CALLS = " \t\r\n,;"


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class ToolSyntax:
    """A call is a JSON object with a name and arguments. Around it may be marks, such as <tool_call> or brackets."""

    opener: str
    closer: str

    @classmethod
    def of(cls, codec: ChatCodec) -> "ToolSyntax | None":
        """Have the template write a call. None: it has no place for tools, or writes calls in another form."""
        if not codec.render.takes.tools:
            return None
        tools = [{"type": "function", "function": _TOOL}]
        turns = ({"content": "", "tool_calls": [_CALL]}, {"content": _NAME})
        try:
            called, spoken = (codec.render([_ASKED, {"role": "assistant", **each}], tools) for each in turns)
        except InvalidRequest:
            return None
        # The two differ only in the assistant's turn.
        start = min(_shared(called, spoken), spoken.rfind(_NAME))
        after = spoken[spoken.rfind(_NAME) + len(_NAME) :]
        turn = called[start : len(called) - _shared(called[::-1], after[::-1])]
        for begin, end, _ in _calls_in(turn, [_NAME]):
            marks = (codec.backend.decode(codec.encode_rendered(text)).strip() for text in (turn[:begin], turn[end:]))
            return cls(*marks)  # as they are in a reply, which has no control tokens
        return None


class ToolReader:
    """Passes text on until a call may be starting. The rest waits for the reply's end."""

    def __init__(self, syntax: ToolSyntax, names: Collection[str]) -> None:
        self._syntax, self._names, self._held = syntax, names, ""

    def push(self, piece: str) -> str:
        self._held += piece
        opener = self._syntax.opener
        partial = (
            at
            for at in range(max(0, len(self._held) - len(opener)), len(self._held))
            if opener.startswith(self._held[at:])
        )
        starts = [at for mark in filter(None, (opener, "{")) if (at := self._held.find(mark)) >= 0]
        free = len(self._held[: min([*starts, *partial], default=None)].rstrip())
        text, self._held = self._held[:free], self._held[free:]
        return text

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The text that was held back, without its calls, and those."""
        texts, calls, done = [], [], 0
        for begin, end, call in _calls_in(self._held, self._names):
            texts.append(self._held[done:begin])
            calls.append(call)
            done = end
        if not calls:
            return self._held, []
        texts.append(self._held[done:])
        for index in range(len(calls)):
            texts[index] = texts[index].rstrip().removesuffix(self._syntax.opener).rstrip()
            texts[index + 1] = texts[index + 1].lstrip().removeprefix(self._syntax.closer)
        return "".join(text for text in texts if text.strip(_BETWEEN_CALLS)), calls


def _shared(left: str, right: str) -> int:
    return sum(takewhile(bool, map(eq, left, right)))


def _calls_in(text: str, names: Collection[str]) -> Iterator[tuple[int, int, ToolCall]]:
    done = 0
    for found in re.finditer(r'\{\s*"', text):
        if found.start() < done:
            continue
        try:
            value, end = _DECODER.raw_decode(text, found.start())
        except (ValueError, RecursionError):
            continue
        done = end
        arguments: Any = value.get("arguments", value.get("parameters"))
        if isinstance(name := value.get("name"), str) and name in names and isinstance(arguments, dict | str):
            yield found.start(), end, ToolCall(name, arguments if isinstance(arguments, str) else json.dumps(arguments))
