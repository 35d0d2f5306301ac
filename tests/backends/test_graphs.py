"""The `compile` setting. Without a GPU, a trace stands in for a CUDA graph: it too replays only the kernels, with all
that the host decided frozen, and refuses a pass that reads a tensor on the host."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kvcomm.backends.hf import graphs
from kvcomm.backends.hf.forward import Forward
from kvcomm.engine.cost import PassCost
from kvcomm.engine.drafts import Draft, Drafter
from kvcomm.engine.scheduler import Scheduler
from kvcomm.policies import CacheBlend, Learned
from kvcomm.reuse.workspace import PrefillWorkspace
from kvcomm.transfer import LookupBuffer
from tests.families import build
from tests.support import chat, error, stock_tokens, text, tiny_model, train, wide_model

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
COMPILED = {"config": {"compile": True}}


@pytest.fixture
def traced(make_llm, monkeypatch):
    """Makes a chat whose short passes are traces. Its `captures` and `replays` count them."""

    def make(model, drafts=True, memory="64MB", config=(), **options):
        captures, replays = [], []

        def capture(run):
            captures.append(graph := make_fx(lambda: run())())
            return lambda: (replays.append(graph), graph())[1]

        monkeypatch.setattr(graphs, "capture_for", lambda device: capture)
        llm = make_llm(model, config={"compile": True, "drafts": drafts, "memory": memory, **dict(config)}, **options)
        llm.captures, llm.replays = captures, replays
        return llm

    return make


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
@pytest.mark.heavy
def test_replayed_passes_give_what_plain_ones_give(make_llm, traced, family):
    plain, graphed = make_llm(build(family), policy="rotate"), traced(build(family), policy="rotate")
    for seed, words in enumerate((40, 45, 43, 600, 38)):  # the fourth outgrows the buffer, and the fifth follows it
        for messages in (chat(1, text(seed, words)), chat(2, "bam", text(seed, words), "dam?")):
            assert error(graphed.prefill(messages).logits, plain.prefill(messages).logits) < 1e-4
    assert len(graphed.replays) == 10 > len(graphed.captures)  # each prompt's last chunk


def test_decoding_across_a_round_number_of_keys_gives_the_stock_tokens_after_a_call_that_left_nans(traced):
    llm, messages = traced(tiny_model(), policy="prefix", drafts=False), chat(1, text(1, 470))
    llm.prefill(chat(2, text(2, 700)))
    llm._engine.cache.budget.pool._kept.buffer.stack.fill_(torch.nan)
    reply = llm.generate(messages, max_new_tokens=24)
    assert reply.report.prompt_tokens < 512 < reply.report.prompt_tokens + 20
    assert reply.token_ids == stock_tokens(llm, messages, 24)
    assert (len(llm.captures), len(llm.replays)) == (2 + 2, 2 + 23)  # the prompts' last chunks, and the steps


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_batch_with_drafts_is_one_replay_and_gives_the_stock_tokens(traced, family, monkeypatch):
    llm, run, batches = traced(build(family, eos_token_id=10_000), policy="dense"), graphs.Graphs.run, []

    def watched(self, items, fixed_pass):
        found = run(self, items, fixed_pass)
        batches.append((len(items), max(item.logits for item in items), found is not None))
        return found

    monkeypatch.setattr(graphs.Graphs, "run", watched)
    monkeypatch.setattr(Drafter, "propose", lambda _, reply, most: Draft(reply[-1:] * min(most, 1), [1] * min(most, 1)))
    monkeypatch.setattr(PassCost, "draft_lengths", lambda _, chances: (list(map(len, chances)), 1))
    prompts, admit = [chat(seed, text(seed, 10 + 10 * seed)) for seed in range(3)], Scheduler._next_admitted
    monkeypatch.setattr(Scheduler, "_next_admitted", lambda own: len(own.waiting + own.running) == 3 and admit(own))
    streams = [llm.stream(each, max_new_tokens=30) for each in prompts]
    assert [each.result.token_ids for each in streams] == [stock_tokens(llm, each, 30) for each in prompts]
    assert batches.count((3, 2, True)) > 10 > len(llm.captures)


def test_one_calls_nans_reach_no_other_and_a_call_without_room_runs_plainly(traced):
    llm, messages = traced(tiny_model(), policy="dense"), chat(1, text(1))
    other = llm._engine.cache.allocate(100)
    other.buffer.stack.fill_(torch.nan)
    assert llm.generate(messages, max_new_tokens=4).token_ids == stock_tokens(llm, messages, 4)
    assert llm.replays
    small = traced(tiny_model(), memory="1MB", policy="dense")
    assert small.generate(messages, max_new_tokens=4).token_ids == stock_tokens(small, messages, 4)
    assert not small.replays


def test_nans_that_an_ended_call_has_left_spoil_only_one_replay(traced, monkeypatch):
    llm, messages, plain = traced(tiny_model(), policy="dense", drafts=False), chat(1, text(1)), []
    ended = [llm._engine.cache.allocate(100)]
    ended[0].buffer.stack.fill_(torch.nan)
    llm._engine.cache.free(ended[0])
    together = Forward.together
    monkeypatch.setattr(Forward, "together", lambda *own: (ended.clear(), plain.append(1), together(*own))[2])
    assert llm.generate(messages, max_new_tokens=8).token_ids == stock_tokens(llm, messages, 8)
    assert (len(plain), len(llm.replays)) == (2, 8)  # the first is while that call still has its part


def test_a_call_whose_prompt_comes_from_a_store_or_a_hand_over_has_graphs_too(traced, make_llm, tmp_path):
    messages, shared = chat(1, text(1, 600)), {"store": str(tmp_path), "transfer": LookupBuffer()}
    with make_llm(tiny_model(), config=shared, policy="prefix") as sender:
        sender.hand_over(messages, "id")
    for handover in (None, "id"):
        llm = traced(tiny_model(), policy="prefix", drafts=False, config=shared)
        reply = llm.generate(messages, max_new_tokens=8, handover=handover)
        assert (reply.token_ids, len(llm.replays)) == (stock_tokens(llm, messages, 8), 8)
        assert (reply.report.exact_tokens > 500) == (handover is None)


def test_a_reply_that_outgrows_its_part_of_the_buffer_goes_on_in_another(traced, monkeypatch):
    monkeypatch.setattr("kvcomm.engine.tasks._REPLY_ROOM", 8)
    llm, messages = traced(tiny_model(eos_token_id=10_000), policy="prefix", drafts=False), chat(1, text(1, 470))
    assert llm.generate(messages, max_new_tokens=24).token_ids == stock_tokens(llm, messages, 24)
    assert len(llm.replays) == 1 + 23
    assert 0 < llm.engine.stats()["buffer_bytes"] <= 64_000_000 / 8


@pytest.mark.parametrize("policy", [CacheBlend(0.2), Learned(100)])
@pytest.mark.heavy
def test_probes_and_audits_are_not_replayed(make_llm, traced, policy):
    found, wanted = (
        train(llm, range(2), policy=policy)[-1][1] for llm in (traced(tiny_model()), make_llm(tiny_model()))
    )
    assert found.report == wanted.report
    assert error(found.logits, wanted.logits) < 1e-4


def test_a_model_that_reads_on_the_host_is_never_captured_and_says_so_once(traced):
    llm = traced(build("llama, dynamic NTK"), policy="prefix")  # it reads its highest position
    with pytest.warns(UserWarning, match="without CUDA graphs: its pass waits for the device") as said:
        assert llm.generate(chat(1, "bam"), max_new_tokens=4).token_ids == stock_tokens(llm, chat(1, "bam"), 4)
    assert (len(said), llm.replays) == (1, [])


@pytest.mark.parametrize("family", ["gpt2", "deepseek_v2"])
def test_a_model_that_cannot_have_graphs_runs_without_and_says_so(traced, family, recwarn):
    llm = traced(build(family))
    assert any("runs without CUDA graphs" in str(each.message) for each in recwarn)
    assert llm.generate(chat(1, "bam"), max_new_tokens=4).token_ids == stock_tokens(llm, chat(1, "bam"), 4)


@pytest.mark.filterwarnings("error")
def test_on_a_cpu_the_setting_is_accepted_and_gives_the_stock_tokens(make_llm):
    llm = make_llm(wide_model(num_hidden_layers=2), policy="prefix", **COMPILED)
    for messages in (chat(1, text(1, 30)), chat(2, text(2, 700))):
        assert llm.generate(messages, max_new_tokens=9).token_ids == stock_tokens(llm, messages, 9)


@needs_cuda
@pytest.mark.filterwarnings("error:this model runs")
def test_cuda_graphs_give_what_plain_passes_give(make_llm):
    plain, graphed = make_llm(tiny_model().cuda()), make_llm(tiny_model().cuda(), **COMPILED)
    for seed in range(3):
        for messages in (chat(1, text(seed, 400)), chat(2, "bam", text(seed, 400))):
            found, wanted = (llm.generate(messages, policy="rotate", max_new_tokens=8) for llm in (graphed, plain))
            assert found.token_ids == wanted.token_ids
    prompts = [chat(seed, text(seed, 50)) for seed in range(4)]
    streams = [graphed.stream(each, policy="dense", max_new_tokens=20) for each in prompts]
    wanted = [plain.generate(each, policy="dense", max_new_tokens=20).token_ids for each in prompts]
    assert [each.result.token_ids for each in streams] == wanted
    assert any(graphed._engine.backend.variant().model.graphs._passes.values())


@needs_cuda
def test_a_model_that_cannot_be_captured_leaves_cuda_usable(make_llm):
    llm = make_llm(build("llama, dynamic NTK").cuda(), policy="prefix", **COMPILED)
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert llm.generate(chat(1, "bam"), max_new_tokens=4).token_ids == stock_tokens(llm, chat(1, "bam"), 4)
    assert torch.randn(8, device="cuda").std() > 0


@needs_cuda
def test_on_cuda_assembly_never_waits_for_the_device(make_llm, monkeypatch):
    llm, place = make_llm(tiny_model().cuda(), policy=Learned(100)), PrefillWorkspace.assemble

    def strictly(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            place(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(PrefillWorkspace, "assemble", strictly)
    for seed in range(3):
        llm.prefill(chat(1, text(seed, 500)))
        found = llm.prefill(chat(2, text(seed, 500)))
        llm.engine.drain()
    assert found.report.reused_tokens > 400
    assert llm.engine.stats()["learned_bytes"] > 10_000


@needs_cuda
def test_on_cuda_a_stored_prefix_arrives_whole(make_llm, tmp_path):
    logits = []
    for _ in range(2):
        with make_llm(tiny_model().cuda(), config={"store": str(tmp_path)}, policy="prefix") as llm:
            logits.append((found := llm.prefill(chat(1, text(1, 600)))).logits)
    assert found.report.exact_tokens > 500
    assert error(*logits) < 1e-3
