"""A team: a graph of agents, whose edges are the placeholders in their templates."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pydantic

from kvcomm import ConfigError, KVCommConfig
from kvcomm.config import Settings
from kvcomm.errors import named_in_errors
from kvcomm_agents.agent import Agent

if TYPE_CHECKING:
    from kvcomm import LLMChat
    from kvcomm.engine.request import Request
    from kvcomm.engine.results import Reply

Speak = Callable[[Agent, list[dict[str, str]], "Request"], "Reply"]
"""Makes an agent's call, given its messages."""


@dataclass(frozen=True)
class Outcome:
    answer: str
    replies: list["Reply"]  # in order of calling


class Team(Settings):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    agents: tuple[Agent, ...]
    answer: str | None = None  # the agent whose last reply is the team's answer; by default, the last to run
    rounds: pydantic.PositiveInt = 1
    model: str | None = None
    max_new_tokens: pydantic.PositiveInt = 256
    policy: Any = None
    engine: KVCommConfig | None = None

    @classmethod
    def find(cls, config: str) -> Self:
        """Read a YAML file, or a shipped team by name."""
        shipped = {path.stem: path for path in _shipped_folder().glob("*.yaml")}
        if Path(config).is_file():
            return cls.from_yaml(config)
        if config.lower() in shipped:
            return cls.from_yaml(shipped[config.lower()])
        raise ConfigError(f"{config!r} is neither a file nor a shipped team ({', '.join(sorted(shipped))})")

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        names = Counter(agent.name for agent in self.agents)
        if not names:
            raise ConfigError("a team needs at least one agent")
        name, count = names.most_common(1)[0]
        if count > 1:
            raise ConfigError(f"{count} agents are named {name!r}")
        placeholders = [each for agent in self.agents for each in agent.placeholders]
        for where, named in [("answer", self.answer), *((f"{{{each.name}}}", each.agent) for each in placeholders)]:
            if named is not None and named not in names:
                raise ConfigError(f"{where} names the unknown agent {named!r}; the agents are {', '.join(names)}")
        self.order()
        for each in placeholders:
            if each.history and self.rounds == 1:
                raise ConfigError(f"{{{each.name}}} is always empty in a team of one round; set `rounds`")
        if not any(each.name == "user_question" for each in placeholders):
            raise ConfigError("no agent reads {user_question}")
        return self

    def order(self) -> list[Agent]:
        """The agents as they are listed, except that each comes after those it waits for."""
        graph = TopologicalSorter({agent.name: agent.waits_for for agent in self.agents})
        try:
            graph.prepare()
        except CycleError as error:
            raise ConfigError(f"the team has a cycle: {' -> '.join(error.args[1])}") from None
        ordered: list[Agent] = []
        ready: set[str] = set()
        while graph.is_active():
            ready.update(graph.get_ready())
            ordered.append(next(agent for agent in self.agents if agent.name in ready))
            ready.remove(ordered[-1].name)
            graph.done(ordered[-1].name)
        return ordered

    def run(self, llm: "LLMChat", question: str, speak: Speak) -> Outcome:
        """Take one question through the team, as one request."""
        order, replies = self.order(), []
        values = self.opening_values(question)
        with llm.request() as request:
            for _ in range(self.rounds):
                for agent in order:
                    with named_in_errors(f"agent {agent.name}"):
                        replies.append(speak(agent, agent.template.fill(**values), request))
                    values[f"agent_{agent.name}_current"] = replies[-1].text
                for agent in order:
                    history, current = f"agent_{agent.name}_history", f"agent_{agent.name}_current"
                    values[history] = "\n\n".join(filter(None, (values[history], values[current])))
        return Outcome(values[f"agent_{self.answer or order[-1].name}_current"], replies)

    def opening_values(self, question: str) -> dict[str, str]:
        """Every placeholder's value before any agent has replied."""
        replies = {f"agent_{agent.name}_{when}": "" for agent in self.agents for when in ("current", "history")}
        return {"user_question": question, **replies}


def _shipped_folder() -> Path:
    """A wheel carries configs/ inside this package. In a checkout it is at the top."""
    package = Path(__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
