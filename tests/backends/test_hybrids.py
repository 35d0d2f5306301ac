"""Hybrids: attention layers in the buffer, and recurrent state beside it."""

from dataclasses import dataclass, replace

import pytest
import torch
from transformers import DynamicCache

from kvcomm import ConfigError, ModelError
from kvcomm.backends.base import Interrupted
from kvcomm.backends.hf.fingerprint import fingerprints
from kvcomm.cache.layout import KVLayout
from kvcomm.cache.segment import positions_of
from kvcomm.policies import Audit, Learned, Plan, Policy, QCFuse, Reuse
from kvcomm.policies.registry import POLICIES
from tests.families import HYBRID, build
from tests.support import (
    chat,
    error,
    logit_error,
    measured_kl,
    positions,
    recomputing_policies,
    rewrite,
    stock_ids,
    stock_logits,
    stock_pass,
    stock_tokens,
    stored_passages,
    text,
    tiny_model,
)

A, B, LONG = text("A", 60), text("B", 60), text("long", 300)
QUICK = ("lfm2", "qwen3_5_text")


@pytest.fixture(params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.heavy) for name in HYBRID])
def hybrid(request, make_llm):
    return make_llm(build(request.param))


@pytest.fixture
def qwen(make_llm):
    return make_llm(build("qwen3_5_text"))


def exact(llm, messages, **options):
    return llm.prefill(messages, policy="prefix", **options).report.exact_tokens


def test_prefixes_end_at_a_message_and_give_the_stock_tokens(hybrid):
    llm, found = hybrid, []
    turns = [*chat(1, A), {"role": "assistant", "content": "bam dam"}, {"role": "user", "content": B}]
    for messages in (chat(1, A), chat(1, B, A), chat(1, A), turns, chat(2, A)):
        reply = llm.generate(messages, policy="prefix", max_new_tokens=8)
        assert reply.token_ids == stock_tokens(llm, messages, 8)
        found.append(reply.report.exact_tokens)
    assert found[0] == found[4] == 0 < found[1] < 30 < 80 < found[2] == found[3]
    assert logit_error(llm, chat(1, B, A), policy="prefix") < 1e-4
    assert llm.policy.name == "learned"


def test_a_conversation_goes_on_from_the_end_of_its_reply(qwen):
    first = qwen.replay(chat(1, A), B, policy="prefix")
    turns = [*chat(1, A), {"role": "assistant", "content": B}, {"role": "user", "content": "bam?"}]
    found = qwen.prefill(turns, policy="prefix")
    assert found.report.exact_tokens == first.report.prompt_tokens + len(first.token_ids)
    assert error(found.logits, stock_logits(qwen, turns)) < 1e-4


def test_a_snapshot_is_taken_where_two_prompts_parted_within_a_message(qwen):
    found = [exact(qwen, chat(1, LONG, text(seed, 30))) for seed in range(3)]
    assert found[0] == 0 < found[1] < 30 < 320 < found[2]
    assert logit_error(qwen, chat(1, LONG, A), policy="prefix") < 1e-4


def test_recomputing_everything_equals_dense_under_every_policy(hybrid):
    llm = hybrid
    passages = stored_passages(llm)
    messages = chat(1, passages[2], *passages[:2], "bam?")
    for policy in recomputing_policies():
        request = llm.request()
        assert logit_error(llm, messages, policy=policy, request=request) < 1e-4
        llm.engine.discard_request(request)
    assert llm.engine.stats()["reused_tokens"] == 0
    assert logit_error(llm, messages, policy="rotate") > 1e-2


@dataclass
class Recompute(Policy):
    places: tuple

    def plan(self, context):
        return Plan(reuse=list(map(Reuse, context.texts)), recompute=self.places)


