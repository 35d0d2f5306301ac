"""The life of a call on the worker: match, plan, prefill, and after the reply, stage."""

from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

from loguru import logger

from kvcomm.anchors.knowledge import Update
from kvcomm.engine.audit import Audit
from kvcomm.engine.call import Call, Timing
from kvcomm.engine.job import Job
from kvcomm.engine.learning import Learning
from kvcomm.engine.memory import Memory
from kvcomm.engine.planning import Planner
from kvcomm.engine.preload import PreloadCall
from kvcomm.engine.request import Request
from kvcomm.engine.staging import Finished, cut, snapshots
from kvcomm.hf.divergence import KL_TOKENS
from kvcomm.hf.executor import Executor
from kvcomm.kv.catalog import Listing
from kvcomm.policies.base import Plan


class Running:
    """A call that has its buffer. Dropping it frees the buffer, and leaves nothing in the engine."""

    def __init__(self, call: Call[Any], request: Request, executor: Executor, memory: Memory) -> None:
        self.call, self._request, self._executor, self._memory = call, request, executor, memory
        order, prompt = call.order, call.order.prompt
        self._matches = memory.match(prompt, order.salt, request)
        self._planner = Planner(executor, Learning(memory), order, self._matches)
        # An audit may go on where a short reply has ended.
        room = max(len(call.tokens), len(prompt.tokens) + KL_TOKENS)
        served = self._planner.serve(order.policy.plan, room)
        if served.schedule.report.reused_tokens and served.logits.isnan().any():
            # A NaN spreads even through masked attention, so nothing in that buffer can be kept.
            memory.discard(reuse.match for reuse in served.plan.reuse)
            self._matches = replace(self._matches, others=())
            served = self._planner.serve(lambda _: Plan(reason="reusing it gave logits that aren't numbers"), room)
        self._plan, self._approximate = served.plan, served.schedule.first_approximate
        self.report, self.sequence, self.first_logits = served.schedule.report, served.sequence, served.logits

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
        call, order, memory = self.call, self.call.order, self._memory
        if self.sequence.variant is not order.variant:
            return  # the reply outgrew the prompt's variant, so the KV is in another scope than the matches are
        if isinstance(call, PreloadCall):
            for listing in call.listings(self.sequence, self._matches.exact_tokens):
                memory.stage(self._request, listing)
            return
        if not self.sequence.layout.layers:
            for listing in snapshots(order.prompt, order.salt, self.sequence.snapshots):
                memory.stage(self._request, listing, self._matches.prefix)
            return
        tokens = call.tokens[: self.sequence.length].copy()
        prefix = memory.prefix(tokens[: self._approximate], order.salt, self._request)
        finished = Finished(
            order.prompt, order.salt, self._matches, tokens, self.sequence.buffer, self._approximate, call.replies
        )
        keep = [*self._matches.others, *reversed(prefix)]
        for item in self._worth_keeping(finished, stored=prefix[-1].end if prefix else 0):
            memory.stage(self._request, item, keep)

    def _worth_keeping(self, finished: Finished, stored: int) -> Iterator[Listing | Update | Job]:
        plan, exact = self._plan, self._approximate is None
        yield from plan._updates
        if plan._learn and exact:
            yield from plan._learn(finished.buffer)
        yield from cut(self.sequence.layout, finished, stored, self._memory.admits)
        if plan._audit:
            yield Audit(plan._audit, self._planner, self.sequence, self._approximate, self.call.said)
