"""Policies as they are typed: a name, and optionally settings, as in learned:max_kl=0.005."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvcomm import ConfigError
from kvcomm.config import fold_keys

if TYPE_CHECKING:
    from kvcomm.policies import Policy


def read_policy(text: str) -> dict[str, Any]:
    """As a mapping for `resolve_policy`."""
    name, *settings = text.split(":")
    if wrong := [setting for setting in settings if "=" not in setting]:
        raise ConfigError(f"write a policy's settings as in learned:max_kl=0.01; got {wrong[0]!r:.60}")
    pairs = (setting.split("=", 1) for setting in settings)
    return fold_keys([("name", name), *((key.replace("-", "_"), value) for key, value in pairs)])


def read_policies(texts: list[str] | None, flags: Mapping[str, Any]) -> dict[str, "Policy"]:
    """By label; all by default. Each flag goes to the policies that have that setting, and don't set it themselves."""
    from kvcomm.policies.registry import POLICIES, resolve_policy, settings_of

    # A comma before a digit is part of a setting, as in critical_layers=3,5.
    typed = {
        each.strip().lower(): read_policy(each) for text in texts or POLICIES for each in re.split(r",(?!\s*\d)", text)
    }
    for flag in flags:
        if not any(flag in settings_of(spec["name"]) for spec in typed.values()):
            raise ConfigError(f"--{flag.replace('_', '-')} is a setting of no policy that is being measured")
    return {
        label: resolve_policy({**{flag: flags[flag] for flag in flags if flag in settings_of(spec["name"])}, **spec})
        for label, spec in typed.items()
    }
