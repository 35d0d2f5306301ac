import csv
import gc
import json
import shutil
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest
from filelock import FileLock

from kvcomm import ConfigError, InvalidRequest
from kvcomm.policies import Plan, Policy, Reuse
from kvcomm_agents import Results, sweep
from kvcomm_agents.cli import main
from kvcomm_agents.estimates import Mean
from kvcomm_agents.sandbox import SandboxError
from kvcomm_agents.sweeps.journal import Journal
from kvcomm_agents.tasks.humaneval import HumanEval
from tests.support import stock_tokens, text

TEAM = {
    "topology": "chain",
    "max_new_tokens": 6,
    "agents": [{"name": "first", "system": "bam"}, {"name": "last", "system": "dam fam"}],
}


def write_questions(path, count, **changed):
    rows = [{"question": changed.get(f"q{seed}", text(seed)), "answer": "bam"} for seed in range(count)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def command_in(folder, model_folder):
    (folder / "pair.yaml").write_text(json.dumps({**TEAM, "model": model_folder}))
    questions = write_questions(folder / "q.jsonl", 4)
    return ["bench", "sweep", "--input", questions, "--team", folder / "pair.yaml", "--out", folder / "out.jsonl"]


@pytest.fixture
def command(tmp_path, model_folder):
    return command_in(tmp_path, model_folder)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_folder):
    """A command that has run, and its results."""
    folder = tmp_path_factory.mktemp("finished")
    command = [*map(str, command_in(folder, model_folder)), "--policy", "rotate"]
    assert main(command) == 0
    return command, folder / "out.jsonl"


def summaries(result):
    assert result[0] == 0, result
    return [row for row in map(json.loads, result[1].splitlines()) if row["kind"] == "summary"]


def keys(path):
    """An approximate reply depends on what is cached, and so on where a run was resumed."""
    rows = list(Results(path))
    exact = {row["number"]: row["reply"] for row in rows if row["policy"] == "prefix"}
    assert all(row["same_reply"] == (row["reply"] == exact[row["number"]]) for row in rows)
    return [(row["number"], row["policy"], exact[row["number"]]) for row in rows]


def test_one_command_sweeps_policies_sizes_and_settings_and_a_threshold_takes_effect(kvcomm, command, tmp_path):
    found = summaries(kvcomm(*command, "--policy", "anchor", "--threshold", "0,1", "--agents", "2,3", "--json"))
    assert [(row["team"], row["policy"], row["reusing_calls"] > 0) for row in found] == [
        (f"pair, chain, {size} agents", policy, policy.endswith("1"))
        for size in (2, 3)
        for policy in ("prefix", "anchor:threshold=0", "anchor:threshold=1")
    ]
    assert [row["same_answer"]["value"] for row in found if not row["reused_tokens"]] == [1] * 4
    start = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert (start["config"]["seed"], start["planned"], start["machine"]["cores"] > 0) == (0, 24, True)
    assert "threshold=1" in start["config"]["policies"]["anchor:threshold=1"]
    assert {"kvcomm", "torch", "transformers", "python"} == set(start["machine"]["versions"])
    assert "anchor:threshold=1" in (tmp_path / "out.html").read_text()


def test_every_task_runs_with_its_shipped_team(kvcomm, data, model_folder, tmp_path, sandbox):
    files = ["gsm8k.jsonl", "mmlu.csv", "humaneval.jsonl", "hotpotqa.json", "squad.json", "own.csv"]
    inputs = [part for name in files for part in ("--input", f"{name.split('.')[0].upper()}={data / name}")]
    flags = ["--model", model_folder, "--max-new-tokens", 2, "--limit", "1,mmlu=2", "--policy", "dense", "--run-code"]
    found = summaries(kvcomm("bench", "sweep", *inputs, *flags, "--out", tmp_path / "out.jsonl", "--json"))
    assert [(row["task"], row["questions"], row["failed"], list(row["scores"])) for row in found] == [
        ("gsm8k", 1, 0, ["accuracy"]),
        ("mmlu", 2, 0, ["accuracy"]),
        ("humaneval", 1, 0, ["pass@1"]),
        ("hotpotqa", 1, 0, ["exact match", "F1"]),
        ("squad", 1, 0, ["exact match", "F1"]),
        ("own", 1, 0, ["accuracy"]),
    ]


