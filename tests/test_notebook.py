"""The tutorial's notebook, under a real kernel."""

import runpy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOK = ROOT / "examples" / "tutorial.ipynb"
SHORTENED = """
import trl_agents as ta
whole = ta.train
def short(*args, seeds=1, **settings):
    few = {"steps": 128, "envs": 2, "seeds": min(seeds, 2), "backend": "eager"}
    return whole(*args, **settings | few)
ta.train, ta.check = short, lambda agent, env: None
"""


def test_the_notebook_says_what_the_tutorial_does():
    made = runpy.run_path(str(ROOT / ".ci" / "notebook.py"))["from_tutorial"]()
    assert nbformat.read(NOTEBOOK, 4).cells == made.cells, "Run: python .ci/notebook.py"


@pytest.mark.slow
def test_the_notebook_runs_and_so_does_a_cell_again(tmp_path):
    notebook = nbformat.read(NOTEBOOK, 4)
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    again = [x for x in code if any(word in x for word in ("class Chase", "seeds=32"))]
    notebook.cells = [nbformat.v4.new_code_cell(x) for x in (SHORTENED, *code, *again)]
    NotebookClient(
        notebook, kernel_name="python3", resources={"metadata": {"path": tmp_path}}
    ).execute()
    first, second = (cell.outputs for cell in notebook.cells if "seeds=32" in cell.source)
    for outputs in (first, second):
        shown = [output.data for output in outputs if "data" in output]
        assert any('<progress value="128" max="128">' in x.get("text/html", "") for x in shown)
        assert sum("image/png" in x for x in shown) == 1
    assert first[-1].data["image/png"] == second[-1].data["image/png"]
