"""Time to first token for each policy, beside stock transformers and the floor."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from kvcomm import ConfigError, LLMChat
from kvcomm.chat import CallOptions
from kvcomm.engine.results import Prefill, Reply
from kvcomm.hf.divergence import KL_TOKENS
from kvcomm.policies import Anchor, Context, Learned, Plan, Policy, Prefix
from kvcomm_agents.bench.reference import Reference
from kvcomm_agents.bench.scoring import Score, replay_along
from kvcomm_agents.bench.stock import check_comparable, run_stock
from kvcomm_agents.bench.workload import Turn, Workload

FLOOR_TOKENS = 16
_MOST_ANCHOR_SEEDS = 5


def seed_requests(policy: Policy, warm_up: int) -> int:
    """The most requests that a policy gets before it is measured."""
    if isinstance(policy, Learned):
        return warm_up
    return _MOST_ANCHOR_SEEDS if isinstance(policy, Anchor) else int(policy.moves_kv)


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
    score: Score | None = None

    @classmethod
    def of(cls, result: Reply | Prefill, score: Score | None = None) -> "Sample":
        report = result.report
        counts = report.exact_tokens, report.reused_tokens, report.computed_tokens
        return cls(result.ttft, result.deferred, *counts, score)


@dataclass
class Measurements:
    samples: dict[str, dict[str, list[Sample]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    """By method, then agent: one for each request."""
    seed_requests: dict[str, int] = field(default_factory=dict)
    seconds_per_token: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    audit_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By method: audits and learning, over the measured requests."""
    peak_engine_bytes: int = 0


class SpeedBench:
    """Each policy has a salt of its own, so all read the same texts and none gains from another's work.

    The methods take turns call by call, so that a machine whose speed drifts treats them alike.
    """

    def __init__(self, llm: LLMChat, policies: Mapping[str, Policy], progress: Callable[[str], None], kl: bool) -> None:
        check_comparable(llm)
        self._llm, self._progress, self._kl = llm, progress, kl
        self._policies = {"prefix": Prefix(), **policies}
        self._found = Measurements()
        self._audit_seconds = 0.0  # the engine's, when it was last read

    def run(self, workload: Workload, warm_up: int, decode_tokens: int) -> Measurements:
        self._progress("caching the system prompts")
        run_stock(self._llm, workload.empty[0].messages)
        for name, policy in self._policies.items():
            self._warm(name, workload.empty)
            self._seed(name, workload.seeds[: seed_requests(policy, warm_up)])
        self._audit_seconds = self._llm.engine.stats()["audit_seconds"]
        for number, turns in enumerate(workload.measured, 1):
            self._progress(f"measuring request {number} of {len(workload.measured)}")
            for name in self._policies:  # the methods share a budget, and one may have evicted another's system prompts
                self._warm(name, workload.empty)
            self._measure(turns)
            self._measure_decoding(turns[0], decode_tokens)
        return self._found

    def _seed(self, name: str, requests: list[list[Turn]]) -> None:
        """Anchors are seeded only until a request reuses in every call after the first."""
        gated = isinstance(self._policies[name], Anchor)
        for number, turns in enumerate(requests, 1):
            self._progress(f"seeding {name}: request {number}")
            self._found.seed_requests[name] = number
            if all(sample.reused_tokens for sample in self._warm(name, turns)[1:]) and gated:
                return
        if gated:
            self._progress(
                f"{name} still computes some calls whole: its gate is shut (--threshold), or --memory is short"
            )

    def _warm(self, name: str, turns: list[Turn]) -> list[Sample]:
        with self._llm.request(name):
            samples = [self._call(name, turn) for turn in turns]
        self._llm.engine.drain()
        return samples

    def _measure(self, turns: list[Turn]) -> None:
        llm, samples = self._llm, self._found.samples
        with ExitStack() as requests:
            for name in self._policies:
                requests.callback(self._count_audits, name)
                requests.enter_context(llm.request(name))
            for turn in turns:
                scored = self._kl and turn is not turns[0] and any(each.moves_kv for each in self._policies.values())
                (ttft, *_), reference = run_stock(llm, turn.messages, KL_TOKENS if scored else 1)
                tokens = len(llm._codec.encode_chat(turn.messages).tokens)
                samples["stock"][turn.agent].append(Sample(ttft, 0, 0, 0, tokens))
                for name, policy in self._policies.items():
                    samples[name][turn.agent].append(
                        self._call(name, turn, reference if scored and policy.moves_kv else None)
                    )
                floor = llm.prefill(turn.messages, agent=turn.agent, request="prefix", salt="prefix", policy=Floor())
                if floor.report.computed_tokens > FLOOR_TOKENS:
                    raise ConfigError("the engine's budget can't hold the prompts being measured; raise --memory")
                samples["floor"][turn.agent].append(Sample.of(floor))

    def _count_audits(self, name: str) -> None:
        """Run the audits of a request that has just committed. Nothing else is being timed meanwhile."""
        self._llm.engine.drain()
        before, self._audit_seconds = self._audit_seconds, self._llm.engine.stats()["audit_seconds"]
        self._found.audit_seconds[name] += self._audit_seconds - before

    def _call(self, name: str, turn: Turn, reference: Reference | None = None) -> Sample:
        options = CallOptions(agent=turn.agent, request=name, salt=name, policy=self._policies[name])
        if reference:
            reply, logits = replay_along(self._llm, turn.messages, turn.reply, reference.reply, **options)
            sample = Sample.of(reply, Score.of(reference, logits))
        else:
            sample = Sample.of(self._llm.replay(turn.messages, turn.reply, **options))
        self._found.peak_engine_bytes = max(self._found.peak_engine_bytes, self._llm.engine.stats()["bytes"])
        return sample

    def _measure_decoding(self, turn: Turn, tokens: int) -> None:
        if tokens < 2:
            return
        times, _ = run_stock(self._llm, turn.messages, tokens)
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
