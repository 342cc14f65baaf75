"""A run that was edited: its configuration, its task, its state."""

import dataclasses
import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import trl_agents as ta

from helpers import assert_same, metrics_of, small

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
QUICK = {"steps": 6, "warmup": 100, "backend": "eager", "eval_every": 0}


def edit(folder, old, new):
    config = Path(folder, "config.toml")
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.*")}


@pytest.mark.parametrize("new", ['activation = "tanh"', "ACTIVATION = 'Tanh'"])
def test_eval_refuses_an_edit_of_what_was_trained(cli, new):
    shutil.copytree(FIXTURES / "ddpg", "run")
    assert cli("eval run --episodes 1")[::2] == (0, "")
    edit("run", 'activation = "relu"', new)
    status, _, errors = cli("eval run --episodes 1")
    assert (status, "activation = tanh, not relu" in errors) == (2, True)


def test_so_do_export_load_agent_and_a_warm_start(cli):
    ta.train(small("ddpg", activation="tanh"), "Pendulum-v1", out="run", **QUICK)
    edit("run", 'activation = "tanh"\n', "")  # which leaves the default
    for line in ("export run --out policy.pt2", "train ddpg Pendulum-v1 --from run --out next"):
        status, _, errors = cli(line)
        assert (status, "activation = relu, not tanh" in errors) == (2, True)
    assert not any(map(Path.exists, map(Path, ("policy.pt2", "next"))))
    with pytest.raises(ta.InputError, match="activation = relu, not tanh"):
        ta.load_agent("run")


@pytest.mark.slow
def test_another_spelling_is_no_edit_and_an_edited_environment_is_played(cli):
    shutil.copytree(FIXTURES / "dqn", "run")
    edit("run", "epsilon_steps = 10000", 'Epsilon-Steps = "1e4"')
    edit("run", "format = 1", 'format = "1"')
    assert cli("eval run --episodes 1")[::2] == (0, "")
    edit("run", "max_episode_steps = 7", "max_episode_steps = 3")
    out = cli("eval run --episodes 1 --json")[1]
    assert json.loads(out)["members"][0]["returns"] == [3]


def test_a_setting_that_is_newer_than_the_run_cannot_be_slipped_in(cli):
    shutil.copytree(FIXTURES / "ddpg", "run")
    edit(
        "run", "format = 1", 'format = 1\nwrappers = ["gymnasium.wrappers:RecordEpisodeStatistics"]'
    )
    status, _, errors = cli("resume run --steps 20")
    assert (status, "trained with wrappers = []" in errors) == (2, True)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: "CartPole-v0", "CartPole-v1, and a resume can't change that to CartPole-v0"),
        (lambda: gym.make("CartPole-v0"), "can't change that to CartPole-v0"),
        (lambda: lambda: gym.make("CartPole-v0"), "can't change that to CartPole-v0"),
        (lambda: gym.make("CartPole-v1", max_episode_steps=9), "max_episode_steps = 500"),
    ],
)
def test_a_resume_refuses_another_task(tmp_path, other, words):
    ta.train(small("dqn"), "CartPole-v1", out=tmp_path, **QUICK)
    before = files_of(tmp_path)
    with pytest.raises(ta.InputError, match=words):
        ta.resume(tmp_path, env=other(), steps=9)
    assert files_of(tmp_path) == before


def test_another_task_is_refused_in_the_file_and_for_a_stored_run(cli):
    ta.train(small("dqn"), "CartPole-v1", out="run", **QUICK)
    edit("run", "CartPole-v1", "CartPole-v0")
    assert "can't change that to CartPole-v0" in cli("resume run --steps 9")[2]
    assert cli("eval run --episodes 1")[0] == 0
    shutil.copytree(FIXTURES / "dqn", "old")
    with pytest.raises(ta.InputError, match="can't change that to CartPole-v0"):
        ta.resume("old", env="CartPole-v0", steps=20)


