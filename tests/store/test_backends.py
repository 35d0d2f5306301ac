"""What only a folder or only a server can get wrong."""

import errno
import multiprocessing
import os
import random
import re
import time
from pathlib import Path

import pytest
import torch
from loguru import logger
from safetensors.torch import load, load_file

import kvcomm
from kvcomm import ConfigError, KVCommConfig, Unavailable
from kvcomm.store import DiskStore, MemoryStore, RedisStore, TieredStore, open_store
from kvcomm.store.base import stack_of
from tests.programs import eventually, free_port

GRID = torch.arange(24.0).view(2, 3, 4)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_values_are_safetensors_and_nothing_is_unpickled(tmp_path, redis_server):
    for store in (DiskStore(tmp_path), RedisStore(redis_server.url)):
        store.set("chunk/a", GRID)
    assert torch.equal(load_file(tmp_path / "kvcomm-v1/chunk/chunk%2Fa.safetensors")["value"], GRID)
    assert torch.equal(load(redis_server.client.get("kvcomm:v1:value:chunk/a"))["value"], GRID)
    sources = (path.read_text() for path in Path(kvcomm.__file__).parent.rglob("*.py"))
    assert not any(re.search(r"\bpickle\b|torch\.load|np\.load", source) for source in sources)


def test_no_changed_byte_gives_another_value(tmp_path):
    store = DiskStore(tmp_path)
    store.set("a", GRID)
    (path,) = tmp_path.glob("*/other/*")
    sound, misses = path.read_bytes(), 0
    flipped = [sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :] for at in range(len(sound)) for bit in (1, 128)]
    for damaged in [*flipped, *(sound[:length] for length in range(0, len(sound), 7)), sound + b"\0"]:
        path.write_bytes(damaged)
        if (found := store.get("a")) is None:
            misses += 1
            assert not store.exists("a")
        else:  # a byte of the header that says nothing about the value
            assert found.dtype == GRID.dtype
            assert torch.equal(found, GRID)
    assert misses > 1.7 * len(sound)


def test_a_file_under_another_keys_name_is_a_miss(tmp_path):
    store = DiskStore(tmp_path)
    store.batch_set(["a", "b"], [GRID, -GRID])
    os.replace(*sorted(tmp_path.glob("*/other/*")))
    assert store.verify() == ["b"]
    assert store.keys() == []


def test_nothing_is_written_or_removed_outside_the_stores_own(tmp_path, redis_server):
    folder = tmp_path / "a" / "b"
    store = DiskStore(folder)
    keys = ["../../../x", "/tmp/x", "..", "chunk/../../x", "..\\x", ".lock", "~"]
    assert all(store.batch_set(keys, [GRID] * len(keys)))
    store.pin(keys)
    assert all(folder / "kvcomm-v1" in path.parents for path in files(tmp_path))
    (tmp_path / "theirs").mkdir()
    theirs = [
        folder / "model.safetensors",
        folder / "kvcomm-v1/other/notes.txt",
        tmp_path / "theirs/link%2Fa.safetensors",
    ]
    for path in theirs:
        path.write_text("theirs")
    (folder / "kvcomm-v1/link").symlink_to(tmp_path / "theirs")
    store.clear()
    assert store.keys() == []
    assert all(path.read_text() == "theirs" for path in theirs)

    redis_server.client.mset({"theirs": 1, "kvcomm:notes": 1})
    ours, other = RedisStore(redis_server.url), RedisStore(redis_server.url, namespace="kvcomm2")
    assert ours.set("a", GRID)
    assert other.set("a", GRID)
    ours.clear()
    assert (ours.keys(), other.keys(), redis_server.client.exists("theirs", "kvcomm:notes")) == ([], ["a"], 2)


def test_a_newer_format_is_refused_and_left_as_it_is(tmp_path, redis_server):
    (tmp_path / "kvcomm-v2").mkdir()
    with pytest.raises(ConfigError, match="format version 2; this kvcomm reads 1"):
        DiskStore(tmp_path)
    assert os.listdir(tmp_path) == ["kvcomm-v2"]

    opened_before = RedisStore(redis_server.url)
    redis_server.client.set("kvcomm:format", 2)
    with pytest.raises(ConfigError, match="format version 2; this kvcomm reads 1"):
        RedisStore(redis_server.url)
    assert not opened_before.set("a", GRID)
    with pytest.raises(Unavailable, match="format version 2"):
        opened_before.clear()
    assert redis_server.client.keys() == [b"kvcomm:format"]


def test_a_store_remembers_its_cap_and_its_pins(location):
    with open_store(f"{location} CAP = 0.5 MB") as store:
        store.set("a", torch.zeros(50_000))
        store.pin(["a"])
    with open_store(location) as store:
        assert store.stats()[0]["cap"] == 500_000
        assert all(store.set(key, torch.zeros(50_000)) for key in "bcd")
        assert store.keys() == ["a", "d"]


def _write_until_killed(location, first, written):
    torch.set_num_threads(1)
    store = open_store(location)
    for number in range(first, first + 10_000):
        if all(
            store.batch_set(
                [f"value/{number}", "value/0"], [torch.full((1 << 18,), number), torch.zeros(1 << 18).long()]
            )
        ):
            written.value = number


