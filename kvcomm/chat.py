"""LLMChat: a Hugging Face chat model whose calls share KV."""

import asyncio
import threading
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike, fspath
from time import perf_counter
from typing import Any, Self, TypedDict, Unpack
from uuid import uuid4

import torch

from kvcomm.backends.hf.adapters import AdapterChoice
from kvcomm.backends.hf.configs import context_length
from kvcomm.backends.hf.loading import ModelSource, resolve_placement
from kvcomm.backends.hf.sampling import Sampler, Sampling, Steering
from kvcomm.backends.hf.tools import tool_schemas
from kvcomm.config import KVCommConfig
from kvcomm.engine.call import Call, GenerateCall, PrefillCall, ReplayCall, RequestParams, Result
from kvcomm.engine.control import EngineControl
from kvcomm.engine.engine import KVCOMMEngine
from kvcomm.engine.handover import HandOverCall
from kvcomm.engine.preload import LEAST_ROOM, preload_calls
from kvcomm.engine.request import Request
from kvcomm.engine.scope import scope
from kvcomm.engine.stream import Stream
from kvcomm.errors import ConfigError, InvalidRequest, ModelError
from kvcomm.outputs import Prefill, Reply, Report
from kvcomm.policies.base import Policy
from kvcomm.policies.prefix import Prefix
from kvcomm.policies.registry import DEFAULT, PolicySpec, resolve_policy
from kvcomm.prompt.codec import ChatCodec
from kvcomm.prompt.messages import Messages
from kvcomm.prompt.reply import ReplyText
from kvcomm.prompt.tokens import Prompt
from kvcomm.steps import step
from kvcomm.store.control import CacheControl

_named_engines: dict[tuple[object, ...], KVCOMMEngine] = {}  # these keep their weights loaded until they are closed
_named_lock = threading.Lock()


class CallOptions(TypedDict, total=False):
    agent: str | None
    request: Request | str | None
    policy: PolicySpec | None
    salt: str | None
    adapter: AdapterChoice | None
    tools: Sequence[Any] | None
    chat_template_kwargs: Mapping[str, Any] | None


class GenerateOptions(CallOptions, total=False):
    max_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    handover: str | None


