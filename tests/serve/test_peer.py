"""`kvcomm bench speed --url`, against a real server."""

import json

import pytest

from kvcomm.serve.listening import take_port, url_of
from tests.support import text

SIZES = ["--agents", 2, "--system-tokens", 30, "--input-tokens", 60, "--reply-tokens", 20, "--requests", 2]


@pytest.fixture
def bench(kvcomm, model_folder, tmp_path):
    (prose := tmp_path / "prose.txt").write_text(text(1, 2000))
    return lambda *flags: kvcomm("bench", "speed", "--model", model_folder, "--text", prose, *SIZES, *flags)


def test_a_peer_gets_the_same_prompts_with_its_system_prompts_cached(bench, serve, make_llm):
    served = serve(make_llm(policy="prefix"), api_keys=("secret",))
    flags = ["--url", served.url, "--served-name", "tiny", "--api-key", "secret"]
    status, out, _ = bench("--policy", "rotate", *flags, "--json")
    row = {(each["method"], each["agent"]): each for each in map(json.loads, out.splitlines()[:-1])}
    assert status == 0
    for agent in "12":
        counts = [
            (row[each, agent]["exact_tokens"], row[each, agent]["computed_tokens"]) for each in ("peer", "prefix")
        ]
        assert counts[0] == counts[1]
        assert counts[0][0] > 30


def test_a_peer_that_refuses_or_is_absent_is_one_line(bench, served):
    with take_port("127.0.0.1", 0) as closed:
        for url, cause in ((served.url, "answered 404"), (url_of(closed), "can't reach"), ("nowhere", "can't reach")):
            status, out, err = bench("--url", url)
            assert (status, out, err.count("\n"), cause in err) == (1, "", 1, True)


@pytest.mark.parametrize("command", ["speed", "serve"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--served-name", "tiny"], "go with --url"),
        (["--url", "nowhere://host:99999/v1"], "a port from 0 to 65535"),
        (["--url", "nowhere", "--api-key", "cl\xe9"], "printable ASCII"),
    ],
)
def test_wrong_flags_for_a_server_are_refused_before_anything_is_sent(kvcomm, command, flags, cause):
    status, out, err = kvcomm("bench", command, *flags)
    assert (status, out, cause in err) == (1, "", True)


@pytest.mark.parametrize("command", ["speed", "serve"])
def test_a_password_in_the_url_is_never_shown(kvcomm, model_folder, served, command):
    brief = ["--warm-up", 0, *{"speed": ["--policy", "rotate"], "serve": ["--teams", 1]}[command]]
    with take_port("127.0.0.1", 0) as closed:
        for url, expected in ((served.url, 0), (url_of(closed), 1)):
            target = ["--url", url.replace("://", "://user:hunter2@"), "--served-name", "tiny"]
            status, out, err = kvcomm("bench", command, "--model", model_folder, *target, *SIZES, *brief, "--json")
            assert (status, "hunter2" in out + err) == (expected, False), err
