"""Comparisons across tasks, on made-up scores."""

import csv
import itertools
import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from scipy import stats

import trl_agents as ta
from trl_agents._tools.compare import estimates
from trl_agents._tools.compare.references import read_references

from helpers import small


def write_run(folder, name, env, finals, first_seed=0, steps=100, settings=""):
    Path(folder).mkdir(parents=True)
    header = f'agent = "dqn"\nenv = "{env}"\neval_every = 10\n{settings}\n'
    Path(folder, "config.toml").write_text(f"{header}[provenance]\nname = {json.dumps(name)}")
    rows = [["step", "member", "seed", "eval_return", "loss"]]
    rows += [[10, k, first_seed + k, 1e6 * np.isnan(x), 1] for k, x in enumerate(finals)]
    rows += [[steps, k, first_seed + k, x, x * 0] for k, x in enumerate(finals)]
    with open(f"{folder}/metrics.csv", "w") as file:
        csv.writer(file).writerows(rows)


def compared(folder, scores, **options):
    for (name, env), finals in scores.items():
        write_run(folder / f"{env}-{len(list(folder.iterdir()))}", name, env, finals)
    return ta.compare(folder, **options).results


def test_the_figures_equal_their_formulas(tmp_path):
    scores = np.random.default_rng(0).integers(0, 12, (2, 3, 5)).astype(float)  # with ties
    cells = {("ab"[m], f"T{t}"): scores[m, t] for m in range(2) for t in range(3)}
    found = compared(tmp_path, cells, reference={f"T{t}": (-t, 10) for t in range(3)})
    shift = np.arange(3)[:, None]
    normal = dict(zip("ab", (scores + shift) / (10 + shift), strict=True))
    for row in found["overall"]:
        mine = normal[row["method"]]
        assert row["iqm"] == pytest.approx(np.sort(mine, None)[3:12].mean())
        levels = found["profiles"][row["method"]]
        assert [x["share"] for x in levels] == pytest.approx(
            [(mine > x["above"]).mean() for x in levels]
        )
        seeds = np.random.default_rng(1).integers(5, size=(20_000, 3, 5))
        redrawn = stats.trim_mean(mine[shift, seeds].reshape(-1, 15), 0.25, 1)
        assert [row["low"], row["high"]] == pytest.approx(
            np.quantile(redrawn, [0.025, 0.975]), abs=0.02
        )
    (pair,) = found["improvement"]
    wins = stats.mannwhitneyu(normal[pair["method"]], normal[pair["over"]], axis=1).statistic
    assert pair["probability"] == pytest.approx(wins.mean() / 25)
    for cell in found["cells"]:
        assert cell["iqm"] == pytest.approx(np.sort(cells[cell["method"], cell["env"]])[1:4].mean())


@pytest.mark.slow
def test_intervals_cover_the_truth_about_95_times_in_100():
    """Five tasks with ten seeds each, whose scores are normal around different means."""
    chance, means = np.random.default_rng(0), np.linspace(-1, 1, 5)[:, None]
    covered = []
    for _ in range(300):
        first, second = means + chance.normal(size=(2, 5, 10))
        found = [estimates.iqm(first), estimates.improvement(first + 0.5, second)]
        found += estimates.profile(first, [0.0])
        truths = [0.0, stats.norm.cdf(0.5 / 2**0.5), 0.5]
        covered.append([x.low <= truth <= x.high for x, truth in zip(found, truths, strict=True)])
    assert np.mean(covered, 0) == pytest.approx([0.94] * 3, abs=0.04)


def test_a_task_with_more_seeds_weighs_no_more(tmp_path):
    cells = {("a", "T0"): [0.1, 0.3], ("a", "T1"): [0.6, 0.7, 0.8, 0.9]}
    found = compared(tmp_path, cells, reference=dict.fromkeys(["T0", "T1"], (0, 1)))
    assert found["overall"][0]["iqm"] == pytest.approx(np.mean([0.3, 0.3, 0.6, 0.7]))
    assert any("a on T0 has 2, not 4" in note for note in found["notes"])


def test_ties_are_ties(tmp_path):
    found = compared(tmp_path, {key: [500] * 3 for key in itertools.product("ab", ["T0", "T1"])})
    assert [(x["iqm"], x["low"], x["high"]) for x in found["overall"]] == [(1, 1, 1)] * 2
    assert [(x["probability"], x["low"], x["high"]) for x in found["improvement"]] == [(0.5,) * 3]


def test_what_is_missing_or_unfinished_is_named_and_left_out(tmp_path):
    write_run(tmp_path / "short", "b", "T2", [99], first_seed=7, steps=50)
    write_run(tmp_path / "long", "b", "T0", [3, 4], steps=200)
    cells = {key: [1, 2] for key in [("a", "T0"), ("a", "T1"), ("a", "T2"), ("b", "T2")]}
    found = compared(tmp_path, cells)
    notes = "\n".join(found["notes"])
    assert (found["tasks"], found["cells"][-1]["iqm"]) == (["T0"], None)
    assert [row["iqm"] for row in found["overall"]] == pytest.approx([5 / 6, 1 / 6])
    for words in ("T1 doesn't count across tasks: it lacks b", "seed 7 has 50", "a 100, b 200"):
        assert words in notes


def test_a_diverged_seed_gets_the_lowest_score_and_one_seed_no_interval(tmp_path):
    found = compared(tmp_path, {("a", "T"): [5, np.nan], ("b", "T"): [2]})
    assert [(x["score"], x["diverged"]) for x in found["scores"]] == [
        (5, False),
        (2, True),
        (2, False),
    ]
    assert (found["overall"][1]["low"], found["improvement"][0]["low"]) == (None, None)


