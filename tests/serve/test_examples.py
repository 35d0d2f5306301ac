"""The examples, with their real libraries, against SmolLM2-135M-Instruct."""

import re
import runpy
import socket
import sys
from pathlib import Path

import pytest

from kvcomm import LLMChat
from tests.support import SMOLLM


@pytest.fixture(scope="module")
def real():
    with LLMChat(SMOLLM, dtype="float32") as llm:
        yield llm


@pytest.mark.slow
@pytest.mark.parametrize(("name", "calls"), [("openai_client", 2), ("langgraph_team", 2), ("autogen_chat", 8)])
def test_an_example_reuses_kv_and_talks_to_no_other_server(serve, real, name, calls, monkeypatch, capsys):
    real.engine.reset()
    served, connect, addresses = serve(real, names=(SMOLLM,), max_new_tokens=12), socket.socket.connect, set()
    monkeypatch.setattr(
        socket.socket, "connect", lambda self, address: addresses.add(address[0]) or connect(self, address)
    )
    monkeypatch.setattr(sys, "argv", [name, served.url])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == served.metric("responses_total", status="200") - (name == "openai_client") == calls
    assert served.metric("tokens_total", kind="reused") > 50
    assert addresses == {"127.0.0.1"}
    if calls == 2:
        assert int(re.match(r"\d+", lines[1])[0]) > 50