def test_moved_text_gives_what_the_stock_model_does_on_that_kv_with_those_tokens_skipped(hybrid):
    """The reference takes a token at a time, with KV that the stock model itself computed at the new offset."""
    llm, model = hybrid, hybrid.model
    llm.prefill(chat(1, LONG))
    messages = [{"role": "system", "content": text("other", 33)}, chat(1, LONG, "bam?")[1]]
    found = llm.prefill(messages, policy=Recompute((120, 121, 130, 200)))
    spans, replayed = found.report.spans, positions(found.report, "replayed")
    assert replayed[:32] == [*range(104, 120), *range(184, 200)]
    assert len(positions(found.report, "the text before")) == 16
    assert (len(replayed), positions(found.report, "so short")) == (32 + 64, list(range(122, 130)))

    base, source = DynamicCache(config=model.config), stock_ids(llm.tokenizer, chat(1, LONG))
    stock_pass(model, source, base, 13)
    cache, ids = DynamicCache(config=model.config), found.input_ids
    attention = [at for at, layer in enumerate(base.layers) if getattr(layer, "keys", None) is not None]

    def take_stored(start, end):
        for at in attention:
            for name in ("keys", "values"):
                own, stored = (getattr(each.layers[at], name) for each in (cache, base))
                setattr(cache.layers[at], name, torch.cat([own[:, :, :start], stored[:, :, start - 13 : end - 13]], 2))

    for span in spans:
        for at in range(span.start, span.end) if span.kind == "computed" else ():
            wanted = step(model, ids, cache, at, take_stored if at in replayed else None, attention)
        if span.kind == "reused":
            take_stored(span.start, span.end)
    assert error(found.logits, wanted) < 1e-4 < 1e-2 < error(found.logits, stock_logits(llm, messages))


def step(model, ids, cache, at, take_stored, attention):
    """One token. If it is replayed, each layer is given its stored KV in place of the new."""
    if take_stored:
        take_stored(at, at + 1)
        for layer in (cache.layers[index] for index in attention):
            layer.update = lambda *_, layer=layer, **__: (layer.keys, layer.values)
    logits = stock_pass(model, ids[:, at : at + 1], cache, at)[-1]
    for index in attention:
        vars(cache.layers[index]).pop("update", None)
    return logits


@dataclass
class Spoiled(Policy):
    """`learned`, with a correction that leaves its audit much to find."""

    def plan(self, context):
        plan = Learned(100).plan(context)
        return replace(plan, reuse=[Reuse(each.match, lambda _, keys, values: values.neg_()) for each in plan.reuse])


def test_an_audit_finds_the_kl_that_the_stock_model_does(hybrid):
    llm, messages = hybrid, chat(2, text("long", 700), "bam?")
    llm.prefill(chat(1, text("long", 700)), policy="prefix")
    llm.prefill(chat(2, A), policy="prefix")
    found = llm.prefill(messages, policy=Spoiled())
    llm.engine.drain()
    stats = llm.engine.stats()
    assert (stats["audits"], stats["dropped"], stats["routes"][0]["observations"]) == (1, 0, 1)
    assert stats["audited_kl"] == pytest.approx(measured_kl(llm, messages, found), rel=0.001)
    assert stats["audited_kl"] > 1e-3


def test_a_trial_is_judged_as_the_same_plan_is_when_it_is_served(qwen):
    @dataclass
    class Tries(Policy):
        def plan(self, context):
            trial = QCFuse(0.02, critical_layers=[1]).plan
            return Plan(audit=Audit(routes=[], trial=trial, learn=lambda _, finding: tried.append(finding.kl) or ()))

    tried, messages = [], chat(2, LONG, "bam?")
    qwen.prefill(chat(1, LONG), policy="prefix")
    qwen.prefill(chat(2, A), policy="prefix")
    served = qwen.prefill(messages, policy=QCFuse(0.02, critical_layers=[1]), request="apart")
    qwen.prefill(messages, policy=Tries())
    qwen.engine.drain()
    assert served.report.reused_tokens > 50
    assert tried == [pytest.approx(measured_kl(qwen, messages, served), rel=0.01)]


def test_a_probe_in_several_chunks_finds_the_stock_kv_and_leaves_no_state_behind(qwen):
    @dataclass
    class Probes(Policy):
        def plan(self, context):
            rows = torch.arange(context.exact_tokens, len(context.tokens) - 1).numpy()
            context.probe_kv([], rows[:40], 0)
            seen.append(context.probe_kv([], rows, 1).content(1))
            return Plan()

    seen, messages = [], chat(1, text("longer", 900))
    qwen.prefill(chat(1, A))
    found, cache = qwen.prefill(messages, policy=Probes()), DynamicCache(config=qwen.model.config)
    assert error(found.logits, stock_pass(qwen.model, found.input_ids, cache)[-1]) < 1e-4
    assert error(seen[0], cache.layers[3].values[:, :, :-1]) < 1e-4


