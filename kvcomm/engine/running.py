"""The life of a call on the worker: match, plan, prefill, and after the reply, stage."""

from collections.abc import Iterable
from itertools import chain
from time import perf_counter
from typing import Any

from loguru import logger

from kvcomm.anchors.pool import Update
from kvcomm.engine.call import Call, Timing
from kvcomm.engine.memory import Memory
from kvcomm.engine.request import Request
from kvcomm.engine.schedule import schedule
from kvcomm.engine.staging import Finished, cut
from kvcomm.hf.executor import Executor
from kvcomm.kv.catalog import Listing
from kvcomm.policies.base import Context


class Running:
    """A call that has its buffer. Dropping it frees the buffer, and leaves nothing in the engine."""

    def __init__(self, call: Call[Any], request: Request, executor: Executor, memory: Memory) -> None:
        self.call, self._request, self._executor, self._memory = call, request, executor, memory
        order, prompt = call.order, call.order.prompt
        self._matches = memory.match(prompt, order.salt, request)
        context = Context(
            tokens=prompt.tokens.copy(),
            agent=prompt.agent,
            exact_tokens=self._matches.exact_tokens,
            matches=self._matches.others,
            _parts=prompt.parts,
            _salt=order.salt,
            _layout=executor.layout,
            _anchors=memory.anchors_on,
        )
        self._plan = order.policy.plan(context)
        self._schedule = schedule(prompt, self._matches, order.policy, self._plan)
        self.report = self._schedule.report
        self.sequence, self.first_logits = executor.prefill(
            prompt.tokens, self._schedule.stored, self._schedule.computed, room=len(call.tokens)
        )

    @property
    def next_token(self) -> int:
        return int(self.call.tokens[self.sequence.length])

    def finish(self) -> Any:
        """Stage what the call computed and learned, and return its result."""
        order, replied = self.call.order, perf_counter()
        try:
            self._stage()
        except Exception:  # such as no memory for a copy: that costs later calls time, and this one nothing
            self._memory.count_fault()
            logger.exception("could not keep the KV of a call by {!r}", order.prompt.agent)
        if order.request is None:
            self._memory.finish(self._request, commit=True)
        timing = Timing(self.call.ttft, replied - order.started, perf_counter() - replied)
        logger.debug("{}, first token after {:.3f} s", self.report, timing.ttft)
        return self.call.result(self.sequence, self.report, timing)

    def _stage(self) -> None:
        order, memory, buffer = self.call.order, self._memory, self.sequence.buffer
        tokens, approximate = self.call.tokens[: self.sequence.length].copy(), self._schedule.first_approximate
        prefix = memory.prefix(tokens[:approximate], order.salt, self._request)
        finished = Finished(order.prompt, order.salt, self._matches, tokens, buffer, approximate, self.call.replies)
        learned = self._plan._learn(buffer) if self._plan._learn and approximate is None else ()
        stored = prefix[-1].end if prefix else 0
        segments = cut(self._executor.layout, finished, stored, memory.admits)
        keep = [*self._matches.others, *reversed(prefix)]
        items: Iterable[Listing | Update] = chain(self._plan._updates, learned, segments)
        for item in items:
            memory.stage(self._request, item, keep)
