"""Plots, videos and logs."""

import csv
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from torchrl.record import CSVLogger

import trl_agents as ta
from trl_agents._envs.batch import Seeds
from trl_agents._tools.plot.curves import read_curves

from helpers import KEY, observe, small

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
    pytest.importorskip("scipy")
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
    pytest.importorskip("scipy")
    write_run("a", [2])
    write_run("b", [8], first_seed=1, steps=(10, 30))
    write_run("again", [5])
    pooled, again = read_curves([Path("a"), Path("b"), Path("again")], "step", "return")
    assert (pooled.band().x[-1], pooled.band().middle[-1]) == (20, 3)
    assert again.label == "dqn (again)"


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
    pytest.importorskip("scipy")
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


@pytest.mark.parametrize("name", ["film.gif", "film.mp4"])
def test_a_video_shows_the_first_episode(cli, monkeypatch, name):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    monkeypatch.delenv("DISPLAY", raising=False)
    cli(f"train dqn CartPole-v1 {SHORT} --seeds 2 --out run")
    assert cli(f"eval run --member 1 --episodes 2 --video {name}")[0] == 0

    env = gym.make("CartPole-v1", render_mode="rgb_array")
    policy = ta.load_agent("run").policy(ta.load("run")[1])
    seen, _ = env.reset(seed=Seeds((0,), 1, "evaluate")(0, 0))
    expected, over = [env.render()], False
    while not over:
        seen, _, over, *_ = env.step(policy(observe(seen.tolist()))["action"].item())
        expected.append(env.render())
    facts, *frames = ffmpeg.read_frames(name)
    assert (facts["size"], facts["fps"], len(frames)) == ((600, 400), 50, len(expected))
    last = np.frombuffer(frames[-1], np.uint8).reshape(400, 600, 3).astype(float)
    assert np.abs(last - expected[-1]).mean() < np.abs(last - expected[0]).mean()


def test_what_cannot_be_filmed_is_refused(tmp_path):
    agent = small("dqn")
    for env, name, words in (
        ("CartPole-v1", "film.avi", ".gif or .mp4"),
        (gym.make("CartPole-v1"), "film.gif", "render_mode"),
    ):
        with pytest.raises(ta.InputError, match=words):
            ta.evaluate(agent, agent.init(KEY), env, video=tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_tensorboard_gets_each_row_once_across_a_resume(cli):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    cli(f"train dqn Counter-v0 {SHORT.replace('40', '25')} --tensorboard --out run")
    cli("resume run --steps 40")
    logged = events.EventAccumulator("run/tensorboard").Reload().Scalars("return")
    assert [(event.step, event.value) for event in logged] == [(n, 3) for n in (10, 20, 30, 40)]


def test_a_torchrl_logger_and_a_callback_that_stops_the_run(tmp_path):
    logger = CSVLogger("run", log_dir=str(tmp_path))
    settings = {"steps": 100, "log_every": 10, "seeds": 2, "backend": "eager", "logger": logger}
    agent = small("dqn", "Counter-v0")
    run = ta.train(
        agent, "Counter-v0", callback=lambda rows: rows[0]["step"] == 20 or 7, **settings
    )
    logger.flush()
    assert run.steps == 20
    assert (tmp_path / "run/scalars/return/member_1.csv").read_text().split() == [
        "10,3.0",
        "20,3.0",
    ]
