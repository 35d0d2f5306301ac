"""Tokenising a text while it is being written."""

from kvcomm.prompt.codec import ChatCodec

_OVERLAP = 8  # settled tokens that are read again, so that the new ones are cut as they are within the whole text
_UNSETTLED = 2  # last tokens, which may merge with what follows


class GrowingText:
    """The `tokens` of a rendered prompt so far. They are those of the whole, unless a merge reaches unusually far."""

    def __init__(self, codec: ChatCodec) -> None:
        self.tokens, self._backend = list(codec.render.lead), codec.backend
        self._starts: list[int] = []  # of each token, in the text
        self._settled = 0  # characters

    def update(self, text: str, whole: bool) -> None:
        """`text` begins with all that it was before."""
        skip = self._starts[-_OVERLAP] if len(self._starts) >= _OVERLAP else 0
        encoding = self._backend.encode(text[skip:], add_special_tokens=False)
        starts = [skip + start for start, _ in encoding.offsets]
        end = len(text) if whole else max([self._settled, *starts[-_UNSETTLED : 1 - _UNSETTLED]])
        for token, start in zip(encoding.ids, starts, strict=True):
            if self._settled <= start < end:
                self.tokens.append(token)
                self._starts.append(start)
        self._settled = end
