"""Reuse without correction: KVCOMM (Ye et al., arXiv 2510.12872) with its key rotation alone."""

from dataclasses import dataclass

from kvcomm.cache.assemble import Reuse
from kvcomm.policies.base import Context, Plan, Policy


@dataclass(frozen=True)
class Rotate(Policy):
    """Moves every match to its new position as it is. It needs no warm-up, and strays furthest from the stock model."""

    def plan(self, context: Context) -> Plan:
        return Plan(reuse=[Reuse(match) for match in context.matches])
