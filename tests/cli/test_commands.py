import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import trl_agents as ta

from helpers import assert_same, config_of, metrics_of

SHORT = "--steps 40 --backend eager --eval-episodes 1"
DQN = f"train dqn CartPole-v1 --warmup 20 {SHORT}"


@pytest.mark.slow
def test_train_eval_and_resume(cli):
    status, out, errors = cli(DQN, "--seeds", 2, "--vary", "lr=1e-4,1e-3")
    assert (status, errors) == (0, "")  # no progress bar, as this is no terminal
    assert "seed 1, lr 0.001: greedy return" in out
    folder = Path("runs/dqn-CartPole-v1")
    status, out, _ = cli("eval --json --episodes 3", folder)
    result = json.loads(out)
    assert (status, result["steps"], cli("eval --json --episodes 3", folder)[1]) == (0, 40, out)
    assert [(m["seed"], len(m["returns"])) for m in result["members"]] == [(0, 3), (1, 3)] * 2
    alone = json.loads(cli("eval --json --episodes 3 --member 2", folder)[1])
    assert alone["members"] == [result["members"][2]]
    assert cli("resume --steps 60", folder)[0] == 0
    assert cli("eval --checkpoint best", folder)[1].count("mean return") == 4
    assert (config_of(folder)["steps"], metrics_of(folder)[-1]["step"]) == (60, "60")
    assert cli(DQN)[1].splitlines()[1].endswith("dqn-CartPole-v1-2")


@pytest.mark.slow
def test_settings_are_layered(cli):
    Path("mine.toml").write_text("gamma = 0.5\ntau = 0.25\ncritic_lr = 0.5")
    cli(
        f"train ddpg Pendulum-v1 {SHORT} --config mine.toml --out a "
        "--gamma 0.75 --lr 0.1 --actor-lr 0.2"
    )
    config = config_of("a")
    assert [config[name] for name in ("gamma", "tau", "actor_lr", "critic_lr")] == [
        0.75,
        0.25,
        0.2,
        0.1,
    ]
    assert config["hidden"] == ta.ddpg.preset("Pendulum-v1").settings["hidden"] != [256, 128]
    cli(f"train ddpg Pendulum-v1 {SHORT} --no-preset --out b")
    assert config_of("b")["hidden"] == [256, 128]


@pytest.mark.slow
def test_a_runs_own_config_reproduces_it(cli):
    cli(
        DQN,
        *[
            "--no-preset",
            "--seed",
            "3",
            "--hidden",
            "8",
            "4",
            "--no-double",
            "--env-kwargs",
            "max_episode_steps=7",
            "--out",
            "a",
        ],
    )
    assert cli("train dqn CartPole-v1 --config a/config.toml --out b")[0] == 0
    assert config_of("a") == config_of("b")
    assert_same(ta.load("a"), ta.load("b"))
    assert metrics_of(Path("b"))[-1]["length"] == "7.0"


PLAIN = 'buffer_size = 100000\nbatch_size = 16\nloss = "smooth_l1"\nhidden = [8, 4]\n'


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + PLAIN.encode(),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("100000", "1e5").encode(),
        PLAIN.replace("100000", "100_000").encode(),
        PLAIN.replace("100000", '"1e5"').encode(),
        PLAIN.replace("_", "-").encode(),
        PLAIN.upper().encode(),
        PLAIN.replace("[8, 4]", '"8 4"').encode(),
    ],
)
def test_files_as_people_save_them(cli, content):
    Path("mine.toml").write_bytes(content)
    assert cli("train dqn Counter-v0 --steps 2 --backend eager --config mine.toml --out a")[0] == 0
    assert config_of("a").items() >= tomllib.loads(PLAIN).items()


def test_flags_as_people_type_them(cli):
    command = (
        "train DQN Counter-v0 --steps 1e1 --buffer_size 1_000 --backend EAGER --hidden 8,4 --out a"
    )
    assert (
        cli(command, "--env-kwargs", "length=5", "ending=truncated", "--env-kwargs", "rewards=[2]")[
            0
        ]
        == 0
    )
    assert config_of("a")["env_kwargs"] == {"length": 5, "ending": "truncated", "rewards": [2]}
    assert (config_of("a")["hidden"], metrics_of(Path("a"))[-1]["return"]) == ([8, 4], "10.0")


MODULE = """
import gymnasium, toy_envs
print("hello from the module")
gymnasium.register("{name}-v0", toy_envs.Counter)
"""


@pytest.mark.slow
def test_a_module_of_the_users_is_imported_but_never_from_a_run_folder(cli, monkeypatch):
    Path("my_envs.py").write_text(MODULE.format(name="Mine"))
    assert cli(f"train dqn my_envs:Mine-v0 {SHORT} --out a")[0] == 0
    assert json.loads(cli("eval a --json")[1])["members"][0]["returns"] == [3] * 10

    Path("a/smuggled.py").write_text(MODULE.format(name="Smuggled"))
    config = Path("a/config.toml")
    config.write_text(config.read_text().replace("my_envs:Mine", "smuggled:Smuggled"))
    monkeypatch.chdir("a")
    status, _, errors = cli("eval .")
    assert (status, "inside the run folder" in errors, "smuggled" in sys.modules) == (
        2,
        True,
        False,
    )


@pytest.mark.parametrize(
    "command",
    ["--help", "train --help", "eval -h", "resume -h", "benchmark -h"],
)
def test_help_does_not_import_torch(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trl_agents", *command.split()],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "usage" in done.stdout, " torch" in done.stderr) == (0, True, False)


def test_a_terminal_gets_a_progress_bar(cli, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    errors = cli(DQN, "--log-every", 20)[2]
    assert all(word in errors for word in ("40/40", "return", "steps/s"))
