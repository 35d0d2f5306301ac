"""No reuse: the reference that other policies are measured against."""

from dataclasses import dataclass

from kvcomm.reuse.interface import Context, Plan, Policy


@dataclass(frozen=True)
class Dense(Policy):
    """Computes every token, as the stock model does."""

    moves_kv = False
    reads_store = False

    def plan(self, context: Context) -> Plan:
        return Plan(exact_tokens=0, reason="the dense policy computes everything")