def test_accuracy_and_agreement_are_those_of_the_stock_models_replies(llm, tmp_path):
    def stock(system, user):
        tokens = stock_tokens(llm, [{"role": "system", "content": system}, {"role": "user", "content": user}], 6)
        return llm.tokenizer.decode(tokens, skip_special_tokens=True)

    replies = [stock("dam fam", f"{text(n)}\n\nThe first's reply:\n{stock('bam', text(n))}") for n in range(4)]
    rows = [{"question": text(n), "answer": "other" if n == 3 else reply} for n, reply in enumerate(replies)]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    results = sweep(llm, {"own": tmp_path / "q.jsonl"}, ["rotate"], team=TEAM, progress=False)
    exact, rotated = results.summary()
    assert (exact["policy"], exact["scores"]["accuracy"]["value"], exact["speedup"]) == ("prefix", 0.75, 1)
    same = [row["reply"] == replies[row["number"] - 1] for row in results if row["policy"] == "rotate"]
    assert rotated["same_reply"]["value"] == sum(same) / 4 < 1
    assert rotated["reusing_calls"] == 0.5
    assert rotated["last_ttft"]["value"] < rotated["ttft"]["value"] < rotated["seconds"]["value"]


def test_a_question_that_fails_is_recorded_and_the_run_goes_on(llm, tmp_path):
    class Fragile(Policy):
        def plan(self, context):
            if len(context.tokens) > 300:
                raise IndexError("too many")
            return Plan(reuse=[Reuse(match) for match in context.matches])

    path = write_questions(tmp_path / "q.jsonl", 4, q1=text(1, 3000), q2=text(2, 400))
    results = sweep(llm, {"own": path}, [Fragile()], team=TEAM, progress=False)
    rows = [row for row in results if row["policy"] == "fragile"]
    assert [(row["error"] or "")[:20] for row in rows] == ["", "agent first: the pro", "IndexError: too many", ""]
    assert [row["same_answer"] for row in rows[1:3]] == [None, False]
    assert [(row["questions"], row["failed"]) for row in results.summary()] == [(4, 1), (4, 2)]
    assert llm.engine.stats()["open_requests"] == 0


@pytest.mark.slow
def test_a_killed_run_resumes_with_every_result_once(kvcomm, command, tmp_path):
    write_questions(tmp_path / "q.jsonl", 25)
    command, out = [*command, "--policy", "rotate"], tmp_path / "out.jsonl"
    with subprocess.Popen([Path(sys.executable).with_name("kvcomm"), *command], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (out.exists() and out.read_bytes().count(b"\n") > 3):
            time.sleep(0.01)
        process.kill()
    kept = out.read_bytes()
    assert "isn't finished" in kvcomm("bench", "report", out)[1]
    assert "resumed 1 time" in kvcomm(*command)[1]
    assert out.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    assert kvcomm(*command, "--out", tmp_path / "whole.jsonl")[0] == 0
    assert keys(out) == keys(tmp_path / "whole.jsonl")


@pytest.mark.parametrize(("rows", "extra"), [(0, 9), (1, 0), (2, -1), (2, 3), (4, 200)])
def test_a_file_that_is_cut_anywhere_resumes(kvcomm, finished, tmp_path, rows, extra):
    (command, first), out = finished, tmp_path / "out.jsonl"
    whole, content = keys(first), first.read_bytes()
    out.write_bytes(content[: sum(map(len, content.splitlines(True)[:rows])) + extra])
    assert kvcomm(*command, "--out", out)[0] == 0
    assert keys(out) == whole


def test_a_finished_run_loads_no_model_and_another_sweep_leaves_its_file_alone(kvcomm, command, tmp_path, request):
    first = kvcomm(*command, "--json")
    content = (tmp_path / "out.jsonl").read_bytes()
    request.getfixturevalue("no_weights")
    assert summaries(kvcomm(*command, "--json")) == summaries(first)
    changes = {"seed": ["--seed", 1], "policies": ["--max-kl", 1], "teams": ["--rounds", 2], "questions": ["--skip", 1]}
    for key, flags in changes.items():
        assert f"differs in its {key}" in kvcomm(*command, *flags)[2]
    assert (tmp_path / "out.jsonl").read_bytes() == content


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("my notes", "line 1: not a row"),
        ('{"version":1,"kind":"start"}\r{"version":1,"kind":"result"}\r', "line 1: not a row"),
        ('{"version": 2, "kind": "start"}\n', "format version 2 is unknown"),
    ],
)
def test_a_foreign_or_newer_file_is_refused_and_left_alone(kvcomm, command, tmp_path, no_weights, content, cause):
    (tmp_path / "out.jsonl").write_text(content)
    assert cause in kvcomm(*command)[2]
    assert (tmp_path / "out.jsonl").read_bytes() == content.encode()


