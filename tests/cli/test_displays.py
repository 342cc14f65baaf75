"""What a person sees: help, progress in a log, and a figure from Python."""

import re
import subprocess
import sys

import pandas as pd
import pytest

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._settings.run import GROUPS, RunSettings
from trl_agents._tools.plot.curves import read_curves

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


def test_plot_draws_runs_and_folders_alike(tmp_path):
    saved = ta.train(small("a2c"), ENV, steps=180, out=tmp_path, eval_every=0, **QUICK)
    other = ta.train(small("a2c"), ENV, steps=180, seed=1, **QUICK)
    table = pd.DataFrame(saved.metrics)
    for run in (saved, tmp_path, str(tmp_path)):
        (line,) = ta.plot(run, y="entropy").axes[0].lines
        assert line.get_xydata().tolist() == table[["step", "entropy"]].to_numpy().tolist()
    with pytest.warns(Notice, match="Below 10 seeds"):
        (line,) = ta.plot(tmp_path, other).axes[0].lines
    assert line.get_label() == "a2c (n=2)"
    for mistake, words in (([[saved]], "an argument of its own"), ([], "takes runs")):
        with pytest.raises(ta.InputError, match=words):
            ta.plot(*mistake)
    with pytest.raises(ta.InputError, match="Did you mean 'return'"):
        ta.plot(saved, y="returns")


def test_a_short_last_row_does_not_make_the_final_figure():
    run = ta.train(small("a2c"), ENV, steps=130, **QUICK)
    for row, value in zip(run.metrics, (1.0, 10.0, 80.0), strict=True):
        row["return"] = row["eval_return"] = value
    finals = [read_curves([run], "step", y)[0].band().middle[-1] for y in ("return", "eval_return")]
    assert finals == [(60 * 10 + 10 * 80) / 70, 80]
