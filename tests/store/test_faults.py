"""A fault in the store costs time: never an answer, a call, or more than the timeout."""

import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from kvcomm import LLMChat, Unavailable
from kvcomm.policies import QCFuse
from kvcomm.store import DiskStore, MemoryStore, open_store, resolve_keys
from kvcomm.store.base import stack_of
from tests.programs import eventually, program
from tests.support import chat, error, stock_logits, text, tiny_model, tokenizer, train

A, B = text("A", 310), text("B", 150)


@pytest.fixture
def worker(make_llm):
    return lambda store, **config: make_llm(config={"store": store, **config}, policy="rotate")


def exact_tokens(llm, messages, **options):
    """It also checks the answer."""
    served = llm.prefill(messages, policy="prefix", **options)
    assert error(served.logits, stock_logits(llm, messages)) < 1e-4
    return served.report.exact_tokens


def flip(data, draws):
    at = draws.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A folder with a prefix, a document and learned state, and the logits of a prompt that reuses the document."""
    folder = tmp_path_factory.mktemp("filled")
    with LLMChat(tiny_model(), tokenizer(), config={"store": folder}, policy="rotate") as first:
        first.prefill(chat(1, A))
        first.preload(B)
        train(first, range(2), policy="learned")
        return DiskStore(folder), first.prefill(chat(2, B, "bam?"), request="open").logits


@pytest.mark.parametrize("share", [0.1, 0.4, 1])
@pytest.mark.parametrize("harm", ["flipped", "deleted", "cut short"])
def test_harmed_values_are_misses_and_are_written_again(worker, filled, location, request, harm, share):
    source, moved = filled
    with open_store(location) as store:
        assert all(store.batch_set(source.keys(), source.batch_get(source.keys())))
        store.pin(store.keys("model/"))
    llm, draws = worker(location), random.Random(f"{harm} {share}")
    change = {"flipped": lambda data: flip(data, draws), "cut short": lambda data: data[: len(data) // 2]}.get(harm)
    if location.startswith("redis"):
        client = request.getfixturevalue("redis_server").client
        for name in sorted(client.keys("*:value:*")):
            if draws.random() < share:
                client.set(name, change(client.get(name))) if change else client.delete(name)
    else:
        for path in sorted(Path(location).rglob("*")):
            if path.is_file() and path.stat().st_size and draws.random() < share:
                path.write_bytes(change(path.read_bytes())) if change else path.unlink()

    served = llm.prefill(chat(2, B, "bam?"), request="open")
    assert error(served.logits, moved if served.report.reused_tokens else stock_logits(llm, chat(2, B, "bam?"))) < 1e-4
    exact_tokens(llm, chat(1, A))
    llm.close()
    for _ in range(3):  # a value is known to be damaged only once it is read
        with worker(location) as llm:
            healed = exact_tokens(llm, chat(1, A)) > 320
            llm.prefill(chat(3, B))
        if healed:
            break
    assert healed
    assert worker(location).prefill(chat(4, B)).report.reused_tokens > 140


def test_a_prefix_serves_up_to_its_first_damaged_chunk(worker, tmp_path):
    with worker(tmp_path) as first:
        ids = first.prefill(chat(1, A)).input_ids
        (key,) = resolve_keys(ids, first.cache.models()[0]["id"])[3]
    (path,) = tmp_path.glob(f"*/chunk/*{key.partition('/')[2]}*")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with worker(tmp_path) as llm:
        assert exact_tokens(llm, chat(1, A)) == 3 * 64
        assert llm.cache.stats()[1]["faults"] == 1
    assert exact_tokens(worker(tmp_path), chat(1, A)) == ids.shape[1] - 1


def test_a_passage_whose_last_layer_is_damaged_is_a_miss(worker, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcomm.store.blocks._SLAB_BYTES", 1)
    with worker(tmp_path) as first:
        first.preload(B)
    (path,) = tmp_path.glob("*/slab/*-2-*")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    served = (llm := worker(tmp_path)).prefill(chat(2, B, "bam?"), policy=QCFuse(critical_layers=[1]))
    assert served.report.reused_tokens == 0
    assert error(served.logits, stock_logits(llm, chat(2, B, "bam?"))) < 1e-4


def test_a_stall_among_passages_leaves_those_that_were_read_whole(worker, monkeypatch):
    monkeypatch.setattr("kvcomm.store.blocks._SLAB_BYTES", 1)
    store, released, slabs = MemoryStore(), threading.Event(), []
    with worker(store) as first:
        first.preload(B)
        wanted = first.prefill(chat(2, B, A), request="open")
        first.preload(A)
    read = (backend := stack_of(store).tiers[0].backend).open

    def stall_in_the_second(keys):
        slabs.extend(key for key in keys if key.startswith("slab/"))
        if len(slabs) > 4:  # each has three
            released.wait()
        return read(keys)

    monkeypatch.setattr(backend, "open", stall_in_the_second)
    served = worker(store, store_timeout=0.5).prefill(chat(2, B, A), request="open")
    released.set()
    assert served.report.reused_tokens == wanted.report.reused_tokens > 140
    assert error(served.logits, wanted.logits) < 1e-4


def test_a_folder_that_is_deleted_while_running_is_made_again(worker, tmp_path):
    llm = worker(tmp_path / "store", memory=0)
    for _ in range(2):
        assert exact_tokens(llm, chat(1, A)) == 0
        llm.engine.drain()
        assert exact_tokens(llm, chat(1, A)) > 320
        assert len(llm.cache.models()) == 1
        llm.engine.drain()
        shutil.rmtree(tmp_path / "store")


def is_back(llm):
    return llm.cache.stats()[1]["available"]


def test_redis_stopped_and_restarted_empty(worker, redis_server):
    llm = worker(redis_server.url, memory="1MB")
    train(llm, range(2), policy="learned")
    routes = llm.engine.stats()["routes"]
    redis_server.stop()
    assert exact_tokens(llm, chat(1, A)) < 16
    llm.engine.drain()
    with pytest.raises(Unavailable, match=r"redis://127\.0\.0\.1"):
        llm.cache.evict(chat(1, A), tier="redis")
    with pytest.warns(UserWarning, match="going on without it"):
        late = worker(redis_server.url)
    redis_server.start()
    eventually(lambda: is_back(llm) and is_back(late))
    exact_tokens(llm, chat(1, A))
    llm.engine.drain()
    assert exact_tokens(late, chat(1, A)) > 320
    late.engine.drain()
    assert late.engine.stats()["routes"] == routes


def test_redis_hung_is_waited_for_once(worker, redis_server):
    llm = worker(redis_server.url, memory=0, store_timeout=0.3)
    exact_tokens(llm, chat(1, A))
    llm.engine.drain()
    redis_server.hang()
    for _ in range(5):
        assert exact_tokens(llm, chat(1, A)) == 0
        llm.engine.drain()
    assert (llm.cache.stats()[1]["faults"], is_back(llm)) in [(1, False), (2, False)]  # the call's, and the writer's
    redis_server.resume()
    eventually(lambda: is_back(llm))
    assert exact_tokens(llm, chat(1, A)) > 320


def test_a_tier_that_is_out_leaves_the_others_in_use(worker, tmp_path, redis_server):
    llm = worker([redis_server.url, str(tmp_path)], memory=0)
    redis_server.stop()
    exact_tokens(llm, chat(1, A))
    llm.engine.drain()
    assert exact_tokens(llm, chat(1, A)) > 320


def test_a_disk_that_hangs_is_waited_for_once(worker, monkeypatch):
    store, released, waits = MemoryStore(), threading.Event(), []
    llm = worker(store, memory=0, store_timeout=0.2)
    exact_tokens(llm, chat(1, A))
    llm.engine.drain()
    read = (backend := stack_of(store).tiers[0].backend).open
    monkeypatch.setattr(backend, "open", lambda keys: (waits.append(keys), released.wait(), read(keys))[2])
    assert [exact_tokens(llm, chat(1, A), request="open") for _ in range(4)] == [0] * 4
    assert len(waits) == 1
    released.set()
    eventually(lambda: exact_tokens(llm, chat(1, A), request="open") > 320)


def test_abandoned_requests_cannot_fill_the_queue_of_writes(worker):
    llm = worker(MemoryStore())
    queue = llm._engine.storage.writes
    queue.limit = 500_000
    for number in range(8):
        llm.prefill(chat(number, text(number, 150)), request=f"abandoned {number}")
        assert queue.nbytes <= queue.limit
    llm.prefill(chat(1, A))
    assert llm.cache.lookup(chat(1, A)).tiers["memory"].prefix_tokens > 320


def on_a_full_disk(folder):
    llm = LLMChat(tiny_model(), tokenizer(), config={"store": folder, "memory": 0})
    exact_tokens(llm, chat(1, A))
    llm.engine.drain()
    filler = Path(folder, "filler")
    filler.write_bytes(bytes(shutil.disk_usage(folder).free - 60_000))
    for _ in range(3):
        assert exact_tokens(llm, chat(2, B)) < 100
        llm.engine.drain()
    assert llm.cache.stats()[1]["faults"]
    assert exact_tokens(llm, chat(1, A)) > 320
    assert DiskStore(folder).verify() == []
    assert not list(Path(folder).glob("*/.partial/*"))
    filler.unlink()
    exact_tokens(llm, chat(2, B))
    llm.engine.drain()
    assert exact_tokens(llm, chat(2, B)) > 170


@pytest.mark.slow
def test_a_full_disk_loses_nothing_and_takes_writes_again_once_it_has_room(tmp_path):
    small_disk = [program("bwrap", "bubblewrap"), "--dev-bind", "/", "/", "--size", "4194304", "--tmpfs", tmp_path]
    check = f"from tests.store.test_faults import on_a_full_disk; on_a_full_disk({str(tmp_path)!r})"
    subprocess.run([*small_disk, sys.executable, "-c", check], check=True, cwd=Path(__file__).parents[2])
