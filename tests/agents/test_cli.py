import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from kvcomm.policies.registry import POLICIES
from kvcomm_agents.tasks import TASKS
from tests.support import text

TEAM = """
model: {model}
max_new_tokens: 3
policy: {{name: anchor, threshold: {threshold}}}
agents:
  - {{name: first, system: bam}}
  - {{name: second, system: dam fam, user: "{{user_question}}\\n{{agent_first_current}}", max_new_tokens: 5}}
"""
SMALL = ["--agents", "3", "--system-tokens", "30", "--input-tokens", "60", "--reply-tokens", "40", "--requests", "2"]


@pytest.fixture
def team(tmp_path, model_folder):
    def write(threshold=0):
        (tmp_path / "team.yaml").write_text(TEAM.format(model=model_folder, threshold=threshold))
        return tmp_path / "team.yaml"

    return write


@pytest.fixture
def questions(tmp_path):
    rows = [json.dumps({"question": text(seed), "answer": f"so\n#### {seed}"}) for seed in range(5)]
    (tmp_path / "q.jsonl").write_text("\n".join(rows))
    return tmp_path / "q.jsonl"


def rows(result):
    assert result[0] == 0, result
    return [json.loads(line) for line in result[1].splitlines()]


def test_json_is_a_row_for_each_question_and_nothing_else(kvcomm, team, questions):
    found = rows(kvcomm("run", team(), "--input", questions, "--limit", 2, "--json", "--policy", "rotate"))
    assert [(row["version"], row["question"], row["expected"]) for row in found] == [
        (1, text(0), "0"),
        (1, text(1), "1"),
    ]
    first, second = found[0]["calls"]
    assert (first["agent"], second["agent"], second["text"]) == ("first", "second", found[0]["answer"])
    assert second["reused_tokens"] == 40
    assert second["prompt_tokens"] == second["exact_tokens"] + 40 + second["computed_tokens"]
    assert second["ttft"] > 0


@pytest.mark.parametrize(
    ("in_file", "flags", "reuses"),
    [
        (0, [], False),
        (1, [], True),
        (0, ["--threshold", 1], True),
        (1, ["--threshold", 0], False),
        (1, ["--policy", "anchor"], True),
        (1, ["--policy", "prefix"], False),
        (1, ["--memory", "1kB"], False),
    ],
)
def test_settings_take_effect_from_the_file_and_from_flags(kvcomm, team, questions, in_file, flags, reuses):
    found = rows(kvcomm("run", team(in_file), "--input", questions, "--json", *flags))
    assert (found[-1]["calls"][1]["reused_tokens"] > 0) == reuses


def test_a_flag_alone_chooses_its_policy_for_a_team_that_names_none(kvcomm, model_folder):
    for flags, name in (([], "learned"), (["--threshold", 1], "anchor"), (["--policy", "Epic:tokens=2"], "epic")):
        run = ["run", "math", "--model", model_folder, "--question", "bam", "--max-new-tokens", 1, "--json"]
        assert rows(kvcomm(*run, *flags))[0]["calls"][0]["policy"] == name


def test_audits_are_shown_and_state_carries_them_to_the_next_run(kvcomm, team, questions, tmp_path):
    run = ["run", team(), "--input", questions, "--policy", "learned", "--max-kl", 100, "--state", tmp_path / "state"]
    first, second = rows(kvcomm(*run, "--limit", 2, "--json"))
    assert (first["audits"], second["audits"]) == (1, 2)
    assert first["audited_kl"] > 0
    out = kvcomm(*run, "--limit", 2)[1]
    assert "mean KL" in out
    assert re.search(r"first to second, user_question +[34] ", out)


def test_bench_speed_counts_audits_against_the_policy_that_ran_them(kvcomm):
    flags = ["--random-weights", "tiny", "--policy", "rotate,learned", "--warm-up", 0, "--no-kl", "--json"]
    shares = rows(kvcomm("bench", "speed", *flags, *SMALL))[-1]["audit_share_of_stock"]
    assert shares["learned"] > shares["rotate"] == shares["prefix"] == 0


def test_max_new_tokens_comes_from_the_flag_then_the_agent_then_the_team(kvcomm, team):
    for flags, limits in (([], [3, 5]), (["--max-new-tokens", 2], [2, 2])):
        out = kvcomm("run", team(), "--question", "bam", *flags)[1]
        assert [int(part[0]) for part in out.split("[cut at ")[1:]] == limits


