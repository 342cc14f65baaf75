import shutil
import tomllib
from importlib import resources
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.wrappers import TimeLimit

import trl_agents as ta
from trl_agents._base.naming import SHIPPED_RECIPES
from trl_agents._settings.config import layered
from trl_agents._settings.presets import Presets
from trl_agents._settings.run import RunSettings
from trl_agents._store.folder import RunFolder

from helpers import assert_same, config_of

EAGER = "--backend eager --eval-every 0"
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.mark.parametrize("name", [name for name in SHIPPED_RECIPES if name != "wgan"])
def test_every_preset_is_valid(name):
    recipe = getattr(ta, name)
    file = f"{'teams' if name in ('bicnet', 'iddpg', 'maddpg') else name}.toml"
    tasks = Presets(resources.files("trl_agents.recipes.presets") / file).names
    assert tasks
    for task in tasks:
        own, of_run = layered(recipe.schema, recipe.preset(task).settings)
        run = RunSettings.for_agent(recipe.experience, recipe.run_defaults, of_run)
        values = recipe.values(own, run)
        assert values["hidden"] == recipe.Settings(**values).hidden
        if "minibatches" in own:  # it divides the preset's own rollout
            assert values["minibatches"] == own["minibatches"].most


@pytest.mark.slow(but=["ppo-pure/Pendulum-v1-Pendulum-v1-torch"])
@pytest.mark.parametrize(
    ("names", "env", "preset", "needs"),
    [
        ("ppo sac td3 ddpg crossq xqc", "Hopper-v5", "MuJoCo", "mujoco"),
        ("dqn pqn ppo", "MinAtar/Breakout-v1", "MinAtar/*", "minatar"),
        ("pqn a2c ppo", "pure/MountainCar-v0", "discrete actions", "torch"),
        ("a2c ppo sac crossq", "MountainCarContinuous-v0", "continuous actions", "torch"),
        ("ppo", "pure/Pendulum-v1", "Pendulum-v1", "torch"),
    ],
)
def test_the_command_says_which_preset_it_used(cli, names, env, preset, needs):
    pytest.importorskip(needs)
    for name in names.split():
        status, out, _ = cli(f"train {name} {env} --steps 16 {EAGER} --out {name}")
        assert (status, out.splitlines()[0]) == (
            0,
            f"Training {name} with the preset for {preset}.",
        )
        assert config_of(name)["lr_decay_updates"] == "100%"


@pytest.mark.parametrize(("name", "batch"), [("dqn", 128), ("sac", 256), ("a2c", 64), ("ppo", 64)])
def test_torchrls_settings_are_one_flag(cli, name, batch):
    status, out, _ = cli(f"train {name} CartPole-v1 --preset torchrl --steps 16 {EAGER} --out run")
    s = config_of("run")
    assert (status, out.splitlines()[0]) == (0, f"Training {name} with the preset for torchrl.")
    assert (s.get("batch_size") or s["envs"] * s["rollout"] / s["minibatches"]) == batch
    assert "has no preset for torch." in cli(f"train {name} CartPole-v1 --preset torch")[2]


def test_a_named_preset_overrides_an_earlier_run_and_a_runs_file_has_its_name(cli):
    short = f"dqn CartPole-v1 --steps 16 {EAGER}"
    cli(f"train {short} --no-preset --hidden 120 84 --name mine --out first")
    assert cli(f"train {short} --from first --preset torchrl --out second")[0] == 0
    assert (config_of("second")["lr"], config_of("second")["batch_size"]) == (2.5e-4, 128)
    cli("train dqn CartPole-v1 --config first/config.toml --seed 1 --out third")
    assert config_of("third")["provenance"]["name"] == "mine"


def test_without_a_preset_the_defaults_hold(cli):
    out = cli(f"train iql MountainCarContinuous-v0 --steps 4 {EAGER}")[1]
    assert "with no preset" in out
    assert "preset" not in cli(f"train ppo MountainCar-v0 --steps 8 {EAGER} --no-preset --out a")[1]
    for settings in (config_of("a"), ta.ppo("MountainCar-v0", preset=False).traits.origin.values):
        assert (settings["normalize_returns"], settings["lr_decay_updates"]) == (False, 0)


