"""What a call leaves behind, staged in its request: segments, updates, writes to the store, and an audit."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from loguru import logger

from kvcomm.cache.index import IndexEntry, Matches
from kvcomm.cache.segment import SegmentMatch, all_of
from kvcomm.engine.audit import Audit
from kvcomm.engine.call import Call
from kvcomm.engine.memory import Memory
from kvcomm.engine.planning import Served
from kvcomm.engine.preload import PreloadCall
from kvcomm.engine.request import Request
from kvcomm.engine.staging import Finished, cut, fates_of, snapshots
from kvcomm.engine.storage import Storage
from kvcomm.reuse.knowledge import Update


class Keeper:
    """A failure here, such as no memory for a copy, costs later calls time, and this one nothing."""

    def __init__(
        self, call: Call[Any], request: Request, served: Served, memory: Memory, storage: Storage | None
    ) -> None:
        self._call, self._request, self._served, self._memory, self._storage = call, request, served, memory, storage
        self._order, self._sequence = call.order, served.sequence
        self._approximate = served.schedule.first_approximate
        self._handed = served.planner is None
        self._matches = served.planner.matches if served.planner else Matches((), ())
        self._staged: list[IndexEntry] = []  # for the store

    def keep_exact_prompt(self) -> None:
        """While the reply is still being decoded."""
        self._try(self._stage_exact_prompt)

    def keep_all(self) -> None:
        self._try(self._stage_all)

    def _try(self, stage: Callable[[], None]) -> None:
        if self._sequence.variant is not self._order.variant:
            return  # the reply outgrew the prompt's variant, so the KV is in another scope than the matches are
        try:
            stage()
        except Exception:
            self._memory.count_fault()
            logger.exception("could not keep the KV of a call by {!r}", self._order.prompt.agent)

    def _stage_exact_prompt(self) -> None:
        order = self._order
        if self._sequence.layout.layers:
            tokens = order.prompt.tokens[: self._approximate]
            self._stage_cuts(Finished(order.prompt, order.salt, self._matches, tokens, self._sequence.buffer, None), ())

    def _stage_all(self) -> None:
        if isinstance(self._call, PreloadCall):
            for listing in self._call.listings(self._sequence, self._matches.exact_tokens):
                self._memory.stage(self._request, listing)
                if self._storage and not listing.exact:
                    self._storage.stage_document(self._request, self._sequence.layout, listing.segment)
        elif self._sequence.layout.layers:
            self._stage_buffer()
        else:
            for listing in snapshots(self._order.prompt, self._order.salt, self._sequence.snapshots):
                self._memory.stage(self._request, listing, self._matches.prefix)

    def _stage_buffer(self) -> None:
        call, order, served, buffer = self._call, self._order, self._served, self._sequence.buffer
        tokens, plan = call.tokens[: self._sequence.length].copy(), served.plan
        continues = call.replies and not self._handed
        fates = fates_of(len(tokens), self._matches, served.schedule.computed) if continues else None
        finished = Finished(
            order.prompt, order.salt, self._matches, tokens, buffer, self._approximate, fates, self._handed
        )
        learned = plan._learn(buffer) if plan._learn and self._approximate is None else ()
        prefix = self._stage_cuts(finished, chain(plan._updates, learned))
        if self._storage:
            self._stage_for_store(self._storage, finished, prefix)
        if plan._audit and served.planner:
            audit = Audit(plan._audit, served.planner, self._sequence, self._approximate, call.said)
            if self._memory.wants(audit, self._request):
                self._memory.stage(self._request, audit.detached(), self._kept(prefix))

    def _stage_cuts(self, finished: Finished, updates: Iterable[Update]) -> tuple[SegmentMatch, ...]:
        """Stage `updates`, and the KV that isn't stored yet. Returns the exact prefix that was."""
        memory, storage = self._memory, self._storage

        def admits(nbytes: int) -> bool:
            return (storage is not None and nbytes <= storage.writes.limit) or memory.admits(nbytes)

        prefix = memory.prefix(finished.sequence[: self._approximate], finished.salt, self._request)
        listings = cut(self._sequence.layout, finished, prefix[-1].end if prefix else 0, admits)
        for item in chain[Update | IndexEntry](updates, listings):
            memory.stage(self._request, item, self._kept(prefix))
            if storage and isinstance(item, IndexEntry) and item.prompt_length is None:
                self._staged.append(item)
        return prefix

    def _kept(self, prefix: tuple[SegmentMatch, ...]) -> list[SegmentMatch]:
        """The matches that should be evicted last."""
        return [*self._matches.others, *reversed(prefix)]

    def _stage_for_store(self, storage: Storage, finished: Finished, prefix: tuple[SegmentMatch, ...]) -> None:
        """The exact KV, the texts that are new, and those that were matched, which a tier may lack."""
        sources, end = list(prefix), prefix[-1].end if prefix else 0
        for piece in sorted((all_of(each.segment) for each in self._staged if each.exact), key=lambda each: each.start):
            if piece.start <= end < piece.end:
                sources.append(piece)
                end = piece.end
        new = (each for each in self._staged if finished.is_new(each.segment.start))
        runs = (match.segment for match in self._matches.others if match.kind == "run")
        layout = self._sequence.layout
        passages = [*new, *(IndexEntry(segment, segment.tokens) for segment in runs)] if layout.movable else []
        storage.stage(self._request, finished.salt, layout, finished.sequence[:end], sources, passages)
