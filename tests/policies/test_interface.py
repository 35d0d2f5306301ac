"""What any policy can do with the public interface: base KV, probes, state, audits, and an entry point."""

import ast
import pickle
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from kvcomm import ConfigError, policies
from kvcomm.cache.index import Fidelity, IndexEntry
from kvcomm.engine.sequence import Sequence
from kvcomm.policies import Audit, CacheBlend, Packed, Plan, Policy, Reuse, Route, State, Update, registry
from kvcomm.reuse import state
from tests.support import chat, error, logit_error, measured_kl, stock_ids, stock_pass, text, tiny_model

A = text("A", 100)
ALL = Route("", "", "")


@dataclass
class Own(Policy):
    make: object

    def plan(self, context):
        return self.make(context)


@dataclass(frozen=True)
class Counts(State):
    kind = "test counts"

    calls: int = 0
    ballast: int = 0

    @property
    def nbytes(self):
        return 100 + self.ballast

    def pack(self):
        return Packed({"calls": self.calls}, {"ballast": torch.zeros(self.ballast, dtype=torch.uint8)})

    @classmethod
    def unpack(cls, packed, devices):
        return cls(packed.fields["calls"], len(packed.tensors["ballast"]))

    def merge(self, other, related):
        return Counts(self.calls + other.calls, self.ballast)


class Counting(Policy):
    """Counts its calls, for each agent or for all."""

    def __init__(self, ballast=0, by_agent=False):
        self.ballast, self.by_agent, self.seen = ballast, by_agent, []

    def plan(self, context):
        route = Route("", context.agent, "") if self.by_agent else ALL
        self.seen.append(context.state(Counts, route).calls)
        return Plan(updates=[Update(Counts, route, lambda old: Counts(old.calls + 1, self.ballast))])


def count_of(llm, **options):
    llm.prefill(chat(0, "bam"), policy=(counting := Counting()), request=(request := llm.request()), **options)
    llm.engine.discard_request(request)
    return counting.seen[0]


def test_our_own_policies_import_only_what_is_public():
    folder, imported = Path(policies.__file__).parent, set()
    for file in set(folder.rglob("*.py")) - {folder / "__init__.py", folder / "registry.py"}:
        for node in ast.walk(ast.parse(file.read_text())):
            if (
                isinstance(node, ast.ImportFrom)
                and node.module.startswith("kvcomm")
                and ".policies." not in node.module
            ):
                imported.update(alias.name for alias in node.names)
    assert imported - {*policies.__all__} == {"ConfigError", "Tokens"}  # the second is NumPy's array of int64


def test_base_kv_is_the_producers_and_the_truth_is_the_readers_both_without_position(llm):
    seen = {}

    def plan(context):
        [match] = context.matches
        seen["base"], seen["match"] = context.base_kv(match), match
        return Plan(learn=lambda truth: seen.update(true=[truth.narrow(match.start, match.end).layer(2)]) or ())

    llm.prefill(chat(1, "bam dam", A))
    llm.prefill(chat(2, A), policy=Own(plan))
    first = llm.tokenizer.encode(A)[0]
    for found, messages in ((seen["base"].layer(2), chat(1, "bam dam", A)), (seen["true"][0], chat(2, A))):
        ids, cache = stock_ids(llm.tokenizer, messages), DynamicCache()
        at = ids[0].tolist().index(first, 25)
        stock_pass(llm.model, ids, cache, start=-at)  # so that the text's first token has no rotation
        assert error(found[0][:, :, 0], cache.layers[2].keys[:, :, at]) < 1e-4
        assert error(found[1], cache.layers[2].values[:, :, at : at + 100]) < 1e-4
    assert (len(seen["base"]), seen["base"].layers, seen["match"].origin, seen["match"].salience) == (
        100,
        3,
        "prompt",
        None,
    )


@torch.no_grad()
def test_a_probe_in_several_chunks_gives_the_stock_models_attention(make_llm):
    llm, found = make_llm(tiny_model(attention="eager")), []

    def plan(context):
        found.append(context.probe_attention([], np.arange(len(context.tokens)), [0, 2], queries=500))
        return Plan()

    ids = llm.prefill(chat(1, text(1, 900)), policy=Own(plan)).input_ids
    attention = torch.cat(llm.model(ids, output_attentions=True).attentions)[[0, 2], :, -500:]
    assert error(found[0], attention.mean(2).unflatten(1, (2, 2)).mean(2)) < 1e-5


