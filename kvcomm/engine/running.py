"""The life of a call on the worker: match, plan, prefill, and after the reply, stage."""

from dataclasses import replace
from time import perf_counter
from typing import Any

from loguru import logger

from kvcomm.backends.hf.executor import Executor
from kvcomm.cache.index import Fetched
from kvcomm.engine.call import Call, Timing
from kvcomm.engine.handover import resume
from kvcomm.engine.keeping import Keeper
from kvcomm.engine.learning import Learning
from kvcomm.engine.memory import Memory
from kvcomm.engine.planning import Planner, Served
from kvcomm.engine.request import Request
from kvcomm.engine.storage import Storage
from kvcomm.policies.base import Plan
from kvcomm.steps import step


class Running:
    """A call that has its buffer. Dropping it frees the buffer, and leaves nothing in the engine."""

    def __init__(
        self, call: Call[Any], request: Request, executor: Executor, memory: Memory, storage: Storage | None
    ) -> None:
        self.call, self._request, self._executor, self._memory, self._storage = call, request, executor, memory, storage
        fetched, call.fetched = call.fetched, Fetched()
        served = resume(executor, call, call.received) if call.received else self._prefill(fetched)
        self.report, self.sequence, self.first_logits = served.schedule.report, served.sequence, served.logits
        call.report, call.received = self.report, None
        self._keeper, self._shared = Keeper(call, request, served, memory, storage), False

    @property
    def next_token(self) -> int:
        return int(self.call.tokens[self.sequence.length])

    def share_with(self, request: Request) -> None:
        """Another call of `request` is about to start. If this is one too, let it reuse this prompt's exact KV."""
        if request is self._request and not self._shared:
            self._shared = True
            self._keeper.keep_exact_prompt()

    def finish(self) -> Any:
        """Stage what the call computed and learned, and return its result."""
        order, replied = self.call.order, perf_counter()
        self._keeper.keep_all()
        if order.request is None:
            self._memory.finish(self._request, commit=True)
        timing = Timing(self.call.ttft, replied - order.started, perf_counter() - replied)
        logger.debug("{}, first token after {:.3f} s", self.report, timing.ttft)
        return self.call.result(self.sequence, self.report, timing)

    def _prefill(self, fetched: Fetched) -> Served:
        served = self._serve(fetched)
        assert served.planner
        used = {match.segment for match in served.planner.matches.others}
        for listing in fetched.listings:  # a prefix is staged after the reply, as if it had been computed
            if listing.segment in used:
                self._memory.adopt(listing)
        return served

    def _serve(self, fetched: Fetched) -> Served:
        order, room = self.call.order, self.call.room
        with step("match"):
            matches = self._memory.match(order.prompt, order.salt, self._request, fetched.listings)
        planner = Planner(self._executor, Learning(self._memory), order, matches)
        filled = fetched.buffer and any(match.segment is fetched.listings[0].segment for match in matches.prefix)
        served = planner.serve(order.policy.plan, room, fetched.buffer if filled else self._memory.lend(room))
        if not (served.schedule.report.reused_tokens and served.logits.isnan().any()):
            return served
        # A NaN spreads even through masked attention, so nothing in that buffer can be kept.
        faulty = {reuse.match.segment for reuse in served.plan.reuse}
        self._memory.count_fault()
        self._memory.remove(faulty)
        if self._storage:
            self._storage.forget(faulty)
        planner = replace(planner, matches=replace(matches, others=()))
        return planner.serve(lambda _: Plan(reason="reusing it gave logits that aren't numbers"), room)
