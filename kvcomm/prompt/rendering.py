"""From messages to one text, through the model's chat template, or for a model whose template lacks something."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from kvcomm.errors import InvalidRequest, first_line
from kvcomm.prompt.messages import Messages

# A reply follows its prompt directly, so that a longer conversation starts with what the model has read and written.
_PLAIN = (
    "{% for message in messages %}{% if not loop.first and message.role != 'assistant' %}{{ '\\n\\n' }}{% endif %}"
    "{{ message.content }}{% endfor %}"
)
_SAMPLE = "kvcomm tries a system message"


class Renderer:
    """It follows the tokenizer, whose template may be set at any time."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        starts = tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._plain = "{{ bos_token }}" * starts + _PLAIN
        self._system_roles: dict[str, bool] = {}  # by template
        self._told_of_tools = False

    def __call__(
        self, messages: Messages, tools: Sequence[Any] | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        """The chat, with the opening of the assistant's reply after it."""
        self._check_variables(variables)
        try:
            text = self._apply(messages if self.has_system_role else _without_system(messages), tools, variables)
        except Exception as error:  # a chat template is the model's own program, and may raise anything
            raise InvalidRequest(f"the model's chat template refused the messages: {first_line(error)}") from error
        if not text:
            raise InvalidRequest("the model's chat template made an empty prompt of the messages")
        if tools and not self._told_of_tools and not self.takes_tools:
            self._told_of_tools = True
            warnings.warn("this model's chat template has no place for tools, so it won't see them", stacklevel=2)
        return text

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def has_system_role(self) -> bool:
        if (template := str(self._tokenizer.chat_template)) not in self._system_roles:
            system, user = {"role": "system", "content": _SAMPLE}, {"role": "user", "content": "Hello."}
            # One that refuses a user's message too has some other fault, and its own error says which.
            self._system_roles[template] = _SAMPLE in self._tried([system, user]) or not self._tried([user])
        return self._system_roles[template]

    @property
    def takes_tools(self) -> bool:
        return "tools" in str(self._tokenizer.chat_template)

    def _apply(self, messages: Messages, tools: Sequence[Any] | None, variables: Mapping[str, Any] | None) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=None if self.has_template else self._plain,
            tokenize=False,
            add_generation_prompt=True,
            **variables or {},
        )
        return text

    def _tried(self, messages: Messages) -> str:
        try:
            return self._apply(messages, None, None)
        except Exception:
            return ""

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
