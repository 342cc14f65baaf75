"""What earlier releases stored. These folders never change: if a test fails, write a migration."""

import importlib
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import trl_agents as ta
from trl_agents._base.naming import SHIPPED_RECIPES

from helpers import KEY, assert_close, config_of, metrics_of, transitions
from toy_envs import counted_episodes, named_entries

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1 = FIXTURES / "format-1"
OF_FORMAT_1 = [name for name in SHIPPED_RECIPES if name not in ("ippo", "mappo", "qmix", "xqc")]
WGAN_DATA = torch.arange(24.0).reshape(12, 2)
SEEN = torch.arange(36.0).reshape(12, 3) / 64
IQL_DATA = TensorDict({"observation": SEEN, "action": SEEN[:, :1]}, [12])
IQL_DATA["next"] = {"observation": -SEEN, "reward": SEEN[:, 1:2], "terminated": SEEN[:, :1] > 0.5}


@pytest.mark.slow(but=["wgan"])
@pytest.mark.parametrize("name", [*OF_FORMAT_1, "frames", "pure", "pure-team", "recurrent"])
def test_a_folder_of_format_1_opens_and_resumes(name, tmp_path):
    out = Path(shutil.copytree(FORMAT_1 / name, tmp_path / name))
    data = WGAN_DATA if name == "wgan" else None
    if "mpe2" in (out / "config.toml").read_text():
        pytest.importorskip("mpe2")
    given = {"env": data, "data": IQL_DATA if name == "iql" else None}
    steps, old_rows = int(ta.load(out)["counters", "steps"].max()), metrics_of(out)
    if data is None:
        assert ta.load(out, ta.load_agent(out), "best").shape == ta.load(out).shape
    resumed = ta.resume(out, steps=steps + 8, **given)
    *rows, last = metrics_of(out)
    assert rows[: len(old_rows)] == [dict.fromkeys(last, "") | x for x in old_rows]
    assert all(value for name, value in last.items() if name.startswith("grad_norm/"))
    shutil.rmtree(out / "checkpoints")
    (out / "metrics.csv").unlink()
    # A bias that batch normalisation cancels has only rounding for a gradient, and Adam follows
    # that at its full rate. So CrossQ's folder agrees only roughly with another processor's run.
    atol = 2e-2 if name == "crossq" else 2e-4
    assert_close(resumed.state, ta.resume(out, **given).state, atol=atol)  # as from the start


# What the release that wrote them gave, for two episodes of at most 30 steps.
RETURNS = {
    "a2c": [14, 13],
    "bicnet": [-58.577, -18.326],
    "crossq": [-226.935, -118.257],
    "ddpg": [-222.686, -116.699],
    "dqn": [[8, 9], [8, 9]],
    "frames": [8, 9],
    "iddpg": [-45.111, -27.937],
    "maddpg": [[0, 0], [-0.045, -10.763]],
    "ppo": [-161.002, -208.822],
    "pqn": [8, 9],
    "sac": [-226.383, -118.03],
    "td3": [-223.464, -116.326],
}


@pytest.mark.slow(but=["frames"])
@pytest.mark.parametrize("name", RETURNS)
def test_a_policy_of_format_1_plays_as_it_did(name):
    folder = FORMAT_1 / name
    config = tomllib.loads((folder / "config.toml").read_text())
    if "mpe2" in config["env"]:
        pytest.importorskip("mpe2")
    kwargs = {key: 30 if key.startswith("max") else x for key, x in config["env_kwargs"].items()}
    found = ta.evaluate(ta.load_agent(folder), ta.load(folder), config["env"], 2, env_kwargs=kwargs)
    found = list(found.values()) if isinstance(found, dict) else found
    np.testing.assert_allclose(found, RETURNS[name], atol=0.005)


# Runs of 24 steps with a checkpoint half way, and what their release gave for those episodes.
WITH_TWO_CHECKPOINTS = {
    "preset": [8, 9],
    "preset-ppo": [-160.427, -208.673],
    "recipe": [8, 9],
    "offline": [-211.777, -129.043],
}
SINCE_FORMAT_2 = {
    "ippo": [-28.089, -24.953],
    "mappo": [-27.903, -24.848],
    "mixed": [71.907, 9.28],
    "qmix": [-95.763, -95.955],
    "sac-discrete": [11, 9],
    "sac-gru": [-151.608, -244.634],
    "td3-gru": [-148.837, -246.384],
    "xqc": [-176.185, -262.941],
}
STORED = [(name, version) for name in WITH_TWO_CHECKPOINTS for version in (1, 2)]


