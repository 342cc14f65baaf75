"""What happens on a torch in which a private name has moved."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import trl_agents as ta
from trl_agents._base import versions
from trl_agents._base.errors import Notice
from trl_agents._torch import private

from helpers import quick, small

ROOT = Path(__file__).parents[2]
RANGE = "is tested on 2.11 to 2.16."


def test_no_other_file_names_a_private_part_of_torch():
    pattern = r"\btorch(\.\w+)*\.(_[A-Za-z]|experimental)|from torch\S* import.*\b_[A-Za-z]"
    files = (ROOT / "trl_agents").rglob("*.py")
    found = [
        (file.name, line)
        for file in files
        for line in file.read_text("utf-8").splitlines()
        if file.name != "private.py" and re.search(pattern, line)
    ]
    assert found == []


def test_each_name_on_demand_is_there_and_is_used():
    source = "".join(x.read_text("utf-8") for x in (ROOT / "trl_agents").rglob("*.py"))
    for name in private.ON_DEMAND:
        assert getattr(private, name) is not None
        assert re.search(rf"\bprivate\.{name}\b", source), name


@pytest.mark.parametrize("name", ["default_cache_dir", "compile_fx_inner", "inductor_config"])
def test_without_a_part_of_inductor_a_slower_backend_works(name, monkeypatch):
    def function(x):
        return x.sin() * factor

    monkeypatch.setitem(private.ON_DEMAND, name, "torch._inductor.gone:name")
    x, factor = torch.arange(3.0), 1 + torch.Generator().seed() % 2**20 / 2**20  # not in the cache
    with pytest.warns(Notice, match=f"has moved .*gone.* {RANGE} Using the traced backend"):
        torch.testing.assert_close(ta.jit(function, "auto")(x), function(x))
    with pytest.raises(ta.InputError, match=RANGE):
        ta.jit(function, "compiled")(x)


@pytest.mark.slow
def test_without_a_name_that_all_backends_need_the_error_has_the_range():
    program = """
import sys, torch, torchrl
del torch._C._storage_Use_Count
from trl_agents._cli.main import run
sys.exit(run(["train", "dqn", "CartPole-v1", "--backend", "eager"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 2
    assert re.fullmatch(f"error: .*_storage_Use_Count.* {RANGE}\n", done.stderr)


@pytest.mark.parametrize(("version", "notes"), [("2.16.1+cu130", 0), ("2.17.0a0", 1), ("3.0", 1)])
def test_an_error_names_a_torch_that_is_untested(version, notes, monkeypatch):
    def failing(rows):
        monkeypatch.setattr(torch, "__version__", version)
        raise KeyError("anything")

    settings = quick("dqn") | {"steps": 8, "log_every": 4, "backend": "eager"}
    with pytest.raises(KeyError) as caught:
        ta.train(small("dqn"), "CartPole-v1", callback=failing, **settings)
    expected = [f"This is torch {version}, and trl-agents {RANGE}"] * notes
    assert getattr(caught.value, "__notes__", []) == expected


def test_the_range_is_the_declared_and_the_documented_one():
    oldest, newest = (".".join(map(str, x)) for x in (versions.OLDEST, versions.NEWEST))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert f"torch>={oldest}" in project["dependencies"]
    assert re.search(f"torch {oldest}.* {newest}", (ROOT / "README.md").read_text("utf-8"))
