"""The life of a call on the worker: match, plan, prefill, and after the reply, stage."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from time import perf_counter
from typing import Any

from loguru import logger

from kvcomm.anchors.knowledge import Update
from kvcomm.engine.audit import Audit
from kvcomm.engine.call import Call, Timing
from kvcomm.engine.fetching import is_complete
from kvcomm.engine.handover import resume
from kvcomm.engine.learning import Learning
from kvcomm.engine.memory import Memory
from kvcomm.engine.planning import Planner, Served
from kvcomm.engine.preload import PreloadCall
from kvcomm.engine.request import Request
from kvcomm.engine.staging import Finished, cut, fates_of, snapshots
from kvcomm.engine.storage import Storage
from kvcomm.hf.executor import Executor
from kvcomm.kv.arriving import Lost
from kvcomm.kv.catalog import Fetched, Listing, Matches
from kvcomm.kv.segment import Match
from kvcomm.policies.base import Plan
from kvcomm.prompt.tokens import Tokens


class Running:
    """A call that has its buffer. Dropping it frees the buffer, and leaves nothing in the engine."""

    def __init__(
        self, call: Call[Any], request: Request, executor: Executor, memory: Memory, storage: Storage | None
    ) -> None:
        self.call, self._request, self._executor, self._memory, self._storage = call, request, executor, memory, storage
        self._staged: list[Listing] = []  # for the store
        fetched, call.fetched = call.fetched, Fetched()
        self._handed, self._matches = call.received is not None, Matches((), ())
        try:
            served = resume(executor, call, call.received) if call.received else self._serve(fetched)
        except Lost:
            served = self._serve(Fetched([each for each in fetched.listings if is_complete(each.segment)]))
        used = {match._segment for match in self._matches.others}
        for listing in fetched.listings:  # a prefix is staged after the reply, as if it had been computed
            if listing.segment in used and is_complete(listing.segment):
                memory.adopt(listing)
        self._plan, self._approximate = served.plan, served.schedule.first_approximate
        self.report, self.sequence, self.first_logits = served.schedule.report, served.sequence, served.logits
        call.report, call.received = self.report, None
        self._computed, self._shared = served.schedule.computed, False

    @property
    def next_token(self) -> int:
        return int(self.call.tokens[self.sequence.length])

    def share_with(self, request: Request) -> None:
        """Another call of `request` is about to start. If this is one too, let it reuse this prompt's exact KV."""
        if request is self._request and not self._shared:
            self._shared = True
            self._try(self._stage_exact_prompt)

    def finish(self) -> Any:
        """Stage what the call computed and learned, and return its result."""
        order, replied = self.call.order, perf_counter()
        self._try(self._stage_all)
        if order.request is None:
            self._memory.finish(self._request, commit=True)
        timing = Timing(self.call.ttft, replied - order.started, perf_counter() - replied)
        logger.debug("{}, first token after {:.3f} s", self.report, timing.ttft)
        return self.call.result(self.sequence, self.report, timing)

    def _serve(self, fetched: Fetched) -> Served:
        order = self.call.order
        self._matches = self._memory.match(order.prompt, order.salt, self._request, fetched.listings)
        self._planner = Planner(self._executor, Learning(self._memory), order, self._matches)
        prefix, room = {match._segment for match in self._matches.prefix}, self.call.room
        buffer = fetched.buffer if fetched.buffer and fetched.listings[0].segment in prefix else None
        served = self._planner.serve(order.policy.plan, room, buffer)
        if not (served.schedule.report.reused_tokens and served.logits.isnan().any()):
            return served
        # A NaN spreads even through masked attention, so nothing in that buffer can be kept.
        faulty = {reuse.match._segment for reuse in served.plan.reuse}
        self._memory.count_fault()
        self._memory.remove(faulty)
        if self._storage:
            self._storage.forget(faulty)
        self._matches = replace(self._matches, others=())
        return self._planner.serve(lambda _: Plan(reason="reusing it gave logits that aren't numbers"), room)

    def _try(self, stage: Callable[[], None]) -> None:
        try:
            stage()
        except Exception:  # such as no memory for a copy: that costs later calls time, and this one nothing
            self._memory.count_fault()
            logger.exception("could not keep the KV of a call by {!r}", self.call.order.prompt.agent)

    def _stage_exact_prompt(self) -> None:
        order = self.call.order
        if self.sequence.variant is order.variant and self.sequence.layout.layers:
            tokens = order.prompt.tokens[: self._approximate]
            exact = Finished(order.prompt, order.salt, self._matches, tokens, self.sequence.buffer, None)
            self._stage_cuts(exact, ())

    def _stage_all(self) -> None:
        call, order, memory = self.call, self.call.order, self._memory
        if self.sequence.variant is not order.variant:
            return  # the reply outgrew the prompt's variant, so the KV is in another scope than the matches are
        if isinstance(call, PreloadCall):
            for listing in call.listings(self.sequence, self._matches.exact_tokens):
                memory.stage(self._request, listing)
                if self._storage and not listing.exact:
                    self._storage.stage_document(self._request, self.sequence.layout, listing.segment)
            return
        if not self.sequence.layout.layers:
            for listing in snapshots(order.prompt, order.salt, self.sequence.snapshots):
                memory.stage(self._request, listing, self._matches.prefix)
            return
        tokens = call.tokens[: self.sequence.length].copy()
        plan, buffer = self._plan, self.sequence.buffer
        fates = fates_of(len(tokens), self._matches, self._computed) if call.replies and not self._handed else None
        finished = Finished(
            order.prompt, order.salt, self._matches, tokens, buffer, self._approximate, fates, self._handed
        )
        learned = plan._learn(buffer) if plan._learn and self._approximate is None else ()
        prefix = self._stage_cuts(finished, chain(plan._updates, learned))
        if self._storage:
            self._stage_for_store(self._storage, tokens, prefix)
        if plan._audit:
            audit = Audit(plan._audit, self._planner, self.sequence, self._approximate, call.said)
            memory.stage(self._request, audit, self._kept(prefix))

    def _stage_cuts(self, finished: Finished, updates: Iterable[Update]) -> tuple[Match, ...]:
        """Stage `updates`, and the KV that isn't stored yet. Returns the exact prefix that was."""
        memory, storage = self._memory, self._storage

        def admits(nbytes: int) -> bool:
            return (storage is not None and nbytes <= storage.outbox.limit) or memory.admits(nbytes)

        prefix = memory.prefix(finished.sequence[: self._approximate], finished.salt, self._request)
        listings = cut(self.sequence.layout, finished, prefix[-1].end if prefix else 0, admits)
        for item in chain[Update | Listing](updates, listings):
            memory.stage(self._request, item, self._kept(prefix))
            if storage and isinstance(item, Listing) and item.prompt_length is None:
                self._staged.append(item)
        return prefix

    def _kept(self, prefix: tuple[Match, ...]) -> list[Match]:
        """The matches that should be evicted last."""
        return [*self._matches.others, *reversed(prefix)]

    def _stage_for_store(self, storage: Storage, tokens: Tokens, prefix: tuple[Match, ...]) -> None:
        """The exact KV, the texts that are new, and those that were matched, which a tier may lack."""
        sources, end = list(prefix), prefix[-1].end if prefix else 0
        for piece in sorted(
            (Match.whole(each.segment) for each in self._staged if each.exact), key=lambda each: each.start
        ):
            if piece.start <= end < piece.end:
                sources.append(piece)
                end = piece.end
        others = self._matches.others
        new = (each for each in self._staged if not any(m.start <= each.segment.start < m.end for m in others))
        if self._handed:  # the prefill side has stored the prompt's texts, cut where it matched them
            new = (each for each in self._staged if each.segment.origin == "reply")
        runs = (match._segment for match in others if match.kind == "run" and is_complete(match._segment))
        passages = [*new, *(Listing(segment, segment.tokens) for segment in runs)]
        layout = self.sequence.layout
        storage.stage(
            self._request, self.call.order.salt, layout, tokens[:end], sources, passages if layout.movable else []
        )
