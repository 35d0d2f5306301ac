"""An agent: a name and a template."""

import re
from functools import cached_property
from typing import Any, Self

import pydantic

from kvcomm import ConfigError, Template
from kvcomm.config import Settings
from kvcomm.prompt.template import Placeholder


class Agent(Settings):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    name: str
    system: str | None = None
    user: str = "{user_question}"
    max_new_tokens: pydantic.PositiveInt | None = None

    @pydantic.field_validator("user", "system", mode="before")
    @classmethod
    def _explain_bare_braces(cls, text: Any) -> Any:
        if isinstance(text, dict):
            raise ConfigError('YAML reads a text that starts with "{" as a mapping; put it in quotes')
        return text

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if not re.fullmatch(r"[\w-]+", self.name):
            raise ConfigError(f"the name {self.name!r} must be letters, digits, _ and -, to fit in a placeholder")
        for placeholder in self.placeholders:
            if placeholder.condition:
                raise ConfigError(f"{{{placeholder.name}}} is for a tool's result, and a team has no tools")
        return self

    @cached_property
    def template(self) -> Template:
        return Template(system=self.system, user=self.user)

    @property
    def placeholders(self) -> list[Placeholder]:
        return [Placeholder.parse(name) for name in self.template.placeholders]

    @property
    def waits_for(self) -> list[str]:
        """The agents whose reply in the same round it reads."""
        return [each.agent for each in self.placeholders if each.agent and not each.history]
