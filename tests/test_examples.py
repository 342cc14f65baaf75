"""Every example, shortened, and all the Python in the README and the docs."""

import re
import runpy
from pathlib import Path

import pytest

import trl_agents as ta
from trl_agents._base.naming import SHIPPED_RECIPES
from trl_agents._settings.run import RunSettings

ROOT = Path(__file__).parents[1]
SHORT = {
    "dqn": {"steps": 1020, "seeds": 2},
    "ddpg_many_envs": {"steps": 1040},
    "ddpg_huber": {"steps": 1020, "env": "Pendulum-v1", "save_every": 2},
    "a2c": {"steps": 200},
    "wgan": {"steps": 2},
    "data_sampler": {"steps": 102, "seeds": 1},
    "data_generator": {"steps": 4, "seeds": 1},
    "dqn_atari": {"steps": 12, "warmup": 4, "max_eval_steps": 5},
    "bicnet": {"steps": 1016, "episodes": 2},
    "predator_prey": {"steps": 1008, "episodes": 2},
    "own_environment": {"steps": 512, "seeds": 2},
    "pure_run": {"rollouts": 4, "seeds": 2},
    "memory": {"steps": 512},
    "hindsight": {"steps": 1024},
    "from_parts": {"steps": 1020},
    "new_loss": {"steps": 1020},
    "collect_gymnasium": {"steps": 40, "warmup": 20},
    "collect_torchrl": {"steps": 32, "rollout": 16},
    "collect_async": {"steps": 20, "frames": 5},
}


EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.stem != "digits"]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    runpy.run_path(str(path))["main"](backend="traced", **SHORT[path.stem])
    assert re.search(
        r"(Mean return|Test accuracy|Smallest share).*: \[? *-?\d", capsys.readouterr().out
    )


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


# The tutorial runs as a notebook.
PAGES = [ROOT / "README.md", *(x for x in sorted(ROOT.glob("docs/*.md")) if x.stem != "tutorial")]


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.stem)
def test_the_code_in_a_page(page, tmp_path, monkeypatch):
    """Runs are cut short and nothing is compiled. The rest is as it is written."""
    monkeypatch.chdir(tmp_path)
    train, resume, jit = ta.train, ta.resume, ta.jit
    monkeypatch.setattr(
        ta, "train", lambda *a, **k: train(*a, **k | {"steps": 1016, "backend": "traced"})
    )
    monkeypatch.setattr(ta, "resume", lambda *a, **k: resume(*a, **k | {"steps": 1024}))
    monkeypatch.setattr(ta, "jit", lambda function: jit(function, "traced"))
    names = {}
    for block in code_of(page):
        exec(compile(block, page.name, "exec"), names)
    assert isinstance(names["agent"], ta.Agent)


def test_the_docs_name_every_setting_and_export():
    text = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    settings = {name for recipe in SHIPPED_RECIPES for name in getattr(ta, recipe).schema.names}
    settings |= set(RunSettings.names())
    # A setting has a row of its own, and `ta.training` doesn't stand for `ta.train`.
    tables = (ROOT / "docs" / "settings.md").read_text()
    assert settings - set(re.findall(r"^\| `(\w+)`", tables, re.MULTILINE)) == set()
    assert set(ta.__all__) - set(re.findall(r"(?<![\w.])ta\.(\w+)", text)) == set()
    assert all(getattr(ta, name) for name in ta.__all__)
