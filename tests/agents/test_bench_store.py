import json

import pytest

SMALL = ["--tokens", 256, "--segments", 100, "--repeats", 1]


def figures(kvcomm, model_folder, folder, *flags):
    status, out, err = kvcomm("bench", "store", "--model", model_folder, "--folder", folder, "--json", *SMALL, *flags)
    assert status == 0, err
    *rows, summary = map(json.loads, out.splitlines())
    assert (summary["kind"], summary["model"], list(folder.iterdir())) == ("summary", model_folder, [])
    return {(row["part"], row["figure"]): row["value"] for row in rows}


def test_the_parts_of_one_process_give_their_figures_and_leave_no_file(kvcomm, model_folder, tmp_path):
    found = figures(kvcomm, model_folder, tmp_path, "--part", "reads,writes,resolve", "--part", "Matching,qcfuse")
    assert list(dict.fromkeys(part for part, _ in found)) == ["reads", "writes", "resolve", "matching", "qcfuse"]
    assert all(value > 0 for (_, figure), value in found.items() if "added" not in figure)
    assert {("matching", "against 10 segments"), ("matching", "against 100 segments")} <= found.keys()


@pytest.mark.slow
def test_other_processes_give_the_dense_tokens_and_leave_no_value(kvcomm, model_folder, tmp_path, redis_server):
    found = figures(kvcomm, model_folder, tmp_path, "--part", "restart,handover", "--redis", redis_server.url)
    assert [value for (_, figure), value in found.items() if figure.startswith("same tokens")] == [100, 100, 100]
    assert redis_server.client.keys("*:value:*") == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--part", "all"], "no part 'all'"),
        (["--redis", "kv"], "--redis takes"),
        (["--folder", "/no/such"], "no folder"),
    ],
)
def test_a_mistake_is_one_line_before_the_weights_load(kvcomm, no_weights, flags, cause):
    status, out, err = kvcomm("bench", "store", *flags)
    assert (status, out, err.count("\n"), cause in err) == (1, "", 1, True)
