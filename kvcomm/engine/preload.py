"""Computing a document ahead of time, and ranking its tokens as QCFuse (arXiv 2606.05875) does."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from kvcomm.backends.hf.capture import AttentionCapture
from kvcomm.backends.hf.executor import Executor
from kvcomm.backends.hf.sequence import Sequence
from kvcomm.cache.index import IndexEntry
from kvcomm.cache.segment import Segment
from kvcomm.engine.call import Call, RequestParams, Timing
from kvcomm.engine.memory import Memory
from kvcomm.engine.request import Request
from kvcomm.engine.staging import segment_bytes
from kvcomm.errors import ContextLengthExceeded, InvalidRequest, named_in_errors
from kvcomm.outputs import Report
from kvcomm.prompt.codec import ChatCodec
from kvcomm.prompt.template import Template
from kvcomm.prompt.tokens import Prompt

_AGENT = "(preload)"
# A document that is computed first in its prompt gets KV that it has nowhere else. So each follows these, which are
# about nothing in particular and the same for all. No document's KV depends on another's.
_NEUTRAL = """\
A heritage railway is a line that is kept running to show how people once travelled. Most follow the route of a closed \
branch, call at three or four stations, and are operated by volunteers using steam locomotives.

Sourdough is a bread made by the fermentation of dough with wild yeast and bacteria. It has a slightly sour taste, and \
keeps better than other breads because of the acid in it.

A prime number is a natural number greater than 1 that is not a product of two smaller natural numbers. There are \
infinitely many primes, as Euclid showed in about 300 BC.

Photosynthesis is the process by which plants turn light into chemical energy. Most of it takes place in the leaves, \
and it releases oxygen.

"""
_USUAL, _BARE = (
    Template(user=text + "{user_question}\n\nRepeat the last text, word for word.") for text in (_NEUTRAL, "")
)
LEAST_ROOM = 32  # tokens after the prompt, in which the document is repeated piece by piece
_MOST_ROOM = 1024


def preload_calls(
    texts: Iterable[object],
    codec: ChatCodec,
    order_of: Callable[[Prompt], RequestParams],
    memory: Memory,
    request: Request,
) -> list["PreloadCall"]:
    """Check all texts, and return a call for each. Those whose text the memory has already are `stored`."""
    calls: dict[str, PreloadCall] = {}
    room = memory.room()
    for number, text in enumerate(texts, 1):
        with named_in_errors(f"text {number}"):
            if not isinstance(text, str):
                raise InvalidRequest(f"expected a string, not {type(text).__name__}")
            if (document := text.strip()) and document not in calls:
                call = calls[document] = PreloadCall(order_of(_encode(codec, document)))
                room -= call.nbytes
                if room < call.opening_bytes:
                    raise InvalidRequest(f"the texts up to here don't fit in a `memory` of {memory.limit:,} bytes")
    # Looking them all up first also keeps those that are there from being evicted for the others.
    for call in calls.values():
        call.look_up(memory, request)
    return list(calls.values())


def _encode(codec: ChatCodec, text: str) -> Prompt:
    """The prompt that computes a document. One that nearly fills the context does without the neutral texts."""

    def filled(template: Template) -> Prompt:
        prompt = codec.encode_chat(template.fill(user_question=text), agent=_AGENT)
        codec.check_fits(len(prompt.tokens) + LEAST_ROOM, "with the room that preloading needs, it is")
        return prompt

    try:
        return filled(_USUAL)
    except ContextLengthExceeded:
        return filled(_BARE)


class PreloadCall(Call[Timing]):
    """The model is made to repeat the document. A token's salience is the most attention that it gets meanwhile."""

    def __init__(self, order: RequestParams) -> None:
        layout = order.variant.layout
        self._span = _document(order.prompt)
        self._room = min(len(self._span), _MOST_ROOM, order.variant.longest - len(order.prompt.tokens))
        super().__init__(order, self._room)
        self.document = order.prompt.tokens[self._span.start : self._span.stop].copy()
        self.nbytes = segment_bytes(layout, len(self._span)) + 4 * len(layout.layers) * len(self._span)
        self.stored: Segment | None = None
        self.opening_bytes = segment_bytes(layout, self._span.start)

    def look_up(self, memory: Memory, request: Request) -> None:
        """Find this document if it was preloaded already, alone or in a longer one."""
        for match in memory.match(self.order.prompt, self.order.salt, request).others:
            if match.segment.salience is not None and match.start <= self._span.start and match.end >= self._span.stop:
                self.stored = match.segment

    def advance(self, executor: Executor, sequence: Sequence, logits: Tensor) -> bool:
        self._first_token()
        layers, start = range(len(executor.layout.layers)), len(self.order.prompt.tokens)
        self._salience = torch.zeros(len(layers), len(self._span))
        for at in range(0, len(self.document), self._room):
            piece = self.document[at : at + self._room]
            positions = np.arange(start + len(piece))
            paid = executor.probe_attention(
                sequence, piece, positions[start:], AttentionCapture(layers, len(piece), peak=True)
            )
            self._salience = torch.maximum(self._salience, paid.amax(1)[:, self._span.start : self._span.stop])
        return False

    def listings(self, sequence: Sequence, exact_tokens: int) -> Iterator[IndexEntry]:
        """What came before the document is kept as a prefix for the next one."""
        layout, tokens, start, salt = sequence.layout, self.order.prompt.tokens, self._span.start, self.order.salt
        if length := max(0, start - exact_tokens):
            kv, nbytes = layout.copy(sequence.buffer, exact_tokens, length), segment_bytes(layout, length)
            opening = Segment(tokens[exact_tokens:start].copy(), exact_tokens, kv, nbytes, salt, _AGENT, "prompt")
            yield IndexEntry(opening, tokens, exact=True)
        kv = layout.copy(sequence.buffer, start, len(self._span))
        yield IndexEntry(Segment(self.document, start, kv, self.nbytes, salt, _AGENT, "prompt", self._salience), tokens)

    def result(self, sequence: Sequence, report: Report, timing: Timing) -> Timing:
        return timing


def _document(prompt: Prompt) -> range:
    """Where the document is. If the chat template rewrote it, the whole prompt stands for it."""
    slots = (range(part.start, part.end) for part in prompt.parts if part.kind == "slot")
    return next(slots, range(len(prompt.tokens)))
