"""Making an agent's call, and showing its reply as it comes."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvcomm import LLMChat
from kvcomm.engine.request import Request
from kvcomm.engine.results import Reply
from kvcomm.engine.stream import Stream
from kvcomm.policies import Policy
from kvcomm_agents.teams.agent import Agent
from kvcomm_agents.terminal import show


@dataclass(frozen=True)
class Speaker:
    llm: LLMChat
    max_new_tokens: int  # for agents that set none
    quiet: bool = False
    salt: str | None = None
    policy: Policy | None = None
    temperature: float = 0
    seed: int = 0

    def __call__(self, agent: Agent, messages: list[dict[str, str]], request: Request) -> Callable[[], Reply]:
        limit = agent.max_new_tokens or self.max_new_tokens
        stream = self.llm.stream(
            messages,
            agent=agent.name,
            request=request,
            salt=self.salt,
            policy=self.policy,
            max_new_tokens=limit,
            temperature=self.temperature,
            seed=zlib.crc32(f"{self.seed} {agent.name}".encode()),  # so that two agents in one role differ
        )
        return partial(self._hear, agent, stream, limit)

    def _hear(self, agent: Agent, stream: Stream, limit: int) -> Reply:
        with stream:
            if not self.quiet:
                show(f"{agent.name}: ", "bold cyan", end="")
                for piece in stream:
                    show(piece, end="")
                cut = {"stop": "", "length": f" [cut at {limit} tokens]", "context": " [cut: the context is full]"}
                show(cut[stream.result.finish_reason] + "\n", "dim")
            return stream.result
