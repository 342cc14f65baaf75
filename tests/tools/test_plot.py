"""Learning curves."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._tools.plot.curves import read_curves

from helpers import rolling_agent, small

SHORT = "--steps 40 --warmup 100 --backend eager --eval-every 0 --log-every 10"


def write_run(folder, finals, settings="", first_seed=0, env="A-v0", steps=(10, 20)):
    """Each member's return goes from 0 to its final value."""
    Path(folder).mkdir(parents=True)
    Path(folder, "config.toml").write_text(f'agent = "dqn"\nenv = "{env}"\n{settings}')
    with open(f"{folder}/metrics.csv", "w") as file:
        rows = csv.writer(file)
        rows.writerow(["step", "member", "seed", "return", "seconds"])
        for share, step in enumerate(steps):
            rows.writerows(
                [step, k, first_seed + k, share * x, step / 5] for k, x in enumerate(finals)
            )


def test_seeds_are_pooled_into_an_interquartile_mean(cli):
    pytest.importorskip("matplotlib")
    finals = [-1000, -5, 1, 2, 3, 4, 9, 11, 13, 50, 70, 9000]
    write_run("all/a", finals[:4], "lr = 0.1")
    write_run("all/b", finals[4:], "lr = 0.1\nseed = 4", first_seed=4)
    write_run("all/c", [7], "lr = 0.2")
    write_run("other", [1, 3], env="B-v0")
    pooled, single = read_curves([Path("all"), Path("all/a")], "step", "return")
    assert (pooled.label, single.label) == ("dqn lr=0.1", "dqn lr=0.2")
    band = pooled.band()
    assert band.middle.tolist() == [0, (2 + 3 + 4 + 9 + 11 + 13) / 6]
    draws = np.sort(np.random.default_rng(1).choice(finals, (50_000, 12)))
    for found, share in ((band.low[-1], 0.025), (band.high[-1], 0.975)):
        least, most = np.quantile(draws[:, 3:9].mean(1), [share - 0.012, share + 0.012])
        assert least <= found <= most

    status, out, _ = cli("plot all other --x time --out figures/curves.png")
    assert status == 0
    assert out.splitlines()[1].split()[:6] == ["A-v0", "dqn", "lr=0.1", "12", "4", "7"]
    assert Image.open("figures/curves.png").width > 1000  # two panels


def test_a_curve_ends_with_its_shortest_seed_and_a_repeated_seed_stays_apart(cli):
    pytest.importorskip("matplotlib")
    write_run("a", [2])
    write_run("b", [8], first_seed=1, steps=(10, 30))
    write_run("again", [5])
    pooled, again = read_curves([Path("a"), Path("b"), Path("again")], "step", "return")
    assert (pooled.band().x[-1], pooled.band().middle[-1]) == (20, 3)
    assert again.label == "dqn (again)"


def test_a_name_pools_a_composed_agents_runs_on_one_environment(tmp_path):
    for seed, gravity in enumerate([9.8, 9.8, 5.0]):
        env = ta.envs.CartPole()
        env.hyper = env.hyper | {"gravity": gravity}
        settings = {"seed": seed, "steps": 40, "warmup": 100, "backend": "eager", "eval_every": 0}
        ta.train(rolling_agent(), env, out=tmp_path / str(seed), name="mine", **settings)
    ta.resume(tmp_path / "2", rolling_agent(), env, steps=50)
    both, other = read_curves([tmp_path], "step", "return")
    assert (both.label, list(both.seeds), other.label) == ("mine", [0, 1], "mine")
    assert (other.env.startswith("CartPole"), "gravity=5" in other.env) == (True, True)


def test_runs_made_in_code_are_not_pooled(tmp_path):
    for seed in (0, 1):
        write_run(tmp_path / str(seed), [seed], first_seed=seed)
        (tmp_path / str(seed) / "config.toml").write_text('agent = "dqn"')
    assert len(read_curves([tmp_path], "step", "return")) == 2


def test_a_varied_shorthand_is_named_by_what_it_sets(tmp_path):
    write_run(tmp_path / "a", [1], "actor_lr = 0.5\ncritic_lr = 0.5")
    write_run(tmp_path / "b", [1], "actor_lr = 0.5\ncritic_lr = 0.5\nvary = { lr = [0.1] }")
    (tmp_path / "b/metrics.csv").write_text("step,member,seed,lr,return\n1,0,0,0.1,3\n")
    for config in tmp_path.glob("*/config.toml"):
        config.write_text(config.read_text().replace("dqn", "ddpg"))
    assert read_curves([tmp_path], "step", "return")[1].label == "ddpg actor_lr=0.1 critic_lr=0.1"


def test_a_population_has_a_curve_for_each_varied_value(cli):
    pytest.importorskip("matplotlib")
    cli(f"train dqn Counter-v0 {SHORT} --seeds 2 --vary lr=0.1,0.2 --out run")
    lines = cli("plot run --out p.svg")[1].splitlines()[1:]
    assert [line.split()[2:6] for line in lines] == [
        [f"lr={x}", "2", "40", "3"] for x in (0.1, 0.2)
    ]
    for mistake, words in (
        ("run --out p.png --y retrun", "Did you mean 'return'"),
        ("run --out p.doc", ".png, .svg or .pdf"),
        ("absent --out p.png", "absent is not a run folder"),
    ):
        status, _, errors = cli(f"plot {mistake}")
        assert (status, words in errors) == (2, True)


ENV = "CartPole-v1"
QUICK = {"backend": "eager", "envs": 2, "log_every": 60}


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
