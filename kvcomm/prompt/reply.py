"""From a reply's tokens to its text, as they come."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class ReplyText:
    """An incremental detokeniser. It gives out only final text: never half a character, or a stop string's start."""

    def __init__(self, backend: Tokenizer, stop: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self._backend = backend
        self._stop = stop
        self._stream = DecodeStream(skip_special_tokens=True)
        self._ids: list[int] = []
        self._held = ""

    def push(self, token: int) -> str:
        """Add a token, and return the text that became final."""
        self._ids.append(token)
        self._hold(self._stream.step(self._backend, token) or "")
        undecided = (
            length
            for stop in self._stop
            for length in range(1, min(len(stop), len(self._held) + 1))
            if self._held.endswith(stop[:length])
        )
        return self._release(len(self._held) - (0 if self.stopped else max(undecided, default=0)))

    def flush(self) -> str:
        """End the reply, and return the text that was held back."""
        if not self.stopped:
            self._hold(self._backend.decode(self._ids, skip_special_tokens=True)[len(self.text) + len(self._held) :])
        return self._release(len(self._held))

    def _hold(self, text: str) -> None:
        self._held += text
        stops = [self._held.index(stop) for stop in self._stop if stop in self._held]
        if stops:
            self._held, self.stopped = self._held[: min(stops)], True

    def _release(self, length: int) -> str:
        piece, self._held = self._held[:length], self._held[length:]
        self.text += piece
        return piece