@pytest.mark.parametrize("family", ["llama", *QUICK])
@pytest.mark.parametrize("every", [3, 17, 18, 70])
def test_a_policy_is_told_which_tokens_its_plan_will_skip(make_llm, family, every):
    class Scattered(Policy):
        def plan(self, context):
            reuse, stored = [Reuse(match) for match in context.matches], positions_of(context.matches)
            told.extend(context.skipped(reuse, sorted({*stored} - {*stored[::every]})))
            with pytest.raises(ConfigError, match="positions of the matches"):
                context.skipped(reuse, [len(context.tokens) - 1])
            return Plan(reuse=reuse, recompute=stored[::every])

    llm, told = make_llm(build(family)), []
    llm.preload([LONG, A])
    report = llm.prefill(chat(1, LONG, "bam?", A), policy=Scattered()).report
    assert told == positions_of(span for span in report.spans if span.kind == "reused").tolist()
    assert bool(told) == (family == "llama" or every > 17)


def test_learned_is_exact_where_replays_would_leave_little_to_skip(make_llm):
    llm, reused = make_llm(build("lfm2"), config={"audit_share": 0}), []
    passages = [text(seed, 150) for seed in range(4)]
    for salt in map(str, range(8)):
        llm.preload(passages, salt)
        policy = Learned(0.002 * 2 ** int(salt))
        reused.append(llm.prefill(chat(1, *passages), policy=policy, salt=salt).report.reused_tokens)
    assert reused[0] == 0 < reused[-1]
    assert min(filter(None, reused)) >= 0.2 * 600


