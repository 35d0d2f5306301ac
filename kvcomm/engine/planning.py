"""From a prompt and its matches to a filled buffer: plan, schedule, prefill."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvcomm.engine.learning import Learning
from kvcomm.engine.schedule import Schedule, schedule
from kvcomm.hf.draft import Draft
from kvcomm.hf.executor import Executor, Sequence
from kvcomm.kv.catalog import Matches
from kvcomm.policies.base import Context, Plan, Policy
from kvcomm.prompt.tokens import Prompt


@dataclass(frozen=True, eq=False)
class Served:
    plan: Plan
    schedule: Schedule
    sequence: Sequence
    logits: Tensor  # for the first token


@dataclass(frozen=True, eq=False)
class Planner:
    executor: Executor
    learning: Learning
    prompt: Prompt
    salt: str
    matches: Matches
    policy: Policy

    def serve(self, make_plan: Callable[[Context], Plan], room: int) -> Served:
        prompt, sequence = self.prompt, self.executor.open(room)
        context = Context(
            tokens=prompt.tokens.copy(),
            agent=prompt.agent,
            exact_tokens=self.matches.exact_tokens,
            matches=self.matches.others,
            _parts=prompt.parts,
            _salt=self.salt,
            _known=self.learning,
            _draft=Draft(self.executor, sequence, prompt.tokens, self.matches.prefix),
        )
        plan = make_plan(context)
        scheduled = schedule(prompt, self.matches, self.policy, plan)
        logits = self.executor.prefill(sequence, prompt.tokens, scheduled.stored, scheduled.computed)
        return Served(plan, scheduled, sequence, logits)
