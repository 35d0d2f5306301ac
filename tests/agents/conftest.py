import os
import shutil
from pathlib import Path

import pytest

from kvcomm.hf.loading import ModelSource
from kvcomm_agents.cli import main
from kvcomm_agents.sandbox import Sandbox


@pytest.fixture
def kvcomm(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(ModelSource, "model", lambda *_: pytest.fail("the weights were loaded"))


@pytest.fixture(scope="session")
def data():
    """Small files in each data set's format, written for these tests."""
    return Path(__file__).parent / "data"


def program(name, package):
    if not (found := shutil.which(name)):
        stop = pytest.fail if os.environ.get("KVCOMM_TEST_PROGRAMS") == "required" else pytest.skip
        stop(f"needs {name}; on Debian: apt install {package}")
    return found


@pytest.fixture(scope="session")
def sandbox():
    program("bwrap", "bubblewrap")
    return Sandbox.start()


@pytest.fixture(scope="session")
def chromium():
    return program("chromium", "chromium")
