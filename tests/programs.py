"""Other programs that tests run."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import redis


def missing(what):
    (pytest.fail if os.environ.get("KVCOMM_TEST_PROGRAMS") == "required" else pytest.skip)(f"needs {what}")


def program(name, package, *others):
    path = os.pathsep.join([os.environ.get("PATH", ""), f"{sys.prefix}/redis/bin"])
    found = (shutil.which(each, path=path) for each in (name, *others))
    return next(filter(None, found), None) or missing(f"{name}; on Debian: apt install {package}")


def run_without_network(function, *arguments, environment=None):
    """Calls a module's function in a new process, which has loopback alone and takes all its children with it."""
    namespaces = ["--unshare-net", "--unshare-pid", "--die-with-parent", "--dev-bind", "/", "/", "--proc", "/proc"]
    alone = [program("bwrap", "bubblewrap"), *namespaces]
    if subprocess.run([*alone, "true"], check=False).returncode:
        missing("a network namespace")
    call = f"from {function.__module__} import {function.__name__} as function; function(*{arguments!r})"
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | (environment or {}), "timeout": 600}
    subprocess.run([*alone, sys.executable, "-c", call], check=True, **options)


def assert_no_network():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return found


class RedisServer:
    PASSWORD = "hunter2-secret"

    def __init__(self, folder):
        self._program, self._folder, self.port = (
            program("redis-server", "redis-server", "valkey-server"),
            folder,
            free_port(),
        )
        self.url = f"redis://:{self.PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        settings = {
            "bind": "127.0.0.1",
            "port": self.port,
            "save": "",
            "dir": self._folder,
            "requirepass": self.PASSWORD,
        }
        arguments = [str(each) for name, value in settings.items() for each in (f"--{name}", value)]
        self._process = subprocess.Popen([self._program, *arguments], stdout=subprocess.DEVNULL)
        eventually(self._answers)
        return self

    def stop(self, *exception):
        self._process.kill()
        self._process.wait()

    def hang(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()

    __enter__, __exit__ = start, stop
