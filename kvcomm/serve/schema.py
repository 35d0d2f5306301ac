"""The body of a chat completion. A field that isn't here is refused."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from kvcomm.engine.sampler import SamplingParams

MOST_MESSAGES = 4096
Salt = Annotated[str, Field(max_length=1024)]

# Values that ask for nothing, of fields whose other values can't be honoured.
_IDLE: dict[str, tuple[Any, str]] = {
    "response_format": ({"type": "text"}, "replies can't be held to a format"),
    "modalities": (["text"], "replies are text"),
    "store": (False, "completions aren't kept"),
}
# They describe a call, and change nothing in its reply.
_IGNORED = ("user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _Function(BaseModel):
    name: Annotated[str, Field(min_length=1)]


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    name: str | None = None
    tool_calls: list[_Tool] | None = None
    function_call: None = None
    audio: None = None


_MESSAGES, _TOOLS = TypeAdapter(list[_Message]), TypeAdapter(list[_Tool])


def _for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates know no developer role, take a call's arguments as an object, and test whether a key is there."""
    kept = {name: value for name, value in message.items() if value is not None and (name, value) != ("tool_calls", [])}
    if kept["role"] == "developer":
        kept["role"] = "system"
    if kept["role"] == "assistant":
        kept.setdefault("content", "")
    for call in kept.get("tool_calls", ()):
        with suppress(ValueError, TypeError):  # the model's own mistake goes back to it as it was
            call["function"]["arguments"] = from_json(call["function"].get("arguments"))
    return kept


def _checked_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    _MESSAGES.validate_python(messages)
    return list(map(_for_template, messages))


Messages = Annotated[
    list[dict[str, Any]],
    Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True),
    AfterValidator(_checked_messages),
]


class ChatBody(Body):
    model: str | None = None
    messages: Messages
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=16)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=16), BeforeValidator(_listed)
    ] = []
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    logit_bias: Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)] = {}
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: Annotated[list[dict[str, Any]], Field(max_length=128)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: Salt | None = None
    policy: Any = None
    max_kl: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, body: dict[str, Any]) -> dict[str, Any]:
        for name, (idle, why) in _IDLE.items():
            if body.get(name, idle) != idle:
                raise ValueError(f"{name} isn't supported: {why}")
        return {name: value for name, value in body.items() if name not in _IDLE and name not in _IGNORED}

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """They go on as they came, because a template writes their keys in their order."""
        _TOOLS.validate_python(tools)
        return tools

    @field_validator("tool_choice")
    @classmethod
    def _check_choice(cls, choice: object) -> object:
        if choice not in ("auto", "none"):
            raise ValueError("a tool call can't be forced; give auto or none")
        return choice

    @field_validator("logit_bias")
    @classmethod
    def _check_bias(cls, bias: dict[str, float]) -> dict[str, float]:
        if not all(token.isascii() and token.isdigit() and len(token) < 10 for token in bias):
            raise ValueError("its keys must be token ids")
        return bias

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_tokens and self.max_completion_tokens and self.max_tokens != self.max_completion_tokens:
            raise ValueError("max_tokens and max_completion_tokens differ; give one")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return self.tools if self.tool_choice == "auto" else []

    def sampling(self, max_new_tokens: int, choice: int) -> SamplingParams:
        return SamplingParams(
            max_new_tokens,
            self.temperature,
            self.top_p or 1,
            None if self.seed is None else (self.seed + choice) % (1 << 63),
            tuple(self.stop),
            self.presence_penalty,
            self.frequency_penalty,
            {int(token): bias for token, bias in self.logit_bias.items()},
            max(0, self.top_k) if self.top_p else 1,
            self.ignore_eos,
            self.top_logprobs if self.logprobs else None,
        )