def test_state_after_moved_text_never_serves_as_a_prefix(qwen):
    qwen.prefill(chat(1, LONG))
    messages = chat(2, LONG, A)
    assert qwen.replay(messages, B, policy="rotate").report.reused_tokens > 200
    turns = [*messages, {"role": "assistant", "content": B}, {"role": "user", "content": "bam?"}]
    continued = qwen.prefill(turns, policy="rotate", request="apart").report
    assert continued.exact_tokens < 30 < 300 < continued.reused_tokens
    found = qwen.prefill(turns, policy="prefix")
    assert 20 < found.report.exact_tokens < 30
    assert error(found.logits, stock_logits(qwen, turns)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_policy_runs_in_half_precision(make_llm, dtype):
    llm = make_llm(build("qwen3_5_text").to(dtype))
    llm.preload(LONG)
    for number, policy in enumerate(POLICIES):
        assert llm.prefill(chat(number, LONG, "bam?"), policy=policy).logits.isfinite().all()
    llm.engine.drain()
    stats = llm.engine.stats()
    assert (stats["reused_tokens"] > 400, stats["audits"], stats["dropped"]) == (True, 1, 0)


def test_the_stock_model_goes_on_from_its_cache_and_the_stored_state_is_unharmed(hybrid):
    llm, more = hybrid, torch.tensor([[300, 301, 302]])
    for _ in range(3):
        found = llm.prefill(chat(1, A))
        wanted = stock_pass(llm.model, torch.cat([found.input_ids, more], 1), None)[-3:]
        assert error(stock_pass(llm.model, more, found.cache, found.input_ids.shape[1]), wanted) < 1e-4
    assert found.report.exact_tokens > 80
    with pytest.raises(ModelError, match="recurrent state"):
        llm.engine.apply_rotary_pos_emb(found.cache, 5)


def test_a_pass_that_is_given_up_half_way_leaves_the_state_as_it_was(qwen):
    def give_up(*_):
        passes.append(None)
        if len(passes) % 2:
            raise Interrupted

    passes, wanted = [], stock_tokens(qwen, chat(1, A), 8)
    qwen.model.model.layers[3].register_forward_hook(give_up)
    assert qwen.generate(chat(1, A), max_new_tokens=8).token_ids == wanted
    assert len(passes) == 2 * (3 + 7)


def test_a_reply_that_outgrows_its_buffer_keeps_its_state(make_llm, monkeypatch):
    monkeypatch.setattr("kvcomm.engine.tasks._REPLY_CAPACITY", 4)
    llm = make_llm(build("lfm2", eos_token_id=10_000))
    assert llm.generate(chat(1, A), max_new_tokens=12).token_ids == stock_tokens(llm, chat(1, A), 12)


@dataclass
class Half(Policy):
    moves_kv = False

    def plan(self, context):
        return Plan(exact_tokens=context.exact_tokens // 2)


def test_state_is_never_cut_and_stays_within_its_salt_and_request(qwen):
    assert exact(qwen, chat(1, A), request="open") == exact(qwen, chat(1, A), salt="other", request="open") == 0
    assert exact(qwen, chat(1, A)) == 0
    assert qwen.prefill(chat(1, A), policy=Half()).report.exact_tokens == 0
    assert logit_error(qwen, chat(1, A), policy=Half()) < 1e-4
    assert exact(qwen, chat(1, A), request="open") > 80


def test_snapshots_and_running_states_count_against_the_budget(make_llm):
    model = build("qwen3_5_text", linear_key_head_dim=64, linear_value_head_dim=64)
    state, llm, running = 3 * 4 * 64 * 64 * 4, make_llm(model, config={"memory": 4_000_000}, policy="prefix"), []
    llm.prefill(chat(1, A))
    assert 2 * state < llm.engine.stats()["bytes"] < 3 * state
    model.register_forward_hook(lambda *_: running.append(llm._engine.cache.budget.pool.nbytes))
    for seed in range(24):
        llm.prefill(chat(1, text(seed)))
    stats = llm.engine.stats()
    assert (stats["evictions"] > 0, min(running) > 5 * state) == (True, True)
    assert 2_000_000 < stats["bytes"] <= 4_000_000
    assert logit_error(llm, chat(1, A)) < 1e-4


def test_a_hybrid_that_keeps_something_else_in_its_cache_gets_one_of_its_own(make_llm):
    def forget_unless_marked(_, args, kwargs):
        cache = kwargs.get("cache") or kwargs.get("past_key_values")
        if cache is not None and cache.get_seq_length() and not hasattr(cache, "written"):
            cache.layers[0].conv_states[0].zero_()

    model = build("lfm2")
    model.register_forward_pre_hook(forget_unless_marked, with_kwargs=True)
    model.model.register_forward_hook(lambda _, __, out: setattr(list(out.values())[1], "written", True))
    with pytest.warns(UserWarning, match="only exact prefixes are reused: .* aren't all that it keeps"):
        llm = make_llm(model)
    for _ in range(2):
        reply = llm.generate(chat(1, A), max_new_tokens=4)
        assert reply.token_ids == stock_tokens(llm, chat(1, A), 4)
    assert reply.report.exact_tokens > 80


def test_a_hybrid_without_rotation_gets_exact_prefixes_in_the_buffer(make_llm):
    mamba = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_d_head": 32, "mamba_chunk_size": 16}
    kinds = ["linear_attention", "full_attention", "linear_attention"]
    model = tiny_model("granitemoehybrid", layer_types=kinds, num_local_experts=0, shared_intermediate_size=32, **mamba)
    with pytest.warns(UserWarning, match="only exact prefixes are reused: no rotation"):
        llm = make_llm(model)
    assert llm._engine.backend.capabilities.layout.state
    for messages in (chat(1, A), chat(1, B), chat(1, A)):
        reply = llm.generate(messages, max_new_tokens=4)
        assert reply.token_ids == stock_tokens(llm, messages, 4)
    assert reply.report.exact_tokens > 80


def test_state_that_was_saved_while_hybrids_had_a_cache_of_their_own_still_loads(qwen, make_llm, tmp_path):
    qwen.engine.save(path := tmp_path / "state")
    (earlier,) = fingerprints(qwen.model, KVLayout((), movable=False), 2)
    rewrite(path, model=earlier, covers=None)
    qwen.engine.load(path)
    with pytest.raises(ConfigError, match="another model"):
        make_llm(build("qwen3_5_text", seed=1)).engine.load(path)
