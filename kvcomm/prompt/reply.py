"""From a reply's tokens to its text, as they come."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from kvcomm.prompt.tokens import shared_length

_BYTE = re.compile("<0x[0-9A-F]{2}>")
_FIRST_STAND_IN = 0xD800  # no tokenizer decodes to a surrogate, so each can stand for a control token


class Character(NamedTuple):
    """One character of a reply, or one control token."""

    text: str
    tokens: range  # that wrote it, counted from the reply's start
    stand_in: str = ""  # for a control token: one character that no text has


class Vocabulary:
    """What decoding needs to know of a tokenizer."""

    def __init__(self, backend: Tokenizer) -> None:
        self.backend, added = backend, backend.get_added_tokens_decoder()
        self.controls: Mapping[int, str] = {token: each.content for token, each in added.items() if each.special}
        self._word = backend.encode("a", add_special_tokens=False).ids[-1:]
        self._skip = len(backend.decode(self._word))

    def decode(self, tokens: list[int], first: bool) -> str:
        """Unless they come `first`, they follow a word: some decoders drop the space at a text's start."""
        text: str = self.backend.decode(tokens) if first else self.backend.decode(self._word + tokens)[self._skip :]
        return text

    def is_byte(self, token: int) -> bool:
        return bool(_BYTE.fullmatch(self.backend.id_to_token(token) or ""))


class ReplyText:
    """An incremental detokeniser. It gives out only what is final: never half a character, or a stop string's start.

    Its `text` is what the tokenizer decodes, without control tokens. Those that are `wanted` are given out too.
    """

    def __init__(
        self, vocabulary: Vocabulary, stop: Sequence[str], wanted: Sequence[str] = (), continues: bool = False
    ) -> None:
        self.text = ""
        self.stopped = ""  # the stop string that was found
        self._vocabulary, self._first, self._count = vocabulary, not continues, 0
        named = "".join(stop)
        kept = [each for each in vocabulary.controls.values() if each in wanted or each in named][: 0xE000 - 0xD800]
        self._stand_ins = {each: chr(_FIRST_STAND_IN + at) for at, each in enumerate(kept)}
        self._stops = {each: each for each in stop} | {self._with_stand_ins(each): each for each in stop}
        self._pending: list[int] = []  # tokens whose text may still change
        self._pending_from = 0
        self._held: list[Character] = []

    def push(self, token: int) -> list[Character]:
        """Add a token, and return what became final."""
        at, self._count = self._count, self._count + 1
        if (control := self._vocabulary.controls.get(token)) is None:
            self._pending_from = self._pending_from if self._pending else at
            self._pending.append(token)
            decoded = self._decoded()
            # One wrong byte turns its whole run into replacement characters, so a run waits for its end.
            settled = not (self._vocabulary.is_byte(token) or (decoded and decoded[-1].text == "\ufffd"))
            if settled or (self._vocabulary.is_byte(token) and self._stop_in(self._held + decoded)):
                self._hold(decoded)
        elif control in self._stand_ins:
            self._hold([*self._decoded(), Character(control, range(at, at + 1), self._stand_ins[control])])
        held = _joined(self._held)
        starts = (at for stop in self._stops for at in range(max(0, len(held) - len(stop) + 1), len(held)))
        undecided = (at for at in starts if any(stop.startswith(held[at:]) for stop in self._stops))
        return self._release(len(held) if self.stopped else min(undecided, default=len(held)))

    def flush(self, end_token: int | None = None) -> list[Character]:
        """End the reply, and return what was held back. A stop string may end with the `end_token`."""
        found = self.push(end_token) if end_token is not None and end_token in self._vocabulary.controls else []
        if not self.stopped:
            self._hold(self._decoded())
        return found + self._release(len(self._held))

    def _decoded(self) -> list[Character]:
        text = self._vocabulary.decode(self._pending, self._first) if self._pending else ""
        if len(self._pending) < 2:
            return [Character(each, range(self._pending_from, self._pending_from + 1)) for each in text]
        return self._attributed(text)

    def _attributed(self, text: str) -> list[Character]:
        """The pending tokens' characters, each with the tokens since the one before it was whole."""
        characters: list[Character] = []
        first = self._pending_from
        for count in range(1 if len(self._pending) <= 16 else len(self._pending), len(self._pending) + 1):
            so_far, last = self._vocabulary.decode(self._pending[:count], self._first), count == len(self._pending)
            whole = len(text) if last else shared_length(so_far.rstrip("\ufffd"), text)
            if whole > len(characters):
                end = self._pending_from + count
                characters += (Character(each, range(first, end)) for each in text[len(characters) : whole])
                first = end - so_far.endswith("\ufffd")
        return characters

    def _hold(self, characters: list[Character]) -> None:
        self._first &= not self._pending
        self._held, self._pending = self._held + characters, []
        if found := self._stop_in(self._held):
            self._held, self.stopped = self._held[: found[0]], found[1]

    def _stop_in(self, characters: list[Character]) -> tuple[int, str] | None:
        text = _joined(characters)
        return min(((text.index(each), stop) for each, stop in self._stops.items() if each in text), default=None)

    def _release(self, length: int) -> list[Character]:
        final, self._held = self._held[:length], self._held[length:]
        self.text += plain_text(final)
        return final

    def _with_stand_ins(self, stop: str) -> str:
        for control in sorted(self._stand_ins, key=len, reverse=True):
            stop = stop.replace(control, self._stand_ins[control])
        return stop


def plain_text(characters: Sequence[Character]) -> str:
    return "".join(each.text for each in characters if not each.stand_in)


def _joined(characters: Sequence[Character]) -> str:
    return "".join(each.stand_in or each.text for each in characters)
