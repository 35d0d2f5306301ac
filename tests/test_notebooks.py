from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"

# What each notebook's text says, as code that runs after its last cell.
CLAIMS = {
    "quick_start": "assert 0 == exact.report.reused_tokens < shared.report.reused_tokens",
    "why_kv_differs": """
keys, values = ({name: each.mean(1) for name, each in error[side].items()} for side in ("keys", "values"))
assert keys["rotation"][0] < 1e-4 < keys["rotation"].mean() < keys["copied"].mean() / 2
assert torch.allclose(values["rotation"], values["copied"], atol=1e-4)
assert values["regression"].mean() < values["rotation"].mean()
assert error["values"]["rotation"][:, :8].mean() > error["values"]["rotation"][:, 8:].mean()
""",
    "your_own_policy": """
assert "." in [span.text for span in call.report.spans if span.kind == "computed"]
rows = {row["policy"]: row for row in results.summary()}
assert 0 < rows["ours"]["reused_tokens"] < rows["rotate"]["reused_tokens"] and not rows["ours"]["failed"]
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.ipynb")))
def test_a_notebook_runs_shows_a_coloured_prompt_and_bears_out_its_text(name):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[name]))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": FOLDER}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any('title="reused' in each.get("text/html", "") for each in shown)
    assert sum("image/png" in each for each in shown) == (2 if name == "why_kv_differs" else 0)