def test_two_runs_never_write_to_one_file(kvcomm, command, tmp_path):
    with FileLock(tmp_path / "out.jsonl.lock"):
        assert "another run is writing" in kvcomm(*command)[2]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--input", "squid=x"], "unknown task 'squid'"),
        (["--input", "squad={data}/mmlu.csv"], "mmlu.csv, line 1"),
        (["--input", "humaneval={data}/humaneval.jsonl"], "--run-code"),
        (["--input", "other.jsonl"], "given twice"),
        (["--limit", "few"], "whole number"),
        (["--limit", "0"], "from 1 up"),
        (["--limit", "mmlu=3"], "no input for it"),
        (["--skip", "9"], "no questions after the first 9"),
        (["--sample"], "needs a limit"),
        (["--agents", "2,1000"], "size"),
        (["--agents", "two"], "--agents takes whole numbers"),
        (["--topology", "ring"], "unknown topology 'ring'"),
        (["--team", "own=review", "--agents", "2"], "has no `topology`"),
        (["--policy", "epic", "--max-kl", "0.1,0.2"], "--max-kl"),
        (["--threshold", "0.5,7"], "threshold"),
        (["--temperature", "-1"], "temperature"),
        (["--out", "report.html"], "results are JSON Lines"),
        (["--out", "/no/such/out.jsonl"], "a folder that exists"),
    ],
)
def test_a_mistake_is_one_line_before_the_weights_load(kvcomm, command, data, no_weights, tmp_path, flags, cause):
    status, out, err = kvcomm(*command, *(flag.format(data=data) for flag in flags))
    assert (status, out, err.count("\n"), (tmp_path / "out.jsonl").exists()) == (1, "", 1, False)
    assert cause in err


def test_policies_with_one_name_need_labels(llm, tmp_path):
    with pytest.raises(ConfigError, match="two policies are called 'epic'"):
        sweep(llm, {"own": write_questions(tmp_path / "q.jsonl", 1)}, [{"name": "epic"}, {"tokens": 2}], team=TEAM)


