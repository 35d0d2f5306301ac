"""The two roles of an engine: prefilling for another, and decoding from what another prefilled.

The last token's KV isn't sent. The decode side computes that token, which costs one step and gives the first logits as
the stock model makes them, whatever it does after its last layer.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from kvcomm.backends.hf.executor import Executor
from kvcomm.backends.hf.sequence import Sequence
from kvcomm.cache import codec
from kvcomm.cache.layout import KV
from kvcomm.config import KVCommConfig
from kvcomm.engine.call import Call, Received, RequestParams, Timing
from kvcomm.engine.planning import Served
from kvcomm.engine.schedule import PrefillPlan
from kvcomm.engine.scope import salt_and_variant
from kvcomm.errors import InvalidRequest
from kvcomm.outputs import Report, Span
from kvcomm.policies.base import Plan
from kvcomm.policies.learned import Learned
from kvcomm.transfer.buffer import CHANNELS, LookupBuffer
from kvcomm.transfer.entry import Header, Origin, message_of


class HandOverCall(Call[Timing]):
    """Its buffer can be sent before its KV is staged, so that the decode side doesn't wait for that."""

    replies, brisk = False, True

    def __init__(self, order: RequestParams) -> None:
        super().__init__(order, 0)
        self.buffer: KV | None = None
        self.settled = settled = threading.Event()  # it has its buffer, or has ended without
        self.future.add_done_callback(lambda _: settled.set())

    def advance(self, executor: Executor, sequence: Sequence, logits: Tensor) -> bool:
        self._first_token(logits)
        self.buffer = sequence.buffer  # an audit writes only from the last token on
        self._loan = sequence.loan  # or the buffer could be lent again while it is being sent
        self.settled.set()
        return False

    def result(self, sequence: Sequence, report: Report, timing: Timing) -> Timing:
        return timing


def resume(executor: Executor, call: Call[Any], received: Received) -> Served:
    tokens, sequence = call.order.prompt.tokens, executor.open(call.room, call.order.variant, received.buffer)
    last = np.array([len(tokens) - 1])
    return Served(
        Plan(), PrefillPlan([], last, received.report), sequence, executor.prefill(sequence, tokens, [], last)
    )


class Transfer:
    """An engine's end of hand-overs. Its methods wait on the pipe, so they run on the caller's thread.

    What it has sent outlives it, until that is read or expires.
    """

    def __init__(self, config: KVCommConfig, model_id: str) -> None:
        self.model_id, self._timeout = model_id, config.transfer_timeout
        buffer = config.transfer
        if isinstance(buffer, str):
            buffer = LookupBuffer(buffer, ttl=self._timeout, timeout=self._timeout)
        self._channel = CHANNELS[buffer]

    def send(self, call: HandOverCall, req_id: str) -> None:
        assert call.report
        assert call.buffer
        tokens, report = call.order.prompt.tokens, call.report
        note = {**asdict(report), "spans": [{**asdict(span), "text": ""} for span in report.spans]}
        roi, origin = [True] * (len(tokens) - 1) + [False], self._origin(call.order, not report.reused_tokens)
        self._channel.put(req_id, message_of(tokens, roi, origin, _tensors(call.buffer, len(tokens) - 1), note))

    def expect(self, call: Call[Any]) -> KV:
        """Make the call's buffer while the other side is still prefilling."""
        call.landing = call.order.variant.layout.allocate(call.room).touch()
        return call.landing

    def receive(self, call: Call[Any], req_id: str, timeout: float | None = None) -> Received | None:
        order, policy, buffer = call.order, call.order.policy, call.landing or self.expect(call)
        exact = not policy.moves_kv or policy == Learned(max_kl=0)

        def accept(header: Header) -> Callable[[Iterator[Tensor]], Received]:
            header.check(req_id, order.prompt.tokens, self._origin(order, exact))
            wanted = [
                (tensor.dtype, [len(header.tokens) - 1, tensor.heads, tensor.size])
                for layer in order.variant.layout.layers
                for tensor in layer.tensors
            ]
            if header.specs != wanted or not header.note:
                raise InvalidRequest(
                    f"the entry {req_id!r:.80} lacks the shape, the dtype or the report of an engine's"
                )
            return partial(_read, call, header, buffer)

        return self._channel.take(req_id, self._timeout if timeout is None else timeout, accept)

    def discard(self, req_id: str) -> None:
        """Free an entry that nobody will read, which would hold others back until it expired."""
        self._channel.take(req_id, 0, lambda _: lambda _: None)

    def _origin(self, order: RequestParams, exact: bool) -> Origin:
        salt, variant = salt_and_variant(order.salt)
        return Origin(f"{self.model_id} {variant}".strip(), salt, exact)


def _read(call: Call[Any], header: Header, buffer: KV, records: Iterator[Tensor]) -> Received:
    prompt = call.order.prompt
    for target, record in zip(_tensors(buffer, len(header.tokens) - 1), records, strict=True):
        codec.decode(record, [target])
    spans = (Span(**each) for each in header.note["spans"])
    with_text = tuple(replace(span, text=prompt.text_of(span.start, span.end)) for span in spans)
    return Received(buffer, Report(**{**header.note, "spans": with_text}))


def _tensors(buffer: KV, length: int) -> list[Tensor]:
    """Those of an entry, in its order, each [tokens, kv_heads, size]."""
    return [tensor for layer in range(len(buffer.layers)) for tensor in codec.by_token(buffer, layer, 0, length)]
