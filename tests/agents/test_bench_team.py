"""`kvcomm bench team` and `kvcomm bench step`."""

import json

import pytest

from tests.support import text

SIZES = ["--agents", 3, "--system-tokens", 20, "--input-tokens", 60, "--reply-tokens", 12, "--warm-up", 1]


def rows_of(out):
    return [json.loads(line) for line in out.splitlines()]


def test_exact_sides_say_what_stock_transformers_says(kvcomm, model_folder):
    sides = [f"--side={each}" for each in ("stock", "prefix", "Prefix + drafts + lookahead")]
    status, out, err = kvcomm(
        "bench", "team", "--model", model_folder, *SIZES, "--teams", 2, "--requests", 1, *sides, "--json"
    )
    assert status == 0, err
    *rows, summary = rows_of(out)
    assert [row["side"] for row in rows] == ["stock", "prefix", "prefix+drafts+lookahead"]
    assert {(row["same_replies"], row["reply_tokens"]) for row in rows} == {(1, 36)}
    assert [row["tokens_a_step"] for row in rows[:2]] == [None, 1]
    assert all(0 < row["later_first_tokens"] < row["last_token"] <= row["with_put_off"] for row in rows)
    assert summary["teams"] == 2


def test_a_shipped_team_takes_questions_from_a_file(kvcomm, model_folder, tmp_path):
    (path := tmp_path / "questions.jsonl").write_text("\n".join(json.dumps({"question": text(n, 9)}) for n in range(2)))
    flags = ["bench", "team", "--model", model_folder, "--team", "math", "--input", path, "--side", "learned+drafts"]
    status, out, err = kvcomm(*flags, "--warm-up", 0, "--requests", 1)
    assert (status, "tokens a" in out) == (0, True), err
    status, _, err = kvcomm(*flags)
    assert (status, "must have 11 questions for that; it has 2" in err) == (1, True)


@pytest.mark.parametrize(
    ("side", "cause"),
    [
        ("prefix+fast", "+drafts, +lookahead or +int8"),
        ("stock+drafts", "only a policy"),
        ("http://127.0.0.1:1/v1", "a name"),
        ("x", "unknown policy"),
    ],
)
def test_a_wrong_side_is_named(kvcomm, side, cause):
    status, _, err = kvcomm("bench", "team", "--side", side)
    assert (status, cause in err) == (1, True), err


def test_a_step_has_its_floor_and_a_quoted_reply_takes_few_steps(kvcomm, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcomm_agents.bench.step._READ_BYTES", 1 << 22)
    monkeypatch.setattr("kvcomm.engine.cost.PassCost._seconds", lambda *_: 1.0)
    messages = [
        {"role": "user", "name": "a", "content": text(1, 80)},
        {"role": "assistant", "name": "b", "content": text(1, 80)},
    ]
    (path := tmp_path / "chat.json").write_text(json.dumps({"history": messages, "system_prompt": {"b": "bam"}}))
    status, out, err = kvcomm(
        "bench", "step", "--model", model_folder, "--context", 100, "--tokens", 8, "--input", path, "--json"
    )
    assert status == 0, err
    (row,) = rows_of(out)
    assert 0 < row["floor"] == row["bytes"] / row["bandwidth"] < row["step"]
    assert row["tokens_a_step"] > 5