@pytest.mark.slow(but=["recipe-2"])
@pytest.mark.parametrize(("name", "version"), [*STORED, *((name, 2) for name in SINCE_FORMAT_2)])
def test_a_run_plays_and_resumes_as_in_its_release(name, version, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES)
    out = shutil.copytree(FIXTURES / f"format-{version}" / name, tmp_path / name)
    given = {"data": FORMAT_1 / "episodes"} if name == "offline" else {}
    env, last = config_of(out)["env"], ta.load(out)
    agent = (
        importlib.import_module("stored_recipe").narrow(env)
        if name == "recipe"
        else ta.load_agent(out)
    )
    kwargs = config_of(out).get("env_kwargs", {}) | {"max_episode_steps": 30}
    found = ta.evaluate(agent, ta.load(out, agent), env, 2, env_kwargs=kwargs)
    np.testing.assert_allclose(found, (WITH_TWO_CHECKPOINTS | SINCE_FORMAT_2)[name], atol=0.005)
    own = [agent] if name == "recipe" else []
    again = ta.resume(out, *own, checkpoint="step:12", out=tmp_path / "again", **given).state
    longer = ta.resume(out, *own, steps=48, **given).state
    if "groups" in last:
        again, last, longer = (x["groups", "agent"] for x in (again, last, longer))
    assert_close(again.select("params", "counters"), last.select("params", "counters"), atol=2e-5)
    assert any(not x.equal(last["params", k]) for k, x in longer["params"].items())


@pytest.mark.parametrize("version", [1, 2])
def test_your_own_loop_learns_on_from_a_finished_preset_run(version):
    folder = FIXTURES / f"format-{version}" / "preset"
    state, batch = ta.load(folder), transitions("CartPole-v1", 4)
    after = ta.load_agent(folder).update(state, batch, KEY)[0]
    assert any(not x.equal(state["params", k]) for k, x in after["params"].items())


@pytest.mark.parametrize("version", [1, 2])
def test_a_sweep_of_a_preset_is_found_finished_and_its_runs_resume(version, cli):
    shutil.copytree(FIXTURES / f"format-{version}" / "preset-sweep", "sweep")
    ranking = Path("sweep/results.csv").read_text()
    assert "2 finished" in cli("sweep", FIXTURES / "sweep.toml", "--out", "sweep")[2]
    assert Path("sweep/results.csv").read_text() == ranking
    run = next(Path("sweep").glob("dqn-*"))
    assert ta.resume(run, steps=32).state["counters", "steps"] == 32


def test_a_setting_that_was_added_since_had_its_default():
    folder = FORMAT_1 / "a2c"
    own = {"env": "CartPole-v1", "preset": False, "hidden": config_of(folder)["hidden"]}
    assert "params" in ta.load(folder, ta.a2c(**own))
    with pytest.raises(ta.InputError, match="minibatches = 1, and this agent has 2"):
        ta.load(folder, ta.a2c(**own, minibatches=2))


def test_a_sweep_of_format_1_is_found_finished(cli):
    shutil.copytree(FORMAT_1 / "sweep", "sweep")
    ranking = Path("sweep/results.csv").read_text()
    assert "1 finished" in cli("sweep sweep/sweep.toml --out sweep")[2]
    assert Path("sweep/results.csv").read_text() == ranking


def test_a_run_with_an_entry_that_now_has_another_key_resumes(tmp_path):
    out = Path(shutil.copytree(FORMAT_1 / "named-entries", tmp_path / "run"))
    agent = ta.dqn(named_entries, preset=False, hidden=(4,), normalize=True)
    resumed = ta.resume(out, agent, named_entries, steps=24)
    settings = {"warmup": 10, "batch_size": 4, "buffer_size": 12, "backend": "eager"}
    assert_close(resumed.state, ta.train(agent, named_entries, steps=24, **settings).state)


def test_a_run_that_observed_a_counter_goes_on_with_it(tmp_path):
    out = Path(shutil.copytree(FORMAT_1 / "counter", tmp_path / "run"))
    run = ta.resume(out, env=counted_episodes, steps=24)
    assert run.state["counters", "updates"] == 6
