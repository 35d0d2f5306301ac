import socket
from dataclasses import replace

import psutil
import pytest

from kvcomm import ConfigError
from kvcomm_agents.sandbox import Sandbox, SandboxError


def test_a_program_has_a_scratch_folder_that_is_new_each_time(sandbox):
    program = "import os, hashlib; print(os.listdir()); open('note', 'w').write('é'); print(open('note').read())"
    assert [sandbox.run(program).output for _ in range(2)] == ["[]\né"] * 2


def test_it_sees_neither_the_users_files_nor_their_environment(sandbox, tmp_path, monkeypatch):
    (tmp_path / "private").write_text("words")
    monkeypatch.setenv("PRIVATE", "words")
    ran = sandbox.run(f"import os; print(os.path.exists({str(tmp_path / 'private')!r}), 'PRIVATE' in os.environ)")
    assert ran.output == "False False"


def test_it_has_no_network(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        ran = sandbox.run(f"import socket; socket.create_connection({server.getsockname()}, 2)")
    assert "ConnectionRefusedError" in ran.output


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("bytearray(2 << 30)", "MemoryError"),
        ("import os; os.fork()", "not permitted"),
        ("import os; os.memfd_create('more')", "not permitted"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "not allowed"),
        ("open('/note', 'w')", "Read-only"),
        ("open('/dev/shm/note', 'w')", "Read-only"),
        ("for n in range(99): open(str(n), 'wb', 0).write(bytes(1 << 20))", "No space left"),
        ("while True: print('x' * 9999)", "xxx"),
    ],
)
def test_it_stops_at_its_limits(sandbox, program, cause):
    ran = sandbox.run(program)
    assert (ran.succeeded, len(ran.output) <= 2000) == (False, True)
    assert cause in ran.output


def test_a_program_that_never_ends_is_stopped_and_leaves_no_process(sandbox):
    ran = replace(sandbox, seconds=1).run("while True: pass", name="never-ending")
    assert (ran.succeeded, ran.output) == (False, "stopped after 1 seconds")
    left = [
        each
        for each in psutil.process_iter(["cmdline"])
        if "'never-ending'}" in str(each.info["cmdline"]).replace("\\", "")
    ]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(left, timeout=5)[1])


def test_a_missing_or_broken_bubblewrap_is_an_error_and_not_a_wrong_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="apt install bubblewrap"):
        Sandbox.start()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SandboxError, match="No permissions"):
        Sandbox.start()
