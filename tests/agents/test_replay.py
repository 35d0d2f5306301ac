import json

import pytest

from kvcomm import InvalidRequest
from kvcomm_agents.readers.conversations import read_conversations
from tests.support import text

LOG = [
    {"role": "system", "content": "be brief"},
    {"role": "system", "name": "Critic", "content": "find faults"},
    {"role": "user", "content": "task"},
    {"role": "assistant", "name": "Writer", "content": "draft"},
    {"role": "assistant", "name": "Critic", "content": "fault"},
    {"role": "assistant", "name": "Writer", "content": "mended"},
]


def turns(path):
    found = (turn for conversation in read_conversations(path) for turn in conversation.turns())
    return [
        (turn.speaker, [f"{each['role']}: {each['content']}" for each in turn.messages], turn.reply) for turn in found
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(LOG)),
        ("a.json", json.dumps({"model": "m", "Messages": LOG}, indent=1)),
        ("a.json", json.dumps([{"messages": [{**each, "role": each["role"].title()} for each in LOG]}])),
        ("a.jsonl", "\n" + json.dumps({"messages": LOG})),
        ("a.json", json.dumps([LOG])),
        ("a.jsonl", json.dumps(LOG)),
        ("a.jsonl", "\n".join(map(json.dumps, LOG))),
    ],
)
def test_each_turn_of_a_log_is_from_its_speakers_own_side(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert turns(tmp_path / name) == [
        ("Writer", ["system: be brief", "user: task"], "draft"),
        ("Critic", ["system: find faults", "user: task", "user: draft"], "fault"),
        ("Writer", ["system: be brief", "user: task", "assistant: draft", "user: fault"], "mended"),
    ]


def test_the_task_and_a_terminals_output_are_heard_but_not_replayed(data):
    found = turns(data / "conversations")
    assert [(speaker, [line.split(":")[0] for line in seen]) for speaker, seen, _ in found] == [
        ("Planner", ["system", "user"]),
        ("Checker", ["system", "user", "user", "user"]),
        ("Planner", ["system", "user", "assistant", "user", "user"]),
        ("assistant", ["system", "user"]),
        ("assistant", ["system", "user", "assistant", "user"]),
    ]
    assert found[1][1][0].startswith("system: You check")
    assert json.loads(found[3][2])["name"] == "multiply"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[{"role": "user", "content": "a"},\n{"role": "robot", "content": "b"}]', "line 2: '#2.role'"),
        ('[{"role": "user", "text": "a"}]', "has no 'content'"),
        ('[{"role": "user", "content": [{"image_url": "x"}]}]', "isn't text"),
        ('{"turns": []}', "'messages' is missing"),
        ('[{"role": "user", "content": "a"}]', "no turn to replay"),
        ("7", "should be an object"),
    ],
)
def test_a_bad_log_is_named_before_the_weights_load(kvcomm, tmp_path, no_weights, content, cause):
    (tmp_path / "log.json").write_text(content)
    with pytest.raises(InvalidRequest, match=f"log.json.*{cause}"):
        turns(tmp_path)
    assert kvcomm("bench", "replay", "--input", tmp_path)[2].count("\n") == 1


def test_each_policy_starts_cold_and_what_does_not_fit_is_skipped(kvcomm, tmp_path, model_folder):
    for name, words in (("fits", 60), ("long", 900)):
        log = [{**each, "content": text((name, at), words)} for at, each in enumerate(LOG)]
        (tmp_path / f"{name}.json").write_text(json.dumps(log))
    command = ["bench", "replay", "--input", tmp_path, "--model", model_folder, "--policy", "rotate,learned:max_kl=0"]
    status, out, err = kvcomm(*command, "--json")
    rows = [json.loads(line) for line in out.splitlines()]
    assert (status, "skipped" in err, rows[-1]["conversations"], rows[-1]["skipped"]) == (0, True, 1, 1)
    assert [row["exact_tokens"] + row["reused_tokens"] for row in rows[:3]] == [0, 0, 0]
    prefix, rotate, exact = (row for row in rows if row["kind"] == "policy")
    assert (prefix["turns"], prefix["reused_tokens"], prefix["kl"], exact["reused_tokens"]) == (3, 0, None, 0)
    assert exact["kl"] < 1e-6 < rotate["kl"]
    assert rotate["computed_tokens"] < prefix["computed_tokens"] - 170  # the task, the draft and the fault
    assert rotate["speedup"] == prefix["ttft"] / rotate["ttft"]
    assert "summed over 3 turns" in kvcomm(*command, "--no-kl")[1]
