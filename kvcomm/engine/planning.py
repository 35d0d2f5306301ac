"""From a prompt and its matches to a filled buffer: plan, schedule, prefill."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvcomm.engine.call import Order
from kvcomm.engine.learning import Learning
from kvcomm.engine.schedule import Schedule, schedule
from kvcomm.hf.draft import Draft
from kvcomm.hf.executor import Executor
from kvcomm.hf.sequence import Sequence
from kvcomm.kv.catalog import Matches
from kvcomm.kv.layout import KV
from kvcomm.kv.spare import Loan
from kvcomm.policies.base import Context, Plan
from kvcomm.steps import step


@dataclass(frozen=True, eq=False)
class Served:
    plan: Plan
    schedule: Schedule
    sequence: Sequence
    logits: Tensor  # for the first token
    planner: "Planner | None" = None  # None: another engine prefilled it


@dataclass(frozen=True, eq=False)
class Planner:
    executor: Executor
    learning: Learning
    order: Order
    matches: Matches

    def serve(self, make_plan: Callable[[Context], Plan], room: int, buffer: KV | Loan | None = None) -> Served:
        prompt, sequence = self.order.prompt, self.executor.open(room, self.order.variant, buffer)
        context = Context(
            tokens=prompt.tokens.copy(),
            agent=prompt.agent,
            exact_tokens=self.matches.exact_tokens,
            matches=self.matches.others,
            _parts=prompt.parts,
            _salt=self.order.salt,
            _known=self.learning,
            _draft=Draft(self.executor, sequence, prompt.tokens, self.matches.prefix),
        )
        with step("plan"):
            plan = make_plan(context)
            scheduled = schedule(prompt, self.matches, self.order.policy, plan)
        edges = (edge for edge in (prompt.parts[0].end, prompt.parts[-1].start) if edge > self.matches.exact_tokens)
        with step("pass"):
            logits = self.executor.prefill(sequence, prompt.tokens, scheduled.stored, scheduled.computed, edges)
        return Served(plan, scheduled, sequence, logits, self)