@pytest.mark.slow
def test_fifty_kills_in_the_middle_of_writing_lose_nothing_that_was_complete(location):
    context, draws, complete = multiprocessing.get_context("forkserver"), random.Random(0), []
    context.set_forkserver_preload(["kvcomm.store", "pytest", "redis", __name__])
    for pair in range(25):  # two at once, which also contend for the lock
        starts = [1 + 10_000 * (2 * pair + each) for each in range(2)]
        counters = [context.RawValue("q", 0) for _ in starts]
        writers = [
            context.Process(target=_write_until_killed, args=(location, *each))
            for each in zip(starts, counters, strict=True)
        ]
        for writer in writers:
            writer.start()
        for writer, start, counter in zip(writers, starts, counters, strict=True):
            eventually(lambda counter=counter: counter.value)
            time.sleep(draws.random() / 100)
            writer.kill()
            writer.join()
            complete += range(start, counter.value + 1)
        with open_store(location) as store:
            assert store.verify() == []
            keys = store.keys()
            assert {f"value/{number}" for number in [0, *complete]} <= set(keys)
            assert all((store.get(key) == int(key.partition("/")[2])).all() for key in keys)
            assert store.stats()[0]["bytes"] >= len(keys) << 21
            store.delete([key for key in keys if key != "value/0"])
            complete.clear()


def test_a_killed_writers_files_are_cleaned_up(tmp_path):
    store = DiskStore(tmp_path)
    store.set("a", GRID)
    old, new = (tmp_path / "kvcomm-v1/.partial" / (digit * 32) for digit in "01")
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    store.set("b", GRID)
    assert (old.exists(), new.exists()) == (False, True)


def test_a_writer_that_hangs_with_the_lock_costs_others_only_their_writes(tmp_path):
    hung, store = DiskStore(tmp_path), DiskStore(tmp_path, timeout=0.05)
    store.set("a", GRID)
    with stack_of(hung).tiers[0].backend._lock:
        assert not store.set("b", GRID)
        assert torch.equal(store.get("a"), GRID)
    assert store.set("b", GRID)
    assert not list(tmp_path.glob("*/.partial/*"))


def test_a_store_opens_on_a_full_disk(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(Path, "mkdir", full)
        store = DiskStore(tmp_path / "new")
        assert not store.set("a", GRID)
    assert store.set("a", GRID)


def test_tiers_keep_a_value_that_all_refuse_to_replace_and_never_serve_one_that_was_replaced(redis_server):
    with TieredStore(
        [upper := MemoryStore("50kB"), lower := RedisStore(redis_server.url, "50kB", timeout=0.2)]
    ) as store:
        store.set("k", GRID)
        assert not store.set("k", torch.zeros(50_000))
        assert torch.equal(store.get("k"), GRID)
        store.flush()
        redis_server.hang()
        assert not lower.stats()[0]["available"]
        assert store.set("k", -GRID)
        store.flush()
        redis_server.resume()
        eventually(lambda: lower.stats()[0]["available"])
        upper.clear()
        assert store.get("k") is None


def test_a_server_that_evicts_or_is_full_by_its_own_limit(redis_server):
    store = RedisStore(redis_server.url)
    store.batch_set(["a", "b"], [GRID] * 2)
    redis_server.client.delete("kvcomm:v1:value:a")
    assert store.keys() == ["b"]
    redis_server.client.config_set("maxmemory", 1)
    assert not store.set("c", GRID)
    assert torch.equal(store.get("b"), GRID)
    redis_server.client.config_set("maxmemory", 0)
    assert store.set("c", GRID)


@pytest.mark.parametrize(
    "form", ["redis://:{}@{}", "REDIS://me:{}@{}/1", "redis://{1}?password={0}", "redis://:a/{}@{}", "redis://:{}#x@{}"]
)
def test_a_password_is_in_no_log_error_warning_or_repr(form, recwarn):
    url, seen = form.format("hunter2", f"127.0.0.1:{free_port()}"), []
    sink = logger.add(seen.append)
    logger.enable("kvcomm")
    try:
        seen += [repr(KVCommConfig(store=[url])), str(KVCommConfig(store=url))]
        with open_store(url) as store:
            seen += [repr(store), str(store.stats())]
            store.clear()
    except (ConfigError, Unavailable) as error:
        seen.append(f"refused: {error}")
    finally:
        logger.disable("kvcomm")
        logger.remove(sink)
    text = " ".join([*seen, *(str(each.message) for each in recwarn)])
    assert "refused" in text
    assert "127.0.0.1" in text
    assert "hunter2" not in text


def test_a_wrong_place_is_refused_by_name(tmp_path, redis_server):
    (tmp_path / "file").touch()
    for where, words in [
        (tmp_path / "file", "can't keep a store in"),
        ("s3://bucket", "s3:// is no kind of store"),
        ("redis:/localhost", "no kind of store"),
        (f"{tmp_path} cap=1,5GB", "a size such as"),
        ([tmp_path, tmp_path], "twice"),
        ("me:hunter2@localhost:6379", "^localhost:6379 looks like a server"),
        *((f"{tmp_path}{option}", "options are cap") for option in (" size=20GB", ",cap=20GB", " cap 20GB")),
        (f"{tmp_path} cap=20", "give a unit"),
        ("", "expected a folder"),
        (redis_server.url.replace("hunter2", "other"), "invalid username-password"),
        (f"{redis_server.url}?colour=red", "is no URL"),
    ]:
        with pytest.raises(ConfigError, match=words):
            open_store(where)
