"""The kinds of call. They differ only in what they do with the logits."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvcomm.backends.hf.divergence import KL_TOKENS
from kvcomm.backends.hf.executor import Executor
from kvcomm.backends.hf.sampling import Sampler
from kvcomm.backends.hf.sequence import Sequence
from kvcomm.backends.hf.variants import Variant
from kvcomm.cache.index import Fetched
from kvcomm.cache.layout import KV
from kvcomm.engine.request import Request
from kvcomm.outputs import FinishReason, Prefill, Reply, Report
from kvcomm.policies.base import Policy
from kvcomm.prompt.reply import ReplyText
from kvcomm.prompt.tokens import Prompt, Tokens
from kvcomm.steps import note_first_token

_REPLY_ROOM = 512  # tokens; a buffer grows for a longer reply, so a high limit costs nothing until it is used


@dataclass(frozen=True, eq=False)
class RequestParams:
    """What every kind of call is given, checked."""

    prompt: Prompt
    policy: Policy
    variant: Variant
    salt: str  # the scope: the caller's salt, with the variant's tag
    request: Request | str | None  # None: the call is its own request
    started: float  # on `perf_counter`, before tokenising


@dataclass(frozen=True, eq=False)
class Received:
    buffer: KV  # filled but for the prompt's last token
    report: Report  # the prefill side's


@dataclass(frozen=True)
class Timing:
    ttft: float
    elapsed: float
    deferred: float


Result = TypeVar("Result", Reply, Prefill, Timing)


class Call(ABC, Generic[Result]):
    """Any thread may wait on `future` or cancel it. All else is the worker's."""

    replies = True
    brisk = False  # overdue audits may delay its result only for as long as the call itself took

    def __init__(self, order: RequestParams, reply_room: int) -> None:
        self.order = order
        self.future: Future[Result] = Future()
        self.tokens: Tokens = np.pad(order.prompt.tokens, (0, reply_room))  # the reply is written after the prompt
        self.ttft = 0.0
        self.fetched = Fetched()
        self.landing: KV | None = None  # a buffer that awaits a hand-over
        self.received: Received | None = None  # its prefill, if another engine did that
        self.report: Report | None = None  # from its prefill on

    @property
    def room(self) -> int:
        """The tokens that its buffer starts with. An audit may go on where a short reply has ended."""
        return max(len(self.tokens), len(self.order.prompt.tokens) + KL_TOKENS)

    @property
    def said(self) -> Tokens:
        """The reply's tokens, if there is one."""
        return self.tokens[len(self.order.prompt.tokens) :]

    @abstractmethod
    def advance(self, executor: Executor, sequence: Sequence, logits: Tensor) -> bool:
        """Take the next token's logits. True asks for a decoding step, whose token is already in `tokens`."""

    @abstractmethod
    def result(self, sequence: Sequence, report: Report, timing: Timing) -> Result: ...

    def fail(self, error: BaseException) -> None:
        traceback.clear_frames(error.__traceback__)  # or whoever keeps the error would keep the call's buffer
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            self.future.set_exception(error)

    def _first_token(self, logits: Tensor | None = None) -> None:
        """A call that chooses no token gives its `logits`, and waits for the device as choosing one would."""
        if not self.ttft:
            if logits is not None:
                int(logits.argmax())
            note_first_token()
            self.ttft = perf_counter() - self.order.started


class GenerateCall(Call[Reply]):
    def __init__(
        self, order: RequestParams, max_new_tokens: int, context_length: int, sampler: Sampler, text: ReplyText
    ) -> None:
        # The last token is never fed back, so it needs no room.
        super().__init__(order, min(max_new_tokens - 1, context_length - len(order.prompt.tokens)))
        self.on_text: Callable[[str], None] = lambda piece: None
        self._max_new_tokens, self._sampler, self._text = max_new_tokens, sampler, text
        self.scores = sampler.scores
        self._reply: list[int] = []
        self._finish_reason: FinishReason = "stop"

    @property
    def room(self) -> int:
        return min(super().room, len(self.order.prompt.tokens) + _REPLY_ROOM)

    @property
    def said(self) -> Tokens:
        return np.array(self._reply, dtype=np.int64)

    def advance(self, executor: Executor, sequence: Sequence, logits: Tensor) -> bool:
        token = self._sampler(logits, self.tokens[: sequence.length])
        self._first_token()
        self._reply.append(token)
        ended = token in self._sampler.end_tokens
        if not ended:
            self.on_text(self._text.push(token))
        if not ended and not self._text.stopped and sequence.length < len(self.tokens):
            self.tokens[sequence.length] = token
            return True
        self.on_text(self._text.flush())
        if not ended and not self._text.stopped:
            self._finish_reason = "length" if len(self._reply) == self._max_new_tokens else "context"
        return False

    def result(self, sequence: Sequence, report: Report, timing: Timing) -> Reply:
        return Reply(
            self._text.text, self._reply, self._finish_reason, timing.ttft, timing.elapsed, timing.deferred, report
        )


class ReplayCall(Call[Reply]):
    def __init__(self, order: RequestParams, text: str, reply: Tokens) -> None:
        super().__init__(order, len(reply))
        self._text, self._reply = text, reply
        self.tokens[len(order.prompt.tokens) :] = reply

    def advance(self, executor: Executor, sequence: Sequence, logits: Tensor) -> bool:
        self._first_token(logits)
        if len(self._reply):
            int(executor.extend(sequence, self._reply).argmax())
        return False

    def result(self, sequence: Sequence, report: Report, timing: Timing) -> Reply:
        return Reply(self._text, self._reply.tolist(), "stop", timing.ttft, timing.elapsed, timing.deferred, report)


class PrefillCall(Call[Prefill]):
    replies = False

    def __init__(self, order: RequestParams) -> None:
        super().__init__(order, 0)

    def advance(self, executor: Executor, sequence: Sequence, logits: Tensor) -> bool:
        self._first_token(logits)
        self._logits = logits.clone()  # no longer an inference tensor, which its owner couldn't change
        return False

    def result(self, sequence: Sequence, report: Report, timing: Timing) -> Prefill:
        input_ids = torch.tensor(self.tokens, device=self._logits.device)[None]
        return Prefill(input_ids, self._logits, sequence.export(), timing.ttft, timing.deferred, report)
