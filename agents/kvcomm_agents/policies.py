"""Policies as they are typed: a name, and optionally settings, as in learned:max_kl=0.005."""

import re
from collections.abc import Mapping
from itertools import product
from typing import TYPE_CHECKING, Any

from kvcomm import ConfigError
from kvcomm.config import fold_keys

if TYPE_CHECKING:
    from kvcomm.policies import Policy


def chosen_policy(configured: Any, name: str | None, flags: Mapping[str, Any]) -> "Policy | None":
    """The file's policy with the flags on top. Naming another policy sets the file's settings aside."""
    from kvcomm.policies.registry import read_policy, resolve_policy

    if configured is None and name is None and not flags:
        return None
    settings = (
        fold_keys(configured.items())
        if isinstance(configured, Mapping)
        else {}
        if configured is None
        else {"name": configured}
    )
    in_file = resolve_policy(settings)
    typed = {} if name is None else read_policy(name)
    if typed and resolve_policy(typed).name != in_file.name:
        settings = {}
    return resolve_policy({**settings, **flags, **typed})


def read_policies(texts: list[str] | None, flags: Mapping[str, Any]) -> dict[str, "Policy"]:
    """By label; all by default. Each flag goes to the policies that have that setting, and don't set it themselves."""
    from kvcomm.policies.registry import POLICIES, read_policy, resolve_policy, settings_of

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


def read_policy_grid(texts: list[str], grid: Mapping[str, list[str]]) -> dict[str, "Policy"]:
    """The same with several values for each flag. A policy is taken with every combination of those that it has."""
    from kvcomm.policies.registry import read_policy, settings_of

    expanded, used = list[str](), set[str]()
    for label in read_policies(texts, {flag: values[0] for flag, values in grid.items() if values}):
        spec = read_policy(label)
        flags = [flag for flag in grid if grid[flag] and flag in settings_of(spec["name"]) and flag not in spec]
        expanded += map(":".join, product([label], *([f"{flag}={each}" for each in grid[flag]] for flag in flags)))
        used.update(flags)
    if unused := grid.keys() - used:
        raise ConfigError(f"--{min(unused).replace('_', '-')} would change no policy")
    return read_policies(expanded, {})