@pytest.mark.parametrize(
    ("probe", "cause"),
    [
        (lambda context: context.probe_kv([], np.array([50, 60]), 1), "every token between"),
        (lambda context: context.probe_kv([], np.array([40, 30]), 1), "must ascend"),
        (lambda context: context.probe_kv([], np.arange(10**4), 1), "must ascend"),
        (lambda context: context.probe_kv([], np.arange(context.exact_tokens, 50), 3), "one of the model's layers"),
        (lambda context: context.probe_attention([], np.arange(context.exact_tokens, 50), [1], 51), "queries must"),
        (lambda context: context.base_kv("text"), "one of context.matches"),
        (lambda context: Plan(updates=[Counts()]), "must each be an Update"),
    ],
)
def test_a_wrong_use_is_refused_by_name(llm, probe, cause):
    llm.prefill(chat(1, A))
    with pytest.raises(ConfigError, match=cause):
        llm.prefill(chat(2, A), policy=Own(probe))
    assert logit_error(llm, chat(2, A), policy="prefix") < 1e-4


def test_a_context_that_is_kept_cannot_write_to_a_buffer_that_another_call_has(llm):
    kept = []
    llm.prefill(chat(1, A), policy=Own(lambda context: kept.append(context) or Plan()))
    with pytest.raises(ConfigError, match="until `plan` returns"):
        kept[0].assemble([])


class Wrapper(Policy):
    def __init__(self):
        self.inside, self.most = 0, 0

    def plan(self, context):
        self.inside += 1
        self.most = max(self.most, self.inside)
        try:
            return CacheBlend().plan(context)
        finally:
            self.inside -= 1


def test_a_policy_with_attributes_plans_one_call_at_a_time_though_it_probes_and_a_call_is_cancelled(llm):
    llm.prefill(chat(0, long := text("long", 1500)))
    policy, begun, going = Wrapper(), threading.Event(), threading.Event()
    llm.model.register_forward_pre_hook(lambda *_: (begun.set(), going.wait(60), None)[-1])
    streams = [llm.stream(chat(1, long), policy=policy, max_new_tokens=2)]
    assert begun.wait(60)
    streams += [llm.stream(chat(seed, long), policy=policy, max_new_tokens=2) for seed in (2, 3)]
    streams[0].close()
    going.set()
    assert [stream.result.report.reused_tokens for stream in streams[1:]] == [1275, 1275]
    assert (policy.most, policy.inside) == (1, 0)


def test_state_is_staged_until_the_commit_and_never_crosses_salts(llm):
    for uid in ("one", "two", "dropped"):
        llm.prefill(chat(1, A), policy=Counting(), request=uid)
    assert count_of(llm) == 0
    for uid in ("one", "two"):
        llm.engine.finalize_request(uid)
    llm.engine.discard_request("dropped")
    assert (count_of(llm), count_of(llm, salt="other"), llm.engine.stats()["learned_bytes"]) == (2, 0, 100)
    seen = []
    llm.prefill(chat(1, A), salt="other", policy=Own(lambda context: seen.append(context.state(Counts, ALL)) or Plan()))
    assert seen == [Counts()]


def test_an_update_that_fails_costs_only_itself(llm):
    updates = [Update(Counts, ALL, lambda _: 1 / 0), Update(Counts, ALL, lambda old: Counts(old.calls + 1))]
    llm.prefill(chat(1, A), policy=Own(lambda _: Plan(updates=updates)))
    assert (count_of(llm), llm.engine.stats()["dropped"]) == (1, 1)


def test_state_keeps_to_the_budget(make_llm):
    llm = make_llm(config={"memory": 1_000_000}, policy=Counting(100_000, by_agent=True))
    for agent in range(30):
        llm.prefill(chat(agent, A), agent=str(agent))
        assert llm.engine.stats()["bytes"] <= 1_000_000
    assert 400_000 < llm.engine.stats()["learned_bytes"] < 700_000


@pytest.mark.parametrize("through", ["file", "store"])
def test_state_is_saved_and_survives_an_engine_that_does_not_know_its_class(make_llm, tmp_path, monkeypatch, through):
    def engine():
        llm = make_llm(config={"store": str(tmp_path)} if through == "store" else None)
        if through == "file" and (tmp_path / "state").exists():
            llm.engine.load(tmp_path / "state")
        return llm

    def leave(llm):
        llm.engine.save(tmp_path / "state")
        llm.close()

    (first := engine()).prefill(chat(1, A), policy=Counting(7))
    leave(first)
    with monkeypatch.context() as patch:
        patch.delitem(state._KINDS, Counts.kind)
        (second := engine()).prefill(chat(1, A))
        second.prefill(chat(2, A))
        leave(second)
        (third := engine()).prefill(chat(1, A), policy=Counting(7))  # the class comes after the state was loaded
    assert count_of(third) == 2


