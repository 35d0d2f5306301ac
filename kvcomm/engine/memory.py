"""All that an engine keeps between calls, under one lock and one budget."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence, Set
from itertools import islice
from typing import TypedDict, TypeVar
from weakref import WeakValueDictionary

from kvcomm.cache.index import IndexEntry, Matches, SegmentIndex, Visible, shares_run
from kvcomm.cache.pool import Allocation, KVPool
from kvcomm.cache.segment import Segment, SegmentMatch
from kvcomm.engine.job import Job
from kvcomm.engine.request import Request
from kvcomm.errors import InvalidRequest
from kvcomm.prompt.tokens import Prompt, Tokens
from kvcomm.reuse.knowledge import Knowledge, Update

_REQUEST_BYTES = 1024
_JOBS_ON_A_SUBJECT = 2
_JOBS_SHARE = 0.25  # of the budget, unless there is only one

_Staged = Segment | Update | Job
_Entry = _Staged | Request
_Result = TypeVar("_Result")


class Usage(TypedDict):
    memory: int
    bytes: int
    buffer_bytes: int
    anchor_bytes: int
    learned_bytes: int
    staged_bytes: int
    segments: int
    anchors: int
    open_requests: int
    evictions: int
    dropped: int


class Memory:
    """Segments, staged updates, jobs and open requests leave in order of last use, so abandoned requests leave too.

    What is learned cost dense passes, and a team uses it in a cycle, which is the worst case for that order.
    So it is evicted only while it holds more than half of the budget.

    No method copies a tensor or runs the model, so the lock is never held for long. A running call holds references
    to the segments that it matched, and is not harmed if they are evicted.
    """

    def __init__(self, limit: int, spare: KVPool) -> None:
        self.limit, self._spare = limit, spare
        self._lock = threading.Lock()
        self.changed = threading.Condition()  # notified when there are new jobs; never taken under the lock
        self._catalog = SegmentIndex()
        self._knowledge = Knowledge()
        self._jobs: dict[Job, None] = {}  # oldest first; those with an owner wait for it to commit
        # Held weakly: an evicted request stays open, with nothing staged, for as long as its owner holds it.
        self._requests: WeakValueDictionary[str, Request] = WeakValueDictionary()
        self._owners: dict[_Staged, Request] = {}  # of all that is staged
        self._entries: OrderedDict[_Entry, int] = OrderedDict()  # their bytes, least recently used first
        self._entry_bytes = 0
        self._evictions = self._dropped = 0
        self.pinned: frozenset[Segment] = frozenset()  # at most half of the budget
        self.on_finish: Callable[[Request, bool], None] = lambda request, commit: None

    def request(self, uid: str) -> Request:
        """The open request with this uid, opened if there is none."""
        with self._lock:
            request = self._requests.get(uid) or Request(uid, self.finish)
            self._keep_open(request)
            return request

    def check_open(self, request: Request) -> None:
        if request._finish != self.finish:
            raise InvalidRequest(f"{request!r} belongs to another model's engine")
        if request._finished:
            raise InvalidRequest(f"{request!r} has finished; open a new one")

    def finish(self, request: Request | str, commit: bool) -> None:
        """Commit or discard a request. One that isn't open is left alone."""
        with self._lock:
            found = self._requests.get(request) if isinstance(request, str) else request
            if found is None or found._finished:
                return
            found._finished = True
            self._requests.pop(found.uid, None)
            if commit:
                self._commit(found)
            self._drop(found)
            self._trim()
        self.on_finish(found, commit)
        with self.changed:
            self.changed.notify_all()

    def match(
        self, prompt: Prompt, salt: str, request: Request | str | None, fetched: Sequence[IndexEntry] = ()
    ) -> Matches:
        """What was `fetched` from a store is listed for this match alone, so that it serves even if it doesn't fit."""
        with self._lock:
            reader = self._requests.get(request) if isinstance(request, str) else request
            for listing in fetched:
                self._catalog.add(listing)
            try:
                matches = self._catalog.match(prompt, salt, self._visible_to(reader))
            finally:
                for listing in fetched:
                    self._catalog.remove(listing.segment)
            self._touch([*matches.others, *reversed(matches.prefix)])
            return matches

    def adopt(self, listing: IndexEntry) -> bool:
        """Keep what was read from a store, if it fits. It was committed already, by whoever wrote it."""
        with self._lock:
            if fits := listing.segment.nbytes <= self._room():
                self._add(listing.segment, listing.segment.nbytes)
                self._catalog.add(listing)
                self._trim()
            return fits

    def find(self, tokens: Tokens, salt: str) -> tuple[tuple[SegmentMatch, ...], tuple[SegmentMatch, ...]]:
        """The committed prefix of `tokens`, and the runs in them. It counts as no use."""
        with self._lock:
            visible = self._visible_to(None)
            return self._catalog.prefix(tokens, salt, visible), self._catalog.runs(tokens, salt, visible)

    def conversations_with(self, tokens: Tokens, salt: str) -> set[Segment]:
        with self._lock:
            conversations = self._catalog.conversations(salt)
        return {each for each in conversations if shares_run(each, tokens)}

    def pin(self, segments: Set[Segment], pinned: bool) -> int:
        with self._lock:
            wanted = self.pinned | (segments & self._entries.keys()) if pinned else self.pinned - segments
            if sum(segment.nbytes for segment in wanted) > self.limit // 2:
                raise InvalidRequest(f"pins may hold half of the engine's `memory`, which is {self.limit:,} bytes")
            changed, self.pinned = len(wanted ^ self.pinned), wanted
            return changed

    def remove(self, segments: Set[Segment]) -> int:
        with self._lock:
            held = [segment for segment in segments if segment in self._entries]
            for segment in held:
                self._drop(segment)
            self._trim()
            return len(held)

    def prefix(self, tokens: Tokens, salt: str, request: Request) -> tuple[SegmentMatch, ...]:
        with self._lock:
            return self._catalog.prefix(tokens, salt, self._visible_to(request))

    def with_knowledge(self, use: Callable[[Knowledge], _Result]) -> _Result:
        """Read or change what is learned. `use` runs under the lock."""
        with self._lock:
            result = use(self._knowledge)
            self._trim()
            return result

    def has_jobs(self) -> bool:
        with self._lock:
            return any(job not in self._owners for job in self._jobs)

    def take_job(self) -> Job | None:
        """The oldest. Like a running call, it is then outside the budget."""
        with self._lock:
            if job := next((job for job in self._jobs if job not in self._owners), None):
                self._drop(job)
            return job

    def lend(self, room: int) -> Allocation | None:
        """The spare buffer, if it is free and there is room to keep it."""
        if loan := self._spare.lend(room):
            with self._lock:
                self._trim()
        return loan if self._spare.nbytes else None

    def room(self) -> int:
        """The most that eviction can make room for."""
        with self._lock:
            return self._room()

    def admits(self, nbytes: int) -> bool:
        """Whether eviction can make room for an entry of this size. If not, it counts as dropped."""
        with self._lock:
            return self._admits(nbytes)

    def wants(self, job: Job, request: Request) -> bool:
        with self._lock:
            return self._wants(job, request)

    def count_fault(self) -> None:
        with self._lock:
            self._dropped += 1

    def stage(self, request: Request, item: IndexEntry | Update | Job, keep: Iterable[SegmentMatch] = ()) -> None:
        """Add to a request's log, evicting to make room, the segments of `keep` last. What can't fit is dropped."""
        entry = item.segment if isinstance(item, IndexEntry) else item
        with self._lock:
            if request._finished or (isinstance(entry, Job) and not self._wants(entry, request)):
                return
            held = entry.segments if isinstance(entry, Job) else frozenset()
            if not self._admits(entry.nbytes + sum(segment.nbytes for segment in held)):
                return
            request._staged[entry] = None
            self._owners[entry] = request
            self._add(entry, entry.nbytes + sum(segment.nbytes for segment in held if segment not in self._entries))
            if isinstance(entry, Job):
                self._jobs[entry] = None
            if isinstance(item, IndexEntry):
                self._catalog.add(item)
                self._supersede(item.segment)
            self._touch(keep)
            self._keep_open(request)

    def clear(self) -> None:
        """Forget everything. Open requests stay open, with nothing staged."""
        with self._lock:
            for entry in list(self._entries):
                if not isinstance(entry, Request):
                    self._drop(entry)
            self._knowledge, self._evictions, self._dropped = Knowledge(), 0, 0
            self._spare.drop()

    def close(self) -> None:
        with self._lock:
            requests = list(self._requests.values())
        for request in requests:
            self.finish(request, commit=False)
        self.clear()

    def usage(self) -> Usage:
        with self._lock:
            return Usage(
                memory=self.limit,
                bytes=self._entry_bytes + self._knowledge.nbytes,
                buffer_bytes=self._spare.nbytes,
                anchor_bytes=self._knowledge.anchors.nbytes,
                learned_bytes=self._knowledge.learned_bytes,
                staged_bytes=sum(self._entries[entry] for entry in self._owners),
                segments=sum(isinstance(entry, Segment) for entry in self._entries),
                anchors=sum(map(len, self._knowledge.anchors.routes.values())),
                open_requests=len(self._requests),
                evictions=self._evictions,
                dropped=self._dropped,
            )

    # The methods below expect the lock to be held.

    def _visible_to(self, request: Request | None) -> Visible:
        return lambda segment: self._owners.get(segment, request) is request

    def _room(self) -> int:
        pinned = sum(segment.nbytes for segment in self.pinned)
        return self.limit - min(self._knowledge.nbytes, self.limit // 2) - pinned - _REQUEST_BYTES

    def _admits(self, nbytes: int) -> bool:
        fits = nbytes <= self._room()
        self._dropped += not fits
        return fits

    def _wants(self, job: Job, request: Request) -> bool:
        """Waiting jobs mustn't crowd out stored KV. A route whose audit is left out stays due for one."""
        ahead = [other for other in self._jobs if self._owners.get(other, request) is request]
        if sum(other.subject == job.subject for other in ahead) >= _JOBS_ON_A_SUBJECT:
            return False
        return not ahead or job.nbytes + sum(self._entries[other] for other in self._jobs) <= _JOBS_SHARE * self.limit

    def _keep_open(self, request: Request) -> None:
        """Mark a request as in use."""
        self._requests[request.uid] = request
        self._add(request, _REQUEST_BYTES + len(request.uid))
        self._trim()

    def _trim(self) -> None:
        while self._entry_bytes + self._knowledge.nbytes + self._spare.nbytes > self.limit:
            oldest = next((entry for entry in self._entries if entry not in self.pinned), None)
            if self._knowledge.nbytes > self.limit // 2:
                self._evictions += 1
                self._knowledge.evict()
            elif oldest is None or (self._spare.nbytes and self._outranks_spare(oldest)):
                self._spare.drop()
            else:
                self._evictions += 1
                self._dropped += isinstance(oldest, Job)
                self._drop(oldest)

    def _outranks_spare(self, oldest: _Entry) -> bool:
        """Whether that is a preloaded document, or pins and open requests alone leave the spare buffer no room."""
        if isinstance(oldest, Segment) and oldest.salience is not None:
            return True
        kept = {*self.pinned, *self._owners, *self._requests.values(), *islice(reversed(self._entries), 1)}
        return (
            sum(self._entries.get(each, 0) for each in kept) + self._knowledge.nbytes + self._spare.nbytes > self.limit
        )

    def _commit(self, request: Request) -> None:
        self._knowledge.anchors.tick()
        for entry in list(request._staged):
            if isinstance(entry, Segment | Job):
                del self._owners[entry], request._staged[entry]
                if isinstance(entry, Segment):
                    self._supersede(entry)
            else:
                entry.apply(self._knowledge)

    def _supersede(self, segment: Segment) -> None:
        """Keep one conversation for an agent in each open request, and one outside them."""
        for earlier in self._catalog.superseded_by(segment):
            if self._owners.get(earlier) is self._owners.get(segment):
                self._drop(earlier)

    def _touch(self, matches: Iterable[SegmentMatch]) -> None:
        for match in matches:
            if match.segment in self._entries:
                self._entries.move_to_end(match.segment)

    def _add(self, entry: _Entry, nbytes: int) -> None:
        self._entry_bytes += nbytes - self._entries.pop(entry, 0)
        self._entries[entry] = nbytes

    def _drop(self, entry: _Entry) -> None:
        self._entry_bytes -= self._entries.pop(entry, 0)
        if isinstance(entry, Request):
            for staged in list(entry._staged):
                self._drop(staged)
            return
        if owner := self._owners.pop(entry, None):
            del owner._staged[entry]
        if isinstance(entry, Segment):
            self._catalog.remove(entry)
            if entry in self.pinned:
                self.pinned -= {entry}
            for job in (job for job in self._jobs if entry in job.segments):
                self._entries[job] += entry.nbytes
                self._entry_bytes += entry.nbytes
        elif isinstance(entry, Job):
            self._jobs.pop(entry, None)
