"""Prefix caching, as in RadixAttention (Zheng et al., arXiv 2312.07104)."""

from dataclasses import dataclass

from kvcomm.reuse.interface import Context, Plan, Policy


@dataclass(frozen=True)
class Prefix(Policy):
    """Takes the longest exact prefix and computes the rest. Replies are the stock model's."""

    moves_kv = False
    looks_ahead = True

    def plan(self, context: Context) -> Plan:
        return Plan(reason="the prefix policy takes only exact prefixes")