def test_the_same_task_from_a_factory_keeps_its_name_and_a_changed_one_is_refused(tmp_path):
    ta.train(small("ddpg"), "Pendulum-v1", out=tmp_path, **QUICK)
    ta.resume(tmp_path, env=lambda: gym.make("Pendulum-v1"), steps=7)
    assert 'env = "Pendulum-v1"' in (tmp_path / "config.toml").read_text()
    with pytest.raises(ta.InputError, match=r"change that to Pendulum-v1\(g=1\.62\)"):
        ta.resume(tmp_path, env=gym.make("Pendulum-v1", g=1.62), steps=8)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 2])
def test_an_edited_state_is_saved_and_does_not_pass_for_the_best(tmp_path, seeds):
    settings = QUICK | {"eval_every": 4, "eval_episodes": 1, "seeds": seeds}
    run = ta.train(small("dqn"), "CartPole-v1", **settings)
    best = run.best.clone()
    run.state["params"].zero_()
    ta.save(run, tmp_path)
    assert not any(weight.any() for weight in ta.load(tmp_path)["params"].values(True, True))
    assert_same(ta.load(tmp_path, checkpoint="best"), best)
    assert_same(ta.resume(tmp_path, steps=8).state["params"], run.state["params"])
    assert [row["step"] for row in metrics_of(tmp_path)][::seeds] == ["4", "8"]


def test_every_other_edit_of_a_run_is_saved_or_named(tmp_path):
    settings = QUICK | {"eval_every": 4, "eval_episodes": 1}
    run = ta.train(small("dqn"), "CartPole-v1", **settings)
    run.best["params"].apply_(torch.ones_like)
    run.replay[2] = run.replay[2].set(("next", "reward"), torch.tensor([9.0]))
    run.metrics[-1]["note"] = "mine"
    ta.save(run, tmp_path / "a")
    assert_same(ta.load(tmp_path / "a", checkpoint="best"), run.best)
    assert metrics_of(tmp_path / "a")[-1]["note"] == "mine"
    assert ta.resume(tmp_path / "a", out=tmp_path / "b").replay[2]["next", "reward"] == 9

    wider = small("dqn", hidden=(3,)).init(ta.random.key(0))
    with pytest.raises(ta.InputError, match=r"run\.state no longer fits"):
        ta.save(dataclasses.replace(run, state=wider), tmp_path / "c")
    assert not (tmp_path / "c").exists()
    run.replay.extend(run.replay[:2].exclude("index").clone())
    with pytest.raises(ta.InputError, match="gained or lost rows"):
        ta.save(run, tmp_path / "d")


@pytest.mark.parametrize(
    "text",
    [
        "hidden = " + "[" * 5000 + "]" * 5000,
        "env_kwargs = " + "{a = " * 5000 + "1" + "}" * 5000,
        "[env_kwargs" + ".a" * 5000 + "]",
        "env_kwargs" + ".a" * 900 + " = 1",
    ],
    ids=["lists", "tables", "heading", "key"],
)
@pytest.mark.parametrize("command", ["train dqn CartPole-v1 --config", "sweep"])
def test_deeply_nested_toml_is_refused_by_name(cli, command, text):
    Path("deep.toml").write_text(text)
    status, _, errors = cli(command, "deep.toml")
    assert (status, "deep.toml is nested too deeply" in errors, "100" in errors) == (2, True, True)


def test_deeply_nested_arguments_are_refused_too(cli):
    status, _, errors = cli("train dqn CartPole-v1 --env-kwargs", "a=" + "[" * 5000 + "]" * 5000)
    assert (status, "nested too deeply" in errors) == (2, True)
    endless = []
    endless.append(endless)
    with pytest.raises(ta.InputError, match="env_kwargs is nested too deeply"):
        ta.train(small("dqn"), lambda a: gym.make("CartPole-v1"), env_kwargs={"a": endless})
