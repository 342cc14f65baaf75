"""Writes the tutorial as a notebook."""

import re
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

ROOT = Path(__file__).parents[1]


def from_tutorial() -> nbformat.NotebookNode:
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    page = re.sub(r" This page is also\s\[a notebook\]\S+", "", page)
    page = re.sub(r"\]\((?=[\w-]+\.md)", "](../docs/", page)
    parts = re.split(r"```python\n(.*?)```", page, flags=re.DOTALL)
    cells = [
        (new_code_cell if number % 2 else new_markdown_cell)(part.strip(), id=f"cell-{number}")
        for number, part in enumerate(parts)
        if part.strip()
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel})


if __name__ == "__main__":
    nbformat.write(from_tutorial(), ROOT / "examples" / "tutorial.ipynb")
