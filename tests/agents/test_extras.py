import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from kvcomm_agents import Results

EXTRAS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def declared(extra):
    own = set(map(Requirement, EXTRAS[extra]))
    inner = (declared(name) for each in own if each.name == "kvcomm" for name in each.extras)
    return {each for each in own if each.name != "kvcomm"}.union(*inner)


@pytest.mark.parametrize(
    ("arguments", "module", "extra"),
    [
        ("serve", "uvicorn", "serve"),
        ("serve", "httpx", "serve"),
        ("serve --replicas 2", "ray", "ray"),
        ("bench serve", "prometheus_client", "serve"),
        ("bench quality gsm8k --input gsm8k.jsonl --plot plot.png", "matplotlib", "plot"),
    ],
)
def test_a_missing_extra_names_this_interpreters_pip_and_the_extras_own_requirements(
    kvcomm, monkeypatch, data, no_weights, arguments, module, extra
):
    monkeypatch.chdir(data)
    monkeypatch.setitem(sys.modules, module, None)
    status, out, err = kvcomm(*arguments.split())
    cause, _, command = err.partition("; install that with: ")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause == f"kvcomm: this needs {module}, of the extra kvcomm[{extra}]"
    assert shlex.split(command)[:4] == [sys.executable, "-m", "pip", "install"]
    assert set(map(Requirement, shlex.split(command)[4:])) == declared(extra)


def test_a_report_without_matplotlib_has_its_tables_and_says_how_to_get_plots(monkeypatch, data):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    page = Results(data / "results-v1.jsonl")._repr_html_()
    assert ("<table>" in page, "<img" in page) == (True, False)
    assert "Plots need matplotlib, of the extra kvcomm[plot]; install that with: " in page


def test_a_saved_report_without_matplotlib_names_no_interpreter(monkeypatch, data, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.warns(UserWarning, match="install that with: "):
        Results(data / "results-v1.jsonl").save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert ("Plots need matplotlib" in page, sys.executable in page) == (True, False)
