"""From a caller's messages and options to what `add_request` takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvcomm.backends.base import AdapterChoice
from kvcomm.cache.scope import scope
from kvcomm.cache.transaction import Request
from kvcomm.engine.engine import Engine
from kvcomm.engine.params import RequestParams
from kvcomm.engine.sampler import Sampler, SamplingParams
from kvcomm.engine.tasks import Generate
from kvcomm.errors import InvalidRequest, first_line
from kvcomm.policies.prefix import Prefix
from kvcomm.policies.registry import PolicySpec, resolve_policy
from kvcomm.prompt.codec import ChatCodec
from kvcomm.prompt.messages import Messages, check_messages
from kvcomm.prompt.prediction import Prediction
from kvcomm.reuse.interface import Policy
from kvcomm.steps import step


@dataclass(frozen=True, eq=False)
class InputProcessor:
    """Checks and tokenises calls for one engine and one tokenizer. It runs on the caller's thread."""

    engine: Engine
    codec: ChatCodec
    eos_token: int | None  # the tokenizer's, for a checkpoint that names none

    def policy(self, spec: PolicySpec) -> Policy:
        """One that this model can follow."""
        policy = resolve_policy(spec)
        if policy.moves_kv:
            self.engine.require_movable(f"the {policy.name} policy")
        return policy

    def params(
        self,
        started: float,
        messages: Messages,
        policy: PolicySpec,
        *,
        agent: str | None = None,
        request: Request | str | None = None,
        salt: str | None = None,
        adapter: AdapterChoice | None = None,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        next_messages: Callable[[str], Messages] | None = None,
    ) -> RequestParams:
        """For a call that began at `started`, on `perf_counter`. The `tools` are JSON schemas."""
        check_strings(agent=agent, salt=salt)
        chosen = self.policy(policy)
        with step("tokenise"):
            prompt = self.codec.encode_chat(messages, tools, agent, chat_template_kwargs)
            successor = None if next_messages is None else self._successor(next_messages, tools, chat_template_kwargs)
        variant = self.engine.backend.variant(adapter, len(prompt.tokens))
        if chosen.moves_kv and not variant.layout.movable:  # the model's KV moves, but not in a prompt this long
            chosen = Prefix()
        return RequestParams(prompt, chosen, variant, scope(salt or "", variant.tag), request, started, None, successor)

    def _successor(self, messages_after: Callable[[str], Messages], *template: Any) -> Prediction | None:
        """None if it is too long: that is for its own call to say."""
        if not callable(messages_after):
            raise InvalidRequest(
                f"next_messages must be a function from a reply's text to messages, not {type(messages_after).__name__}"
            )
        try:
            found = Prediction.declared(
                lambda reply: self.codec.render(check_messages(messages_after(reply)), *template)
            )
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise InvalidRequest(f"next_messages failed on a stand-in for the reply, with {cause}") from error
        return found if len(found.before) + len(found.after or "") <= self.codec.most_characters else None

    def generate(self, sampling: SamplingParams) -> Generate:
        sampler = Sampler(sampling, self.engine.backend.generation_defaults(), self.eos_token)
        return Generate(sampler, self.codec)


def check_strings(**names: object) -> None:
    for name, value in names.items():
        if not isinstance(value, str | None):
            raise InvalidRequest(f"{name} must be a string, got {value!r:.60}")
