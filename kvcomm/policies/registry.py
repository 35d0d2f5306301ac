"""Policies by name."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from pydantic import TypeAdapter

from kvcomm.config import fold_keys
from kvcomm.errors import ConfigError
from kvcomm.policies.anchor import Anchor
from kvcomm.policies.base import Policy
from kvcomm.policies.cacheblend import CacheBlend
from kvcomm.policies.dense import Dense
from kvcomm.policies.epic import Epic
from kvcomm.policies.learned import Learned
from kvcomm.policies.prefix import Prefix
from kvcomm.policies.qcfuse import QCFuse
from kvcomm.policies.rotate import Rotate

POLICIES: dict[str, Any] = {
    policy.__name__.lower(): policy for policy in (Dense, Prefix, Rotate, Anchor, Learned, CacheBlend, Epic, QCFuse)
}
DEFAULT = "learned"

PolicySpec = Policy | str | Mapping[str, Any]


def settings_of(name: object) -> list[str]:
    """The settings that the policy called `name` takes."""
    return [field.name for field in fields(_named(name))]


def read_policy(text: str) -> dict[str, Any]:
    """From text such as learned:max_kl=0.005, to a mapping for `resolve_policy`."""
    name, *settings = text.split(":")
    if wrong := [setting for setting in settings if "=" not in setting]:
        raise ConfigError(f"write a policy's settings as in learned:max_kl=0.01; got {wrong[0]!r:.60}")
    pairs = (setting.split("=", 1) for setting in settings)
    return fold_keys([("name", name), *((key.replace("-", "_"), value) for key, value in pairs)])


def spec_of(policy: Policy) -> dict[str, Any]:
    """One of ours as a mapping for `resolve_policy`."""
    return {"name": policy.name, **(asdict(policy) if is_dataclass(policy) else {})}


def resolve_policy(spec: PolicySpec) -> Policy:
    """From an object, a name, or a mapping such as {"name": "anchor", "threshold": 0.5}.

    A mapping without a name is the policy that has its settings.
    """
    if isinstance(spec, Policy):
        return spec
    settings = fold_keys(spec.items()) if isinstance(spec, Mapping) else {"name": spec}
    name = settings.pop("name") if "name" in settings else _implied_by(settings)
    known: dict[str, Any] = {field.name: field.type for field in fields(_named(name))}
    for key, value in settings.items():
        if key not in known:
            raise ConfigError(f"the {name} policy has no setting {key!r}; it has {', '.join(known) or 'none'}")
        if isinstance(value, str):  # YAML reads "0.5" in quotes, and even 1e-2, as text
            with suppress(ValueError):  # the policy's own check then names it
                settings[key] = TypeAdapter(known[key]).validate_python(value)
    policy: Policy = _named(name)(**settings)
    return policy


def _implied_by(settings: Mapping[str, Any]) -> str:
    having = [name for name in POLICIES if set(settings) <= set(settings_of(name))]
    if DEFAULT in having:
        return DEFAULT
    if len(having) == 1:
        return having[0]
    cause = f"could be for {' or '.join(having)}" if having else "aren't those of any one policy"
    raise ConfigError(f"the settings {', '.join(map(repr, settings))} {cause}; name the policy")


def _named(name: object) -> Any:
    if not isinstance(name, str) or name.strip().lower() not in POLICIES:
        raise ConfigError(f"unknown policy {name!r:.60}; choose from {', '.join(POLICIES)}")
    return POLICIES[name.strip().lower()]