def test_a_grids_setting_names_one_method_on_every_task(tmp_path):
    for env, lr in [("T0", 0.1), ("T0", 0.2), ("T1", 0.1)]:
        write_run(tmp_path / f"{env}-{lr}", "", env, [lr], settings=f"lr = {lr}")
    cells = ta.compare(tmp_path).results["cells"]
    assert [x["method"] for x in cells] == ["dqn lr=0.1", "dqn lr=0.2", "dqn lr=0.1"]


def test_settings_that_look_alike_stay_apart(tmp_path):
    for lr in (0.1, 0.1000001):
        write_run(tmp_path / str(lr), "", "T", [lr], settings=f"lr = {lr}")
    assert len({cell["method"] for cell in ta.compare(tmp_path).results["cells"]}) == 2


def test_an_environments_arguments_make_a_task(tmp_path):
    for name, gravity in [("a", 1), ("b", 2), ("a", 2)]:
        write_run(
            tmp_path / f"{name}{gravity}", name, "T", [1], settings=f"env_kwargs.g = {gravity}"
        )
    assert ta.compare(tmp_path).results["tasks"] == ["T g=2"]


def test_environments_made_in_code_are_tasks_of_their_own(tmp_path):
    settings = {"steps": 30, "warmup": 100, "backend": "eager", "name": "mine", "eval_every": 0}
    envs = [gym.make("CartPole-v1", max_episode_steps=n) for n in (5, 500)] + [CartPoleEnv()]
    runs = [
        ta.train(small("dqn"), env, seed=k, out=tmp_path / str(k), **settings)
        for k, env in enumerate(envs)
    ]
    first, *others = ta.compare(*runs, tmp_path).results["tasks"]
    assert (first, others[0]) == ("CartPole-v1", "CartPole-v1 max_episode_steps=5")
    assert others[1].startswith("CartPoleEnv gravity=9.8")


def test_a_seed_that_diverged_before_its_first_score_counts(tmp_path):
    write_run(tmp_path / "a", "a", "T", [5, np.nan], settings="steps = 200")
    file = tmp_path / "a/metrics.csv"
    file.write_text(file.read_text().replace("1000000.0", ""))
    found = compared(tmp_path, {("b", "T"): [2, 3]})
    assert [x["score"] for x in found["scores"]] == [5, 2, 2, 3]
    assert any("it has 100 of 200 steps" in note for note in found["notes"])


def test_a_run_that_ended_early_gives_no_figure_of_its_last_score(tmp_path):
    write_run(tmp_path / "a", "a", "T", [500], settings="steps = 200")
    found = compared(tmp_path, {("b", "T"): [2, 3]})
    assert ([cell["iqm"] for cell in found["cells"]], found["overall"]) == ([None, 2.5], [])


def test_a_name_stays_text_in_every_format(cli):
    pytest.importorskip("matplotlib")
    name = r"=a_b|$\x$ & <i>50%"
    for method in (name, "other"):
        write_run(f"runs/{len(method)}", method, "T", [len(method), 3])
    status, out, _ = cli("compare runs --json --out t.csv --out t.md --out t.tex --out t.svg")
    assert (status, json.loads(out)["overall"][0]["method"]) == (0, name)
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [row["method"] for row in rows] == [f"'{name}"] * 2 + ["other"] * 2
    assert r"| =a\_b\|\$\\x\$ \& \<i\>50% |" in Path("t.md").read_text()
    expected = r"=a\_b\textbar{}\$\textbackslash{}x\$ \& \textless{}i\textgreater{}50\% &"
    assert expected in Path("t.tex").read_text()
    assert r"$\x$" in Path("t.svg").read_text()
    assert name in cli("compare runs")[1]


def test_runs_in_memory_are_compared_by_their_training_returns():
    settings = {"steps": 30, "warmup": 100, "backend": "eager"}
    runs = [ta.train(small("dqn", "Counter-v0"), "Counter-v0", seed=k, **settings) for k in (0, 1)]
    found = ta.compare(*runs).results
    assert (found["column"], [x["score"] for x in found["scores"]]) == ("return", [3, 3])


@pytest.mark.parametrize(
    "text",
    [
        "env,low,high\nA-v0,-1.5,2000\n",
        '\ufeff\r\nHuman; Game ;Random;note\r\n\r\n2e3;"A-v0";-1.5;a, b\r\n;;;\r\n',
        "task\tmin\tmax\nA-v0\t-1.5\t2000",
    ],
)
def test_reference_scores_as_people_save_them(text, tmp_path):
    (tmp_path / "scores.csv").write_bytes(text.encode())
    assert read_references(tmp_path / "scores.csv") == {"A-v0": (-1.5, 2000)}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A-v0,0,1", "must name the columns"),
        ("env,low,high\n", "no scores under its header"),
        ("env,low,high\nA-v0,0,1,234", "line 2 has 4 cells"),
        ("env;low;high\nA-v0;0,5;1", "'0,5', not a number"),
        ("env;low;high\nA-v0;0;1.234", "Write 1234 or 1.2340"),
        ("env,low,high\nA-v0,1,1", "high score of 1"),
        ("env,low,high\nA-v0,0,1\nA-v0,0,2", "other scores than an earlier line"),
        ("env,low,high\nA-v1,0,1", "no scores for pure/A-v0"),
    ],
)
def test_bad_reference_scores_are_named(text, words, tmp_path):
    write_run(tmp_path / "run", "a", "pure/A-v0", [1])
    (tmp_path / "scores.csv").write_text(text)
    with pytest.raises(ta.InputError, match=re.escape(words)):
        ta.compare(tmp_path / "run", reference=tmp_path / "scores.csv")