def test_sampling_follows_the_seed(llm, tmp_path):
    inputs = {"own": write_questions(tmp_path / "q.jsonl", 2)}
    first, again, other = (
        [row["reply"] for row in sweep(llm, inputs, "dense", team=TEAM, temperature=1, seed=seed, progress=False)]
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_each_question_and_round_has_its_own_draws_which_policies_share(llm, tmp_path):
    inputs = {"own": write_questions(tmp_path / "q.jsonl", 2, q1=text(0))}
    team = {"agents": [{"name": "one"}], "rounds": 2, "max_new_tokens": 6}
    rows = list(sweep(llm, inputs, ["prefix", "dense"], team=team, temperature=5, progress=False))
    said = [[call["text"] for call in row["calls"]] for row in rows]
    assert (said[0], said[2], len({*said[0], *said[2]})) == (said[1], said[3], 4)
    assert rows[0]["policy"] == "dense"


class Listed(Policy):
    def __init__(self, layers):
        self.layers = layers

    def plan(self, context):
        return Plan()


def test_resuming_notices_a_setting_that_is_a_list(llm, tmp_path):
    inputs, options = {"own": write_questions(tmp_path / "q.jsonl", 1)}, {"team": TEAM, "out": tmp_path / "out.jsonl"}
    sweep(llm, inputs, [Listed([1])], **options)
    with pytest.raises(ConfigError, match="differs in its policies"):
        sweep(llm, inputs, [Listed([2])], **options)


def test_an_input_that_changes_stops_the_run_until_it_is_put_back(llm, tmp_path, monkeypatch):
    path, add = write_questions(tmp_path / "q.jsonl", 3), Journal.add
    monkeypatch.setattr(Journal, "add", lambda journal, row: (add(journal, row), write_questions(path, 4)))
    with pytest.raises(InvalidRequest, match="changed during the run"):
        sweep(llm, {"own": path}, "dense", team=TEAM, out=tmp_path / "out.jsonl")
    monkeypatch.setattr(Journal, "add", add)
    results = sweep(llm, {"own": write_questions(path, 3)}, "dense", team=TEAM, out=tmp_path / "out.jsonl")
    assert [row["number"] for row in results] == [1, 2, 3]


def test_a_sandbox_that_breaks_stops_the_run_and_scores_nothing(llm, data, tmp_path, sandbox, monkeypatch):
    def broken(*_):
        raise SandboxError("no namespaces left")

    monkeypatch.setattr(HumanEval, "score", broken)
    with pytest.raises(SandboxError):
        sweep(llm, {"humaneval": data / "humaneval.jsonl"}, "dense", team=TEAM, run_code=True, out=tmp_path / "o.jsonl")
    assert list(Results(tmp_path / "o.jsonl")) == []


def test_the_table_says_how_many_questions_were_scored(kvcomm, command, tmp_path):
    (tmp_path / "q.jsonl").write_text('{"question": "bam", "answer": "dam"}\n{"question": "fam", "answers": "dam"}')
    assert "(1 scored)" in kvcomm(*command, "--policy", "dense")[1]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_questions_that_have_run(make_llm, tmp_path, monkeypatch):
    llm, team = make_llm(config={"memory": 0}), {"agents": [{"name": "one"}], "max_new_tokens": 1}
    add = Journal.add

    def held_at_the_last_of(count):
        path = write_questions(tmp_path / "q.jsonl", count, **{f"q{n}": text(n, 300) for n in range(count)})
        held = []

        def add_and_measure(journal, row):
            add(journal, row)
            if getattr(row, "number", None) == count:
                gc.collect()  # which also empties Python's own free lists
                held.append(tracemalloc.get_traced_memory()[0])

        monkeypatch.setattr(Journal, "add", add_and_measure)
        tracemalloc.start()
        try:
            sweep(llm, {"own": path}, "dense", team=team, progress=False)
        finally:
            tracemalloc.stop()
        return held[0]

    held_at_the_last_of(2)
    # The further questions' text alone is 240 kB, and their results 1 MB.
    assert held_at_the_last_of(220) - held_at_the_last_of(20) < 150_000


def test_intervals_are_wilsons_and_the_normal_one():
    right, times = Mean(), Mean()
    for value in [1] * 81 + [0] * 182:
        right.add(value)
    for value in (1, 2, 3, 6):
        times.add(value)
    assert right.share() == pytest.approx((0.308, 0.2553, 0.3662), abs=1e-4)  # Newcombe (1998), table II
    assert times.duration() == pytest.approx((3, 0.883, 5.117), abs=1e-3)


def test_results_of_format_1_keep_opening(data, tmp_path):
    results = Results(shutil.copy(data / "results-v1.jsonl", tmp_path))
    assert [(row["policy"], row["questions"], row["failed"]) for row in results.summary()] == [
        ("prefix", 2, 1),
        ("rotate", 2, 1),
    ]
    results.save(tmp_path / "rows.csv")
    rows = list(csv.DictReader((tmp_path / "rows.csv").open(encoding="utf-8-sig")))
    assert [float(row["reused_tokens"]) > 0 for row in rows] == [False, True, False, False]
    assert 'title="reused' in results._repr_html_()