class LLMChat:
    """A chat model, given as a hub id, a folder, or a loaded model with its tokenizer. Safe for any thread.

    Chats on one model object share an engine. So do chats that name the same model with the same `dtype`,
    `device_map` and `revision`, until the last of them is closed. `policy` is the default for this chat's calls.

    Every call takes these keywords:
        agent: who is calling; without it, an agent is known by its system message
        request: a request, or its uid; without it, the call is its own request
        policy: a name, or an object from `kvcomm.policies`
        salt: calls share nothing with those under another salt
        adapter: a PEFT adapter's name, several, or "__base__" for none; without it, those that are active at the call
        tools: passed to the chat template
        chat_template_kwargs: the template's own variables, such as {"enable_thinking": False}
    """

    def __init__(
        self,
        model: str | PathLike[str] | torch.nn.Module,
        tokenizer: Any = None,
        *,
        config: KVCommConfig | Mapping[str, Any] | str | PathLike[str] | None = None,
        policy: PolicySpec | None = None,
        dtype: torch.dtype | str | None = None,
        device_map: Any = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        settings = _read_config(config)
        chosen = None if policy is None else resolve_policy(policy)
        self._closed = False
        if isinstance(model, str | PathLike):
            placement = resolve_placement(dtype, device_map)
            source = ModelSource.of(fspath(model), revision, trust_remote_code)
            self._use_tokenizer(source.config(), tokenizer or source.tokenizer())
            self.engine = self._attach_named(source, placement, settings)
        else:
            if not hasattr(model, "config"):
                raise ConfigError(
                    f"model must be a hub id, a folder or a transformers model, not {type(model).__name__}"
                )
            if tokenizer is None:
                raise ConfigError("a loaded model needs its tokenizer: LLMChat(model, tokenizer)")
            if (dtype, device_map, revision) != (None, None, None):
                raise ConfigError("dtype, device_map and revision are for loading a model by name; this one is loaded")
            self._use_tokenizer(model.config, tokenizer)
            self.engine = KVCOMMEngine._attach(self, model, settings)
        self.model: Any = self.engine._executor.model
        try:
            self.policy = self._policy(chosen or (DEFAULT if self.engine._executor.layout.movable else "prefix"))
        except ModelError:
            self.close()
            raise

    @property
    def cache(self) -> CacheControl:
        """Look up, load, pin, move or evict KV by its content, in the engine's memory and in its store."""
        self._check_call()
        engine = self.engine
        variants, check = engine._executor.variants, engine._worker.check_usable
        return EngineControl(variants, engine._memory, engine._storage, self._codec, check)

    def request(self, uid: str | None = None) -> Request:
        """Open a request, for use in `with`: it commits on exit, and is discarded if the block raises."""
        return self.engine.get_request_state(uuid4().hex if uid is None else uid)

    def generate(self, messages: Messages, **options: Unpack[GenerateOptions]) -> Reply:
        """Reply to `messages`.

        Besides the keywords of every call:
            max_new_tokens: 256 by default
            temperature: 0, the default, is greedy
            top_p: sample from the likeliest tokens that together have this probability
            seed: makes sampling repeatable
            stop: a string, or several, before which the reply ends
            handover: the id under which another engine hands over this prompt's prefill
        """
        return self._run(self._generation(perf_counter(), messages, **options))

    async def agenerate(self, messages: Messages, **options: Unpack[GenerateOptions]) -> Reply:
        """As `generate`, without blocking the event loop. Cancelling the task cancels the call."""
        started = perf_counter()
        if options.get("adapter") is None:  # another task may activate others before the thread runs
            options["adapter"] = self.engine._executor.variants.active_adapters()
        call = await asyncio.to_thread(self._generation, started, messages, **options)
        self.engine._submit(call)
        try:
            return await asyncio.wrap_future(call.future)
        finally:
            call.future.cancel()

    def stream(self, messages: Messages, **options: Unpack[GenerateOptions]) -> Stream:
        """As `generate`, but yields pieces of text as they come. The whole reply is then its `.result`."""
        call = self._generation(perf_counter(), messages, **options)
        stream = Stream(call, self.engine)
        self.engine._submit(call)
        return stream

    def replay(self, messages: Messages, reply: str, **options: Unpack[GenerateOptions]) -> Reply:
        """As `generate`, but the model is made to say `reply`, in one pass: for recorded runs and benchmarks.

        The keywords for decoding are accepted, so that one can stand in for the other, and have no effect.
        """
        _, handover, call_options = _split(options)
        tokens = self._codec.encode_text(reply)
        # Tokenising the reply stands in for decoding, which comes after the first token.
        order = self._order(perf_counter(), messages, **call_options)
        self._codec.check_fits(len(order.prompt.tokens) + len(tokens), "the prompt and the reply are")
        return self._run(self.engine._fetch(ReplayCall(order, reply, tokens), handover))

    def prefill(self, messages: Messages, **options: Unpack[CallOptions]) -> Prefill:
        """A call without decoding. Returns the prompt's ids, its cache and the next token's logits."""
        return self._run(self.engine._fetch(PrefillCall(self._order(perf_counter(), messages, **options))))

    def hand_over(self, messages: Messages, req_id: str, **options: Unpack[CallOptions]) -> Report:
        """Prefill as any call does, and leave the result for another engine's call with `handover=req_id`."""
        call = self.engine._fetch(HandOverCall(self._order(perf_counter(), messages, **options)))
        self.engine._hand_over(call, req_id)
        assert call.report
        return call.report

    def preload(
        self, texts: str | Iterable[str], salt: str | None = None, *, adapter: AdapterChoice | None = None
    ) -> None:
        """Compute and store documents, so that later prompts reuse them wherever they stand, under any policy.

        Each is computed alone, and ranked for `qcfuse`. If one is refused, or all together don't fit, none is stored.
        """
        self.engine._require_movable("preload")
        if isinstance(texts, Mapping | bytes) or not isinstance(texts, Iterable):
            raise InvalidRequest(f"texts must be a string or a list of strings, not {type(texts).__name__}")
        self._check_call(salt=salt)
        with self.request() as request:

            def order_of(prompt: Prompt) -> RequestParams:
                variant = self.engine._executor.variants.select(adapter, len(prompt.tokens) + LEAST_ROOM)
                return RequestParams(prompt, Prefix(), variant, scope(salt or "", variant.tag), request, perf_counter())

            storage = self.engine._storage
            documents = [texts] if isinstance(texts, str) else texts
            for call in preload_calls(documents, self._codec, order_of, self.engine._memory, request):
                if call.stored and storage:  # a tier may have lost it
                    storage.stage_document(request, call.order.variant.layout, call.stored)
                elif not (call.stored or (storage and storage.has_document(call.order.salt, call.document))):
                    self._run(call)

    def close(self) -> None:
        """Leave the engine. The last chat to do so closes it."""
        self._closed = True
        self.engine._detach(self)
        with _named_lock:
            _forget_closed_engines()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _use_tokenizer(self, model_config: Any, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._codec = ChatCodec(tokenizer, context_length(model_config))

    def _attach_named(
        self, source: ModelSource, placement: tuple[Any, Any], settings: KVCommConfig | None
    ) -> KVCOMMEngine:
        key = (source.name, source.revision or "main", *map(str, placement))
        with _named_lock:  # held while loading, so that two threads don't load the weights twice; no call takes it
            _forget_closed_engines()
            model = _named_engines[key]._executor.model if key in _named_engines else source.model(*placement)
            _named_engines[key] = KVCOMMEngine._attach(self, model, settings)
            return _named_engines[key]

    def _policy(self, spec: PolicySpec) -> Policy:
        policy = resolve_policy(spec)
        if policy.moves_kv:
            self.engine._require_movable(f"the {policy.name} policy")
        return policy

    def _check_call(self, **names: object) -> None:
        if self._closed:
            raise InvalidRequest("this chat is closed")
        for name, value in names.items():
            if not isinstance(value, str | None):
                raise InvalidRequest(f"{name} must be a string, got {value!r:.60}")

    def _order(self, started: float, messages: Messages, **options: Unpack[CallOptions]) -> RequestParams:
        if unknown := options.keys() - CallOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        agent, salt, policy = options.get("agent"), options.get("salt"), options.get("policy")
        self._check_call(agent=agent, salt=salt)
        chosen = self._policy(self.policy if policy is None else policy)
        tools, variables = tool_schemas(options.get("tools")), options.get("chat_template_kwargs")
        with step("tokenise"):
            prompt = self._codec.encode_chat(messages, tools, agent, variables)
        variant = self.engine._executor.variants.select(options.get("adapter"), len(prompt.tokens))
        if chosen.moves_kv and not variant.layout.movable:  # the model's KV moves, but not in a prompt this long
            chosen = Prefix()
        return RequestParams(prompt, chosen, variant, scope(salt or "", variant.tag), options.get("request"), started)

    def _generation(self, started: float, messages: Messages, **options: Any) -> GenerateCall:
        sampling, handover, call_options = _split(options)
        return self.engine._fetch(self._decoding(self._order(started, messages, **call_options), sampling), handover)

    def _decoding(self, order: RequestParams, sampling: Sampling, steering: Steering | None = None) -> GenerateCall:
        return GenerateCall(
            order,
            int(sampling.max_new_tokens),
            self.engine._executor.context_length,
            Sampler(sampling, self.model, self.tokenizer, steering),
            ReplyText(self._codec.backend, sampling.stop),
        )

    def _run(self, call: Call[Result]) -> Result:
        try:
            self.engine._submit(call)
            return call.future.result()
        finally:
            call.future.cancel()  # if the wait was interrupted


def _split(options: Mapping[str, Any]) -> tuple[Sampling, str | None, dict[str, Any]]:
    """The keywords for decoding, checked; the hand-over's id; and the others."""
    others = dict(options)
    handover = others.pop("handover", None)
    return Sampling.of(**{name: others.pop(name, None) for name in Sampling.__annotations__}), handover, others


def _read_config(config: object) -> KVCommConfig | None:
    if config is None or isinstance(config, KVCommConfig):
        return config
    if isinstance(config, Mapping):
        return KVCommConfig(**config)
    if isinstance(config, str | PathLike):
        return KVCommConfig.from_yaml(config)
    raise ConfigError(f"config must be a KVCommConfig, a dict or the path of a YAML file, not {type(config).__name__}")


def _forget_closed_engines() -> None:
    for key in [key for key, engine in _named_engines.items() if engine._closed]:
        del _named_engines[key]
