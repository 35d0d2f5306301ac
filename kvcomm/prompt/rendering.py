"""From messages to one text, through the model's chat template, or for a model whose template lacks something."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvcomm.errors import InvalidRequest, first_line
from kvcomm.prompt.messages import Messages

# A reply follows its prompt directly, so that a longer conversation starts with what the model has read and written.
_PLAIN = (
    "{% for message in messages %}{% if not loop.first and message.role != 'assistant' %}{{ '\\n\\n' }}{% endif %}"
    "{{ message.content }}{% endfor %}"
)
_SYSTEM, _USER = ({"role": role, "content": f"kvcomm tries the {role} role"} for role in ("system", "user"))
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "look_up", "description": "A trial.", "parameters": _PARAMETERS}}


class TemplateFeatures(NamedTuple):
    """What a template was found to do with sample messages."""

    parts: bool  # it shows only content that comes as a list of parts, as those of models that see images may
    system: bool
    tools: bool


class Renderer:
    """A renderer of chats as text. It follows the tokenizer, whose template may be set at any time."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._first = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
        self._takes: dict[str, TemplateFeatures] = {}  # by template
        self._told_of_tools = False

    def __call__(
        self, messages: Messages, tools: Sequence[Any] | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        """The chat, with the opening of the assistant's reply after it."""
        self._check_variables(variables)
        takes = self.takes
        try:
            text = self._apply(messages if takes.system else _without_system(messages), takes.parts, tools, variables)
        except Exception as error:  # a chat template is the model's own program, and may raise anything
            raise InvalidRequest(f"the model's chat template refused the messages: {first_line(error)}") from error
        if not text:
            raise InvalidRequest("the model's chat template made an empty prompt of the messages")
        if tools and not takes.tools and not self._told_of_tools:
            self._told_of_tools = True
            warnings.warn("this model's chat template has no place for tools, so it won't see them", stacklevel=2)
        return text

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def lead(self) -> list[int]:
        """The tokens before the text. Written into it, they would change how some tokenizers split its first word."""
        return [] if self.has_template else self._first

    @property
    def takes(self) -> TemplateFeatures:
        if (template := str(self._tokenizer.chat_template)) not in self._takes:
            parts = not self._shows([_USER], False) and self._shows([_USER], True)
            # One that refuses a user's message too has some other fault, and its own error says which.
            system = self._shows([_SYSTEM, _USER], parts) or not self._shows([_USER], parts)
            tools = self._tried([_USER], parts, [_TOOL]) != self._tried([_USER], parts)
            self._takes[template] = TemplateFeatures(parts, system, tools)
        return self._takes[template]

    def _apply(
        self, messages: Messages, parts: bool, tools: Sequence[Any] | None, variables: Mapping[str, Any] | None
    ) -> str:
        text: str = self._tokenizer.apply_chat_template(
            [{**each, "content": [{"type": "text", "text": each["content"]}]} if parts else each for each in messages],
            tools=tools,
            chat_template=None if self.has_template else _PLAIN,
            tokenize=False,
            add_generation_prompt=True,
            **variables or {},
        )
        return text

    def _tried(self, messages: Messages, parts: bool, tools: Sequence[Any] | None = None) -> str:
        try:
            return self._apply(messages, parts, tools, None)
        except Exception:
            return ""

    def _shows(self, messages: Messages, parts: bool) -> bool:
        return messages[0]["content"] in self._tried(messages, parts)

    def _check_variables(self, variables: object) -> None:
        if variables is None:
            return
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise InvalidRequest(f"chat_template_kwargs must be a dict of names and values, got {variables!r:.60}")
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
        if taken := sorted(reserved & variables.keys()):
            raise InvalidRequest(f"chat_template_kwargs is for a template's own variables, and can't set {taken[0]!r}")


def _without_system(messages: Messages) -> Messages:
    """Each system message joins the user's message beside it, or becomes one."""
    joined: list[Mapping[str, Any]] = []
    joins = False  # the last message ends with a system message's text
    for message in messages:
        system = message["role"] == "system"
        if joined and joined[-1]["role"] == "user" and (system or (joins and message["role"] == "user")):
            texts = (joined[-1]["content"], message["content"])
            joined[-1] = {**joined[-1], **message, "role": "user", "content": "\n\n".join(filter(None, texts))}
        else:
            joined.append({**message, "role": "user"} if system else message)
        joins = system
    return joined
