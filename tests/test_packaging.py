"""The package as users get it: installed outside the checkout."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def pip(*arguments):
    subprocess.check_call([sys.executable, "-m", "pip", *arguments, "-q", "--no-deps"])


def install(source, target):
    pip("install", "--target", target, source)
    assert (target / "trl_agents/losses/__init__.py").is_file()
    assert not (target / "losses").exists()

    def run(*arguments):
        program = [sys.executable, target / "bin" / "trl-agents", *arguments]
        environment = os.environ | {"PYTHONPATH": str(target)}
        return subprocess.check_output(program, cwd=target.parent, env=environment, text=True)

    return run


@pytest.mark.long
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_learns_cartpole_and_trains_a_cheetah(kind, tmp_path):
    source = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        subprocess.check_call(["git", "clone", "-q", ROOT, tmp_path / "clone"])
        pip("wheel", "-w", tmp_path, tmp_path / "clone")
        shutil.rmtree(tmp_path / "clone")
        (source,) = tmp_path.glob("*.whl")
    run = install(source, tmp_path / "site")
    (tmp_path / "losses.py").write_text("raise SystemExit('a user has a losses.py of their own')")
    assert "on the compiled backend" in run("train", "dqn", "pure/CartPole-v1", "--out", "run")
    returns = json.loads(run("eval", "run", "--json"))["members"][0]["returns"]
    assert statistics.fmean(returns) >= 475
    cheetah = run("train", "ppo", "pure/HalfCheetah-v5", "--steps", "10000", "--out", "cheetah")
    assert "on the compiled backend" in cheetah


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        path.parent for path in (ROOT / "trl_agents").rglob("*") if path.suffix in (".py", ".toml")
    }
    found = {".".join(folder.relative_to(ROOT).parts) for folder in folders}
    assert set(listed) == found | {"trl_agents.losses"}
