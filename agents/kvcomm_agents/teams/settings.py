"""What the settings of a team and of an agent have in common."""

from typing import Any, Self

import pydantic

from kvcomm import ConfigError
from kvcomm.config import Settings


def one_of(value: Any, choices: Any, what: str) -> Any:
    """A name in any letter case, or None."""
    name = value if value is None else str(value).strip().lower()
    if name is not None and name not in choices:
        raise ConfigError(f"unknown {what} {value!r:.60}; choose from {', '.join(choices)}")
    return name


class Changeable(Settings):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    def changed(self, **settings: Any) -> Self:
        """A copy that is checked like the original, and keeps nothing that was worked out from it."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | settings)