@pytest.mark.slow(but=["a2c CartPole-v1 --steps 70 --envs 3"])
@pytest.mark.parametrize(
    "flags",
    [
        "dqn CartPole-v1 --steps 50 --warmup 11 --update-every 4 --updates 2",
        "dqn Acrobot-v1 --steps 24 --warmup 8 --envs 4",
        "a2c CartPole-v1 --steps 70 --envs 3",
        "ppo Pendulum-v1 --steps 36 --envs 2 --rollout 6 --epochs 2",  # no multiple of its 16
    ],
)
def test_a_presets_rate_runs_out_with_the_run(cli, flags):
    assert cli(f"train {flags} {EAGER} --out run")[0] == 0
    state = RunFolder("run").read_checkpoint("latest").tensors["state"]
    assert state["hyper"]["loss.lr_steps"] == state["optimizers"]["loss"]["count"]


@pytest.mark.slow
def test_a_share_is_stored_as_one_and_flags_win(cli):
    cli(f"train dqn CartPole-v1 --steps 50 --lr-decay-updates 7 {EAGER} --out run")
    assert cli("resume run --steps 100")[0] == 0
    assert [config_of("run")[name] for name in ("epsilon_steps", "lr_decay_updates")] == ["16%", 7]


def test_an_agent_from_python_is_fitted_to_its_run_and_resumes(tmp_path):
    agent = ta.a2c("CartPole-v1")
    settings = {"steps": 80, "backend": "eager", "checkpoint_every": 40, "eval_every": 0}
    whole = ta.train(agent, "CartPole-v1", out=tmp_path / "run", **settings)
    assert whole.checkpoint.tensors["state"]["hyper"]["loss.lr_steps"] == 2
    again = ta.resume(tmp_path / "run", agent, checkpoint="step:40", out=tmp_path / "again")
    assert_same(again.state, whole.state)


def test_python_takes_the_general_preset_or_one_that_is_named():
    assert ta.ppo("MountainCar-v0").traits.origin.values["normalize_returns"]
    assert ta.ppo(TimeLimit(gym.make("CartPole-v1"), 3)).traits.origin.values["gamma"] == 0.98
    assert ta.ppo("Pendulum-v1", preset="MuJoCo").traits.origin.values["fresh_advantages"]


def test_a_run_from_before_a_preset_keeps_its_meaning(cli):
    shutil.copytree(FORMAT_1 / "ppo", "old")
    assert cli("train ppo Pendulum-v1 --config old/config.toml --out same")[0] == 0
    assert cli(f"train ppo Pendulum-v1 --from old --steps 8 {EAGER} --out further")[0] == 0
    assert config_of("same").items() >= (config_of("old") | {"format": 2}).items()
    for folder in ("same", "further"):
        assert (config_of(folder)["normalize_returns"], config_of(folder)["first_sigma"]) == (
            False,
            1,
        )


@pytest.mark.slow
def test_a_preset_from_python_is_the_command_lines(cli):
    assert cli("train dqn CartPole-v1 --steps 8 --gamma 0.5 --backend eager --out shell")[0] == 0
    for name, env in (("id", "CartPole-v1"), ("instance", gym.make("CartPole-v1"))):
        agent = ta.dqn(env, gamma=0.5)
        ta.train(agent, "CartPole-v1", steps=8, backend="eager", out=name)
        assert Path(name, "config.toml").read_text() == Path("shell/config.toml").read_text()
    assert tomllib.loads(Path("id/config.toml").read_text())["n_step"] == 10
    agent = ta.sac("MountainCarContinuous-v0", preset="Pendulum-v1", actor_lr=0.5)
    assert (agent.traits.origin.settings.actor_lr, agent.traits.run_defaults["steps"]) == (
        0.5,
        20_000,
    )
    assert ta.ppo("MountainCar-v0").traits.origin.settings.normalize_returns
