"""From a prompt and its matches to a filled buffer: plan, schedule, prefill."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvcomm.backends.hf.draft import PrefillWorkspace
from kvcomm.backends.hf.executor import Executor
from kvcomm.backends.hf.sequence import Sequence
from kvcomm.cache.index import Matches
from kvcomm.cache.layout import KV
from kvcomm.cache.pool import Allocation
from kvcomm.engine.call import RequestParams
from kvcomm.engine.learning import Learning
from kvcomm.engine.schedule import PrefillPlan, schedule
from kvcomm.policies.base import Context, Plan
from kvcomm.steps import step


@dataclass(frozen=True, eq=False)
class Served:
    plan: Plan
    schedule: PrefillPlan
    sequence: Sequence
    logits: Tensor  # for the first token
    planner: "Planner | None" = None  # None: another engine prefilled it


@dataclass(frozen=True, eq=False)
class Planner:
    executor: Executor
    learning: Learning
    order: RequestParams
    matches: Matches

    def serve(self, make_plan: Callable[[Context], Plan], room: int, buffer: KV | Allocation | None = None) -> Served:
        prompt, sequence = self.order.prompt, self.executor.open(room, self.order.variant, buffer)
        context = Context(
            tokens=prompt.tokens.copy(),
            agent=prompt.agent,
            exact_tokens=self.matches.exact_tokens,
            matches=self.matches.others,
            _parts=prompt.parts,
            _salt=self.order.salt,
            _known=self.learning,
            _draft=PrefillWorkspace(self.executor, sequence, prompt.tokens, self.matches.prefix),
        )
        with step("plan"):
            plan = make_plan(context)
            scheduled = schedule(prompt, self.matches, self.order.policy, plan)
        edges = (edge for edge in (prompt.parts[0].end, prompt.parts[-1].start) if edge > self.matches.exact_tokens)
        with step("pass"):
            logits = self.executor.prefill(sequence, prompt.tokens, scheduled.stored, scheduled.computed, edges)
        return Served(plan, scheduled, sequence, logits, self)
