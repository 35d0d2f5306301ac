"""Time to first token for each policy, beside stock transformers and the floor."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from kvcomm import ConfigError, LLMChat
from kvcomm.engine.results import Prefill, Reply
from kvcomm.policies import Context, Plan, Policy, Prefix
from kvcomm_agents.bench.stock import time_stock
from kvcomm_agents.bench.workload import Turn, Workload

FLOOR_TOKENS = 16


@dataclass(frozen=True)
class Floor(Policy):
    """On a prompt that is all cached, computes only the end: the least that any method must do."""

    moves_kv = False

    def plan(self, context: Context) -> Plan:
        return Plan(exact_tokens=max(0, min(context.exact_tokens, len(context.tokens) - FLOOR_TOKENS)))


@dataclass(frozen=True)
class Sample:
    ttft: float
    deferred: float
    exact_tokens: int
    reused_tokens: int
    computed_tokens: int

    @classmethod
    def of(cls, result: Reply | Prefill) -> "Sample":
        report = result.report
        return cls(result.ttft, result.deferred, report.exact_tokens, report.reused_tokens, report.computed_tokens)


@dataclass
class Measurements:
    samples: dict[str, dict[str, list[Sample]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    """By method, then agent: one for each request."""
    seed_requests: dict[str, int] = field(default_factory=dict)
    seconds_per_token: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    peak_engine_bytes: int = 0


class SpeedBench:
    """Each policy has a salt of its own, so all read the same texts and none gains from another's work.

    The methods take turns call by call, so that a machine whose speed drifts treats them alike.
    """

    def __init__(self, llm: LLMChat, policies: list[Policy], progress: Callable[[str], None]) -> None:
        self._llm, self._progress = llm, progress
        self._policies = {policy.name: policy for policy in (Prefix(), *policies)}
        self._found = Measurements()

    def run(self, workload: Workload, decode_tokens: int) -> Measurements:
        self._progress("caching the system prompts")
        time_stock(self._llm.model, self._llm.tokenizer, workload.empty[0].messages)
        for name, policy in self._policies.items():
            self._warm(name, workload.empty)
            if policy.moves_kv:
                self._seed(name, workload.seeds)
        for number, turns in enumerate(workload.measured, 1):
            self._progress(f"measuring request {number} of {len(workload.measured)}")
            for name in self._policies:  # the methods share a budget, and one may have evicted another's system prompts
                self._warm(name, workload.empty)
            self._measure(turns)
            self._measure_decoding(turns[0], decode_tokens)
        return self._found

    def _seed(self, name: str, requests: list[list[Turn]]) -> None:
        """Run requests until one reuses in every call after the first."""
        for number, turns in enumerate(requests, 1):
            self._progress(f"seeding {name}: request {number}")
            self._found.seed_requests[name] = number
            if all(sample.reused_tokens for sample in self._warm(name, turns)[1:]):
                return
        self._progress(f"{name} still computes some calls whole: its gate is shut (--threshold), or --memory is short")

    def _warm(self, name: str, turns: list[Turn]) -> list[Sample]:
        with self._llm.request(name):
            return [self._call(name, turn) for turn in turns]

    def _measure(self, turns: list[Turn]) -> None:
        llm, samples = self._llm, self._found.samples
        with ExitStack() as requests:
            for name in self._policies:
                requests.enter_context(llm.request(name))
            for turn in turns:
                ttft = time_stock(llm.model, llm.tokenizer, turn.messages)[0]
                tokens = len(llm.tokenizer.apply_chat_template(turn.messages, add_generation_prompt=True)["input_ids"])
                samples["stock"][turn.agent].append(Sample(ttft, 0, 0, 0, tokens))
                for name in self._policies:
                    samples[name][turn.agent].append(self._call(name, turn))
                floor = llm.prefill(turn.messages, agent=turn.agent, request="prefix", salt="prefix", policy=Floor())
                if floor.report.computed_tokens > FLOOR_TOKENS:
                    raise ConfigError("the engine's budget can't hold the prompts being measured; raise --memory")
                samples["floor"][turn.agent].append(Sample.of(floor))

    def _call(self, name: str, turn: Turn) -> Sample:
        policy = self._policies[name]
        reply = self._llm.replay(turn.messages, turn.reply, agent=turn.agent, request=name, salt=name, policy=policy)
        self._found.peak_engine_bytes = max(self._found.peak_engine_bytes, self._llm.engine.stats()["bytes"])
        return Sample.of(reply)

    def _measure_decoding(self, turn: Turn, tokens: int) -> None:
        if tokens < 2:
            return
        times = time_stock(self._llm.model, self._llm.tokenizer, turn.messages, tokens)
        reply = self._llm.generate(
            turn.messages, agent=turn.agent, salt="prefix", policy="prefix", max_new_tokens=tokens
        )
        steps = {
            "stock": (times[-1] - times[0], len(times) - 1),
            "kvcomm": (reply.elapsed - reply.ttft, len(reply.token_ids) - 1),
        }
        if all(count for _, count in steps.values()):
            for name, (seconds, count) in steps.items():
                self._found.seconds_per_token[name].append(seconds / count)