def test_any_policy_can_be_audited_and_learn_from_it(llm):
    findings = []

    def plan(context):
        def learn(truth, finding):
            findings.append((len(truth), finding))
            yield Update(Counts, ALL, lambda old: Counts(old.calls + 1))

        audit = Audit(routes=map(context.route, context.matches), learn=learn)
        return Plan(reuse=map(Reuse, context.matches), audit=audit)

    llm.prefill(chat(1, A), agent="writer")
    found = llm.prefill(chat(2, A), agent="reader", policy=Own(plan))
    llm.engine.drain()
    [(length, finding)], [route] = findings, llm.engine.stats()["routes"]
    assert finding.kl == route["audited_kl"] == pytest.approx(measured_kl(llm, chat(2, A), found), rel=1e-3)
    assert (route["producer"], route["reader"], finding.served, count_of(llm)) == ("writer", "reader", True, 1)
    assert length == len(finding.attention) == found.report.prompt_tokens
    assert 0.5 < float(finding.attention.sum()) < 1


def test_a_checked_plan_is_plain_data(llm, monkeypatch):
    plans, stage = [], Sequence._stage
    monkeypatch.setattr(Sequence, "_stage", lambda self, how: (plans.append(self.prefill), stage(self, how)))
    llm.prefill(chat(1, A))
    report = llm.prefill(
        chat(2, A), policy=Own(lambda context: Plan(reuse=[Reuse(context.matches[0], lambda *_: 0)]))
    ).report
    copied = pickle.loads(pickle.dumps(plans[-1]))
    assert (copied.report, len(copied.computed)) == (report, report.computed_tokens)


@pytest.mark.parametrize("fidelity", Fidelity)
def test_only_an_exact_entry_serves_as_a_prefix(llm, fidelity):
    tokens, cache = llm.prefill(chat(1, A)).input_ids[0].numpy(), llm._engine.cache
    segments = [match.segment for match in cache.prefix(tokens, "")]
    cache.remove(set(segments))
    for segment in segments:
        cache.adopt(IndexEntry(segment, fidelity, tokens))
    report = llm.prefill(chat(1, A), policy="rotate").report
    assert (report.exact_tokens > 100, report.reused_tokens > 100) == (
        fidelity is Fidelity.EXACT,
        fidelity is not Fidelity.EXACT,
    )


@pytest.fixture
def package(tmp_path, monkeypatch):
    """An installed package with three entry points."""
    (tmp_path / "my_edges.py").write_text(
        "from __future__ import annotations\n"
        "from dataclasses import dataclass\n"
        "from kvcomm.policies import Plan, Policy, Reuse\n"
        "@dataclass\n"
        "class Edges(Policy):\n"
        "    tokens: int = 2\n"
        "    def plan(self, context):\n"
        "        edges = [at for each in context.matches for at in range(each.start, each.start + self.tokens)]\n"
        "        return Plan(reuse=map(Reuse, context.matches), recompute=edges)\n"
    )
    (info := tmp_path / "my_edges-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-edges\nVersion: 1\n")
    points = "fresh = my_edges:Edges\nbroken = no_such_module:Policy\nprefix = my_edges:Edges\nplain = my_edges:Plan"
    (info / "entry_points.txt").write_text(f"[kvcomm.policies]\n{points}\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry._registered.cache_clear()
    yield
    registry._registered.cache_clear()


def test_a_packages_policy_is_known_by_name_with_its_settings(llm, package):
    llm.prefill(chat(1, A))
    assert llm.prefill(chat(2, A), policy=registry.read_policy("Fresh:tokens=5")).report.reused_tokens == 95
    assert registry.spec_of(registry.resolve_policy("fresh")) == {"name": "fresh", "tokens": 2}
    assert registry.resolve_policy("prefix") == policies.Prefix()
    for name, cause in (("broken", "can't be imported"), ("plain", "no subclass"), ("stale", "qcfuse, broken, fresh")):
        with pytest.raises(ConfigError, match=cause):
            registry.resolve_policy(name)


def test_the_command_takes_a_packages_policy(kvcomm, model_folder, package):
    arguments = ["--model", model_folder, "--max-new-tokens", 2, "--question", A, "--json"]
    status, out, err = kvcomm("run", "math", "--policy", "fresh:tokens=1", *arguments)
    assert (status, '"edges"' in out) == (0, True), err
