"""Making an agent's call, and showing its reply as it comes."""

from dataclasses import dataclass

from kvcomm import LLMChat
from kvcomm.engine.request import Request
from kvcomm.engine.results import Reply
from kvcomm_agents.agent import Agent
from kvcomm_agents.terminal import show


@dataclass(frozen=True)
class Speaker:
    llm: LLMChat
    max_new_tokens: int  # for agents that set none
    quiet: bool = False
    salt: str | None = None

    def __call__(self, agent: Agent, messages: list[dict[str, str]], request: Request) -> Reply:
        limit = agent.max_new_tokens or self.max_new_tokens
        with self.llm.stream(
            messages, agent=agent.name, request=request, salt=self.salt, max_new_tokens=limit
        ) as stream:
            if not self.quiet:
                show(f"{agent.name}: ", "bold cyan", end="")
                for piece in stream:
                    show(piece, end="")
                cut = {"stop": "", "length": f" [cut at {limit} tokens]", "context": " [cut: the context is full]"}
                show(cut[stream.result.finish_reason] + "\n", "dim")
            return stream.result