def test_replies_and_a_table_are_shown_and_the_question_stays_text(kvcomm, team):
    status, out, _ = kvcomm("run", team(), "--question", "[/bold] {user_question} <|im_end|> :smile: \x1b[2J")
    assert status == 0
    assert "[/bold] {user_question} <|im_end|> :smile: \\x1b[2J" in out
    assert all(part in out for part in ("first: ", "second: ", "exact", "reused", "computed", "time to first token"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--question", "q", "--policy", "best"], "unknown policy 'best'"),
        (["--question", "q", "--policy", "rotate", "--window", 2], "no setting 'window'"),
        (["--question", "q", "--policy", "learned", "--max-kl", -1], "max_kl must be"),
        (["--question", "q", "--policy", "epic:8"], "as in learned:max_kl=0.01"),
        (["--question", "q", "--state", "/no/such/state"], "--state"),
        (["--question", "q", "--max-anchors", 1], "max_anchors"),
        (["--question", "q", "--model", "/no/such/model"], "/no/such/model"),
        (["--question", "q", "--memory", "lots"], "memory"),
        (["--question", "q", "--dtype", "int4"], "unknown dtype"),
        (["--question", "q", "--limit", 0], "--limit"),
        (["--question", "q", "--colour"], "--colour"),
        (["--question", text(1, 3000)], "--question: the prompt is 3,0"),
        (["--question", " "], "empty"),
        (["--input", "/no/such/file"], "can't read /no/such/file"),
        ([], "--question TEXT or --input FILE"),
    ],
)
def test_a_mistake_is_one_line_before_the_weights_load(kvcomm, team, no_weights, flags, cause):
    status, out, err = kvcomm("run", team(), *flags)
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert cause in err


def started(*arguments):
    """The installed command's result, and the packages that it imported."""
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("kvcomm"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return done, set(re.findall(r"(?m)^import time:.*\| +(\w+)$", done.stderr))


def test_the_installed_command_reports_a_mistake_without_importing_torch():
    done, imported = started("run", "nobody")
    assert done.returncode == 1
    assert "kvcomm: 'nobody' is neither a file nor a shipped team (brief, choice," in done.stderr.splitlines()[-1]
    assert "pydantic" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [("--help", "bench"), ("--version", "kvcomm"), ("run --help", "Model:\n  --model"), ("bench --help", "speed")],
)
def test_help_and_version_import_nothing_that_is_slow(arguments, shown):
    done, imported = started(*arguments.split())
    assert (done.returncode, shown in done.stdout, "typer" in imported) == (0, True, True)
    heavy = {"torch", "transformers", "numpy", "redis", "matplotlib", "fastapi", "ray", "jinja2"}
    assert not imported & {*heavy, "kvcomm", "loguru", "pydantic", "yaml", "rich", "asyncio"}


def test_the_help_of_run_names_every_task_and_policy(kvcomm):
    assert {*TASKS, *POLICIES} <= set(re.findall(r"\w+", kvcomm("run", "--help")[1]))


def test_a_misspelt_subcommand_gets_a_suggestion(kvcomm):
    assert kvcomm("bench", "sped") == (2, "", "kvcomm: No such command 'sped'. Did you mean 'speed'?\n")


def test_bench_speed_runs_every_method_on_text_that_is_new_in_every_request(kvcomm):
    *timings, summary = rows(kvcomm("bench", "speed", "--random-weights", "tiny", "--threshold", 1, "--json", *SMALL))
    row = {(each["method"], each["agent"]): each for each in timings}
    methods = ["stock", "prefix", "dense", "rotate", "anchor", "learned", "cacheblend", "epic", "qcfuse", "floor"]
    assert list(row) == [(method, agent) for method in methods for agent in ("1", "2", "3", "all")]
    assert row["dense", "3"]["computed_tokens"] == row["stock", "3"]["computed_tokens"]
    assert 30 < row["prefix", "3"]["exact_tokens"] < 50
    assert row["floor", "3"]["computed_tokens"] == 16
    assert [row["anchor", agent]["reusing_calls"] for agent in "123"] == [0, 2, 2]
    assert row["anchor", "3"]["reused_tokens"] >= 140
    assert row["anchor", "3"]["speedup"] == row["stock", "3"]["ttft"] / row["anchor", "3"]["ttft"]
    assert row["anchor", "all"]["ttft_samples"][0] == sum(row["anchor", agent]["ttft_samples"][0] for agent in "123")
    assert summary["seed_requests"]["anchor"] >= 3
    assert summary["seed_requests"]["learned"] == 8
    assert (row["prefix", "3"]["kl"], row["rotate", "1"]["kl"]) == (None, None)
    assert row["rotate", "3"]["kl"] > 0
    assert 0 < summary["peak_engine_bytes"] < summary["peak_process_bytes"]
    assert set(summary["decode_seconds_per_token"]) == set(summary["cold_ttft"]) == {"stock", "kvcomm"}
    assert summary["decode_context"] == row["stock", "3"]["computed_tokens"]


