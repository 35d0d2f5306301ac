"""KVCOMMEngine: what all agents on one model share."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar
from uuid import uuid4

from kvcomm.backends.hf.caches import DynamicCache, move_cache
from kvcomm.backends.hf.executor import Executor
from kvcomm.backends.hf.fingerprint import fingerprint, fingerprints_v1, model_id
from kvcomm.backends.hf.tuning import Tuning
from kvcomm.backends.hf.variants import is_portable
from kvcomm.cache.layout import free_memory
from kvcomm.cache.pool import KVPool
from kvcomm.config import KVCommConfig
from kvcomm.engine.call import Call
from kvcomm.engine.handover import HandOverCall, Transfer
from kvcomm.engine.learning import Learning, RouteStats
from kvcomm.engine.memory import Memory, Usage
from kvcomm.engine.request import Request, check_uid
from kvcomm.engine.scope import scope
from kvcomm.engine.storage import Storage
from kvcomm.engine.worker import Worker
from kvcomm.errors import ConfigError, InvalidRequest, ModelError
from kvcomm.reuse.estimator import Audited
from kvcomm.reuse.observation import Observation, Route
from kvcomm.reuse.statefile import Reader
from kvcomm.steps import step
from kvcomm.transfer.buffer import check_id

_PACKED_SHARE = 4  # packed weights come on top of the budget, so only if they are at most one part in this many of it

_Call = TypeVar("_Call", bound=Call[Any])


class Stats(Usage, Audited):
    calls: int
    reusing_calls: int
    exact_tokens: int
    reused_tokens: int
    computed_tokens: int
    audit_seconds: float
    routes: list[RouteStats]


class _Chat(Protocol):
    engine: "KVCOMMEngine"


class KVCOMMEngine:
    """A model's KV, learned state, requests and worker. `KVCOMMEngine(llm)` is `llm.engine`. Safe for any thread."""

    _engines: ClassVar[weakref.WeakValueDictionary[int, "KVCOMMEngine"]] = weakref.WeakValueDictionary()
    _engines_lock: ClassVar[threading.Lock] = threading.Lock()

    config: KVCommConfig
    _executor: Executor
    _memory: Memory
    _learning: Learning
    _storage: Storage | None
    _transfer: Transfer | None
    _worker: Worker
    _chats: weakref.WeakSet[Any]
    _stop: Callable[[], object]

    def __new__(cls, llm: _Chat) -> "KVCOMMEngine":
        if not isinstance(getattr(llm, "engine", None), cls):
            raise ConfigError(f"KVCOMMEngine takes an LLMChat, got {type(llm).__name__}")
        return llm.engine

    def get_request_state(self, uid: str) -> Request:
        """The open request with this uid, opened if there is none."""
        self._worker.check_usable()
        return self._memory.request(check_uid(uid))

    def finalize_request(self, uid: str | Request) -> None:
        """Commit a request: merge what it learned, and show its segments to all."""
        self._finish(uid, commit=True)

    def discard_request(self, uid: str | Request) -> None:
        """Drop a request and all that it staged."""
        self._finish(uid, commit=False)

    def apply_rotary_pos_emb(self, cache: DynamicCache, offset: int, drop_num: int = 0) -> DynamicCache:
        """A new cache without the first `drop_num` tokens, and with the keys moved by `offset` positions."""
        self._require_movable("apply_rotary_pos_emb")
        return move_cache(self._executor.variants.layout_for, cache, offset, drop_num)

    def rotate_segments(
        self,
        placeholder: DynamicCache,
        prefix: DynamicCache,
        offset: int,
        prefix_offset: int | None = None,
        drop_num: int = 0,
    ) -> tuple[DynamicCache, DynamicCache]:
        """Move a placeholder, less its first `drop_num` tokens, and the prefix after it, by default equally far."""
        return (
            self.apply_rotary_pos_emb(placeholder, offset, drop_num),
            self.apply_rotary_pos_emb(prefix, offset if prefix_offset is None else prefix_offset),
        )

    @property
    def anchors(self) -> dict[Route, tuple[Observation, ...]]:
        """A snapshot of the committed anchors of each route, oldest first."""
        return self._memory.with_knowledge(lambda known: dict(known.anchors.routes))

    def stats(self) -> Stats:
        """What the engine holds now, and totals over its finished calls."""
        totals = self._worker.totals()
        return Stats(
            **self._memory.usage(),
            **self._learning.audited(),
            calls=totals["calls"],
            reusing_calls=totals["reusing_calls"],
            exact_tokens=totals["exact_tokens"],
            reused_tokens=totals["reused_tokens"],
            computed_tokens=totals["computed_tokens"],
            audit_seconds=self._worker.backlog.seconds,
            routes=self._learning.routes(),
        )

    def drain(self) -> None:
        """Wait for the calls under way, and for the audits and the writes of committed requests."""
        self._worker.drain()
        if self._storage:
            self._storage.writes.flush()

    def save(self, path: str | PathLike[str]) -> None:
        """Drain, and write what was learned to a safetensors file. Stored KV isn't in it."""
        self._worker.check_usable()
        file = _checked_path(path)
        self.drain()
        self._save(file)

    def load(self, path: str | PathLike[str]) -> None:
        """Add a file of `save` to what was learned. One that is damaged, or another model's, changes nothing."""
        self._worker.check_usable()
        variants, layout = self._executor.variants, self._executor.layout
        model = variants.model
        reader = Reader(
            layout,
            lambda version: fingerprints_v1(model, layout) if version == 1 else [self._fingerprint()],
            partial(scope, variant=variants.select().tag),
        )
        self._learning.load(_checked_path(path), reader)

    def reset(self) -> None:
        """Wait for calls under way, then forget all KV, learned state and totals. A store keeps its own."""
        self._memory.clear()  # so that no audit is waited for only to be forgotten
        self.drain()
        self._memory.clear()
        self._worker.reset_totals()
        self._tune()
        if self._storage:
            self._storage.identify()
        if self._transfer:
            self._transfer.model_id = self._model_id()

    def close(self) -> None:
        """Cancel calls under way, finish writes and free the memory. A new chat on the model gets a new engine."""
        self._stop()
        self._memory.close()
        self._executor.variants.forget()

    @classmethod
    def _attach(cls, chat: object, model: Any, config: KVCommConfig | None) -> "KVCOMMEngine":
        """The live engine of `model`, started if there is none."""
        engine = cls._engines.get(id(model))
        if engine and not engine._chats and config not in (None, engine.config):
            engine.close()  # its chats were dropped without being closed, so nobody depends on its settings
        started = None if engine and not engine._closed else cls._start(model, config or KVCommConfig())
        with cls._engines_lock:  # not held during the probe, so another thread may have won meanwhile
            engine = cls._engines.get(id(model))
            if engine is None or engine._closed:
                engine = cls._engines[id(model)] = started or cls._start(model, config or KVCommConfig())
            if config is not None and config != engine.config:
                raise ConfigError(
                    f"this model's engine is running with {engine.config}, not {config}; close its chats to change that"
                )
            engine._chats.add(chat)
            return engine

    @classmethod
    def _start(cls, model: Any, config: KVCommConfig) -> "KVCOMMEngine":
        engine = object.__new__(cls)
        engine.config = config
        engine._executor = Executor(model)
        found = engine._executor.findings
        if config.transfer is not None and not found.layout.layers:
            raise ModelError("this model has a cache of its own kind, which can't be handed to another engine")
        budget = free_memory(found.devices) // 4 if config.memory is None else int(config.memory)
        engine._memory = Memory(budget, KVPool(found.layout, budget, config.compile))
        engine._tune()
        engine._learning = Learning(engine._memory)
        engine._storage = None
        if config.store is not None and found.layout.layers:
            engine._storage = Storage(config, engine._executor.variants, engine._memory, engine._learning)
        elif config.store is not None:
            warnings.warn("this model has a cache of its own kind, which no store can keep", stacklevel=4)
        engine._transfer = None if config.transfer is None else Transfer(config, engine._model_id())
        engine._worker = Worker(engine._executor, engine._memory, engine._storage)
        if engine._storage:
            engine._storage.writes.urgent = engine._worker.owes_first_token
        engine._chats = weakref.WeakSet()
        # Also at exit, where a pass under way would abort the process.
        engine._stop = weakref.finalize(engine, _stop, engine._worker, engine._storage)
        if found.obstacle:
            reused = "only exact prefixes are reused" if found.resumes else "every prompt is computed whole"
            name = type(engine._executor.variants.model).__name__
            warnings.warn(f"the KV of {name} can't be moved, so {reused}: {found.obstacle}", stacklevel=4)
        return engine

    def _tune(self) -> None:
        self._executor.variants.tune(Tuning(self._memory.limit // _PACKED_SHARE, self.config.compile))

    def _save(self, file: Path) -> None:
        self._learning.save(file, self._fingerprint())

    def _finish(self, request: str | Request, commit: bool) -> None:
        if isinstance(request, Request):
            request._finish(request, commit)
        else:
            self._memory.finish(check_uid(request), commit)

    def _detach(self, chat: object) -> None:
        """The last chat to leave closes the engine."""
        with self._engines_lock:
            self._chats.discard(chat)
            if self._chats:
                return
            if self._engines.get(id(self._executor.model)) is self:
                del self._engines[id(self._executor.model)]
        self.close()

    @property
    def _closed(self) -> bool:
        return self._worker.stopped

    def _require_movable(self, what: str) -> None:
        if obstacle := self._executor.findings.obstacle:
            name = type(self._executor.variants.model).__name__
            raise ModelError(f"{what} moves KV, and that of {name} can't be moved: {obstacle}; use the prefix policy")

    def _model_id(self) -> str:
        if self._storage:
            return self._storage.registration.id
        return model_id(self._executor.variants.model, self._fingerprint())

    def _fingerprint(self) -> str:
        return fingerprint(self._executor.variants.model, self._executor.layout)

    def _fetch(self, call: _Call, handover: str | None = None) -> _Call:
        """Take a hand-over, or else read the store. It runs on the caller's thread, so that no other call waits."""
        self._worker.check_usable()
        if handover is not None:
            call.received = self._transfer_for(call, handover).receive(call, handover)
        call.landing = None
        if self._storage and not call.received and self._worker.has_room():
            with step("fetch"):
                call.fetched = self._storage.fetch(call)
        return call

    def _hand_over(self, call: HandOverCall, req_id: str) -> None:
        transfer = self._transfer_for(call, req_id)
        try:
            self._submit(call)
            call.settled.wait()
            if call.buffer:
                transfer.send(call, req_id)
            if call.order.request is not None or not call.buffer:  # a request mustn't commit before it is staged
                call.future.result()
        except BaseException:
            call.future.cancel()
            raise

    def _transfer_for(self, call: Call[Any], req_id: str) -> Transfer:
        check_id(req_id)
        if not self._transfer:
            raise ConfigError("a hand-over needs the engine's `transfer` setting")
        if not is_portable(call.order.variant.tag):
            raise InvalidRequest("adapters were unloaded, so another engine can't know these weights; call reset()")
        return self._transfer

    def _submit(self, call: Call[Any]) -> None:
        request = call.order.request
        if request is None:
            request = Request(uuid4().hex, self._memory.finish)
        elif isinstance(request, Request):
            self._memory.check_open(request)
        else:
            request = self.get_request_state(request)
        self._worker.submit(call, request)


def _stop(worker: Worker, storage: Storage | None) -> None:
    worker.stop()
    if storage:
        storage.close()


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | PathLike) or not str(path).strip() or "\0" in str(path):
        raise ConfigError(f"expected the path of a file, got {path!r:.60}")
    return Path(os.path.expanduser(path))
