"""CacheBlend (Yao et al., arXiv 2405.16444): tokens whose KV deviates most in an early layer also do in later ones."""

from dataclasses import dataclass

from kvcomm.cache.assemble import Reuse
from kvcomm.cache.segment import positions_of
from kvcomm.policies.base import Context, Plan, Policy
from kvcomm.policies.checks import check_share
from kvcomm.policies.selection import highest, share_of


@dataclass(frozen=True)
class CacheBlend(Policy):
    """Runs the prompt through the first layer, and recomputes the `ratio` of tokens whose KV then differs most."""

    ratio: float = 0.15

    def __post_init__(self) -> None:
        check_share("ratio", self.ratio)

    def plan(self, context: Context) -> Plan:
        reuse, stored = [Reuse(match) for match in context._texts], positions_of(context._texts)
        count = share_of(len(stored), self.ratio)
        if count in (0, len(stored)):
            return Plan(reuse=reuse, recompute=stored[:count].tolist())
        deviation = context._draft.deviation(reuse, stored, layer=min(1, len(context._layout.layers) - 1))
        return Plan(reuse=reuse, recompute=highest(stored, deviation, count))