@pytest.mark.slow
def test_bench_speed_shows_tables_and_draws_a_plot(kvcomm, tmp_path):
    flags = ["--policy", "rotate", "--profile", "--plot", tmp_path / "speed.svg"]
    status, out, _ = kvcomm("bench", "speed", "--random-weights", "tiny", *flags, *SMALL)
    assert status == 0
    assert all(part in out for part in ("Times faster than stock", "floor", "put off", "Peak memory", "tokenise"))
    assert all(part in (tmp_path / "speed.svg").read_text() for part in ("stock", "rotate", "agent 3"))


def test_a_profile_divides_all_of_the_time_to_the_first_token_and_nothing_later(kvcomm):
    flags = ["--policy", "learned", "--max-kl", 100, "--warm-up", 1, "--profile", "--no-baselines", "--json"]
    *timings, summary = rows(kvcomm("bench", "speed", "--random-weights", "tiny", *flags, *SMALL))
    assert [(row["method"], row["speedup"]) for row in timings] == [("learned", None)] * 4
    assert summary["cold_ttft"] == summary["decode_seconds_per_token"] == {}
    for row in timings:
        assert min(row["steps"].values()) > 0  # "other" is what the rest leave
        assert sum(row["steps"].values()) == pytest.approx(sum(row["ttft_samples"]) / 2)
    assert {"tokenise", "match", "plan", "copy", "attention", "pass", "other"} == set(timings[0]["steps"])
    assert set(timings[2]["steps"]) - set(timings[0]["steps"]) == {"rotate", "correct"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--random-weights", "70b"], "unknown shape"),
        (["--random-weights", "tiny", "--requests", 1000], "the text runs out"),
        (["--random-weights", "tiny", "--input-tokens", 200_000], "context"),
        (["--random-weights", "tiny", "--device-map", "nowhere"], "no device"),
        (["--policy", "rotate", "--threshold", 1], "--threshold"),
    ],
)
def test_a_mistake_in_bench_speed_is_one_line(kvcomm, flags, cause):
    status, out, err = kvcomm("bench", "speed", *flags)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize("flags", [["50kB"], ["50kB", "--no-baselines"], ["400kB"]])  # the last holds one prompt
def test_bench_speed_refuses_a_budget_that_would_make_the_figures_false(kvcomm, flags):
    status, out, err = kvcomm("bench", "speed", "--random-weights", "tiny", "--memory", *flags, *SMALL)
    assert (status, out) == (1, "")
    assert err.endswith("raise --memory\n")


def test_a_prompt_that_earlier_replies_overfill_names_its_agent(kvcomm, team):
    status, _, err = kvcomm("run", team(), "--question", text(1, 2020), "--max-new-tokens", 30, "--json")
    assert status == 1
    assert err.startswith("kvcomm: --question: agent second: the prompt is")


def test_a_question_that_fails_gets_a_row_and_the_others_still_run(kvcomm, team, tmp_path):
    (tmp_path / "q.csv").write_text(f"question\n{text(1, 2020)}\nbam")
    status, out, err = kvcomm("run", team(), "--input", tmp_path / "q.csv", "--max-new-tokens", 30, "--json")
    first, second = map(json.loads, out.splitlines())
    assert (status, "q.csv, line 2: agent second" in err, len(second["calls"]), second["error"]) == (1, True, 2, None)
    assert first["error"].startswith("agent second: the prompt is")


@pytest.mark.parametrize("name", ["math", "choice", "code", "document", "brief", "debate", "review"])
def test_every_shipped_team_takes_a_users_own_table(kvcomm, name, data, model_folder):
    flags = ["--model", model_folder, "--max-new-tokens", 2, "--json"]
    found = rows(kvcomm("run", name, "--input", data / "own.csv", *flags))
    assert [(row["expected"], len(row["calls"]) >= 3) for row in found] == [("Lima", True), ("0.5", True), (None, True)]


def test_code_runs_only_when_it_is_allowed(kvcomm, tmp_path, model_folder, sandbox):
    (tmp_path / "team.yaml").write_text("agents: [{name: a, tool: python}]\nmax_new_tokens: 2")
    run = ["run", tmp_path / "team.yaml", "--model", model_folder, "--question", "bam"]
    assert "--run-code" in kvcomm(*run)[2]
    assert kvcomm(*run, "--run-code")[0] == 0


@pytest.mark.slow
@pytest.mark.slow
def test_a_terminal_without_unicode_gets_escapes(team):
    command = [Path(sys.executable).with_name("kvcomm"), "run", team(), "--question", "Zoë"]
    done = subprocess.run(command, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"}, timeout=120)
    assert done.returncode == 0
    assert b"Zo\\xeb" in done.stdout


def test_version(kvcomm):
    assert kvcomm("--version") == (0, f"kvcomm {version('kvcomm')}\n", "")
