"""Reuse without correction: KVCOMM (Ye et al., arXiv 2510.12872) with its key rotation alone."""

from dataclasses import dataclass

from kvcomm.reuse.interface import Context, Plan, Policy, Reuse


@dataclass(frozen=True)
class Rotate(Policy):
    """Moves every match to its new position as it is. It needs no warm-up, and strays furthest from the stock model."""

    def plan(self, context: Context) -> Plan:
        return Plan(reuse=[Reuse(match) for match in context.matches])
