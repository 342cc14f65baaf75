"""What a person sees: help, and progress in a log."""

import re
import subprocess
import sys

import trl_agents as ta
from trl_agents._settings.run import GROUPS, RunSettings

from helpers import small

ENV = "CartPole-v1"
QUICK = {"backend": "eager", "envs": 2, "log_every": 60}


def test_help_has_the_flags_that_an_agent_uses_in_groups(cli):
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(
        RunSettings.names()
    )
    ppo, dqn, wgan = (cli(f"train {name} --help")[1] for name in ("ppo", "dqn", "wgan"))
    assert ["--rollout" in x for x in (ppo, dqn)] == [True, False]
    assert ["--buffer-size" in x for x in (ppo, dqn)] == [False, True]
    assert ["--envs" in x for x in (ppo, wgan)] == [True, False]
    assert ppo.index("agent options") < ppo.index("--clip X") < ppo.index("run options")


def test_a_reader_that_leaves_early_gets_no_traceback():
    command = [sys.executable, "-m", "trl_agents", "train", "--help"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_log_gets_plain_lines_with_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr("trl_agents._run.displays._SECONDS_BETWEEN_LINES", 0)
    ta.train(small("a2c"), ENV, steps=180, **QUICK)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3
    assert re.fullmatch(r"120/180 steps, return [\d.]+, [\d,]+ steps/s, 0:00:\d\d left", lines[1])
    ta.train(small("a2c"), ENV, steps=60, progress=False, **QUICK)
    assert capsys.readouterr().err == ""
