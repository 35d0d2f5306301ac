"""From a team's roles and its graph to agents whose templates read their colleagues."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

from kvcomm_agents.teams.agent import Agent
from kvcomm_agents.teams.topologies import Graph


def staff(roles: Sequence[Agent], size: int, judged: bool) -> list[Agent]:
    """`size` agents. A judge stays last, and the other roles are taken in turn: solver, then solver-2, and so on."""
    peers, judge = (roles[:-1] or roles, roles[-1:]) if judged else (roles, ())
    taken: Counter[str] = Counter()
    agents = []
    for role in (*islice(cycle(peers), size - len(judge)), *judge):
        taken[role.name] += 1
        agents.append(role.changed(name=f"{role.name}-{taken[role.name]}") if taken[role.name] > 1 else role)
    return agents


def wire(agents: Sequence[Agent], graph: Graph, with_history: bool) -> list[Agent]:
    """Each agent reads those that the graph says. With history, it also reads its own earlier replies."""

    def blocks(listener: int) -> Iterator[str]:
        for at, speaker in enumerate(agents):
            if with_history and not speaker.final and (at == listener or (at, listener) in graph.later):
                who = "you" if at == listener else f"the {speaker.name}"
                yield from _blocks(speaker, f"What {who} said earlier:", "history")
        for at, speaker in enumerate(agents):
            if (at, listener) in graph.now:
                yield from _blocks(speaker, speaker.heading or f"The {speaker.name}'s reply:", "current")

    return [agent.reading("\n\n".join(blocks(at))) for at, agent in enumerate(agents)]


def _blocks(speaker: Agent, heading: str, when: str) -> Iterator[str]:
    yield f"{heading}\n{{agent_{speaker.name}_{when}}}"
    if speaker.tool:
        yield f"What the {speaker.tool} tool made of that:\n{{condition_{speaker.name}_{when}}}"
