"""`kvcomm demo`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

from kvcomm.config import Settings
from kvcomm_agents.commands import options
from kvcomm_agents.teams.agent import Agent
from kvcomm_agents.teams.meeting import Outcome, meet
from kvcomm_agents.teams.team import Team
from kvcomm_agents.terminal import CallTotals, milliseconds, note, show, show_audits, show_table

if TYPE_CHECKING:
    from kvcomm import LLMChat
    from kvcomm.cache.transaction import Request
    from kvcomm.outputs import Reply


class _Recording(Settings):
    report: str
    replies: dict[str, str]

    def replay(self, llm: "LLMChat", team: Team, salt: str) -> Outcome:
        def speak(agent: Agent, messages: list[dict[str, str]], request: "Request", _: object) -> Callable[[], "Reply"]:
            return partial(llm.replay, messages, self.replies[agent.name], agent=agent.name, request=request, salt=salt)

        return meet(team, llm, self.report, speak)


class _Sample(Settings):
    report: str
    earlier: tuple[_Recording, ...]


def demo(model: options.Model = None) -> None:
    """Watch a team read a one-page report under prefix caching, and then with shared KV."""
    from kvcomm import LLMChat
    from kvcomm.backends.hf.loading import silence_transformers
    from kvcomm_agents.switches import without
    from kvcomm_agents.teams.speaking import Speaker

    team, sample = Team.find("review"), _Sample.from_yaml(Path(__file__).parents[1] / "demo.yaml")
    name = model or str(team.model)
    silence_transformers()
    note(f"loading {name}")
    with LLMChat(name, policy="prefix") as exact, LLMChat(name) as shared, without(shared, "lookahead"):
        show(f"{sample.report}\n", "dim")
        show("With prefix caching\n", "bold")
        for agent in team.cast():  # so that both runs start with the system prompts cached
            exact.prefill(agent.template.fill(**team.opening_values("")), salt="prefix")
        before = meet(team, exact, sample.report, Speaker(exact, team.max_new_tokens, salt="prefix"))
        CallTotals(before.replies).show()

        show(f"With {shared.policy}, once it has seen {len(sample.earlier)} other reports\n", "bold")
        started = perf_counter()
        for each in sample.earlier:
            each.replay(shared, team, "shared")
            shared.engine.drain()
        show(f"(replaying and auditing them took {perf_counter() - started:.0f} s)\n", "dim")
        after = meet(team, shared, sample.report, Speaker(shared, team.max_new_tokens, salt="shared"))
        CallTotals(after.replies).show()
        shared.engine.drain()
        show_audits(shared.engine.stats())
    _compare(before.replies, after.replies)


def _compare(before: list["Reply"], after: list["Reply"]) -> None:
    def row(name: str, pairs: list[tuple["Reply", "Reply"]]) -> list[str]:
        slow, fast = (sum(reply.ttft for reply in side) for side in zip(*pairs, strict=True))
        same = all(first.text == second.text for first, second in pairs)
        return [name, milliseconds(slow), milliseconds(fast), f"{slow / fast:.1f}", "yes" if same else "no"]

    pairs = list(zip(before, after, strict=True))
    rows = [*(row(pair[0].report.agent, [pair]) for pair in pairs), row("all", pairs)]
    show_table("Time to first token", ["agent", "prefix caching", "kvcomm", "times faster", "same words"], rows)
