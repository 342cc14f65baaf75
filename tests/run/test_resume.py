import functools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from torchrl.objectives import SoftUpdate

import trl_agents as ta
from trl_agents._base import processes
from trl_agents._base.errors import Notice
from trl_agents._store import checkpoint
from trl_agents._store.checkpoint import Checkpoint, DamagedError

from helpers import (
    KEY,
    TASKS,
    assert_same,
    last_checkpoint,
    long_but,
    metrics_of,
    quick,
    small,
    stored,
)
from toy_envs import Counter

EVERYTHING = {
    "dqn": (
        {"normalize": True, "target_every": 7},
        {"n_step": 3, "prioritized": True, "buffer_size": 50},
    ),
    "ddpg": (
        {"noise": "ou", "lr_decay_updates": 99, "lr_end_fraction": 0.1},
        {"envs": 3, "update_every": 2},
    ),
    "a2c": ({"normalize": True}, {"seeds": 2}),
}


def start(name, out, steps, **more):
    own, settings = EVERYTHING[name]
    often = {"log_every": 10, "eval_every": 50, "eval_episodes": 1}
    often |= {"checkpoint_every": 12, "keep": 2} if out else {}
    short = {"env_kwargs": {"max_episode_steps": 11}, "backend": "traced"}
    settings = quick(name) | settings | often | short | more
    return ta.train(small(name, **own), TASKS[name], out=out, steps=steps, **settings)


def assert_same_folders(first, second):
    assert last_checkpoint(first).read_bytes() == last_checkpoint(second).read_bytes()
    assert metrics_of(first) == metrics_of(second)


@pytest.mark.slow(but=["dqn"])
@pytest.mark.parametrize("name", EVERYTHING)
def test_an_extended_run_equals_an_uninterrupted_one(name, tmp_path):
    whole = start(name, tmp_path / "whole", 120)
    start(name, tmp_path / "parts", 53)  # in mid-episode, mid-rollout and between rows
    parts = ta.resume(tmp_path / "parts", steps=120)
    assert_same(parts.state, whole.state)
    assert_same(parts.best, whole.best)
    assert_same_folders(tmp_path / "parts", tmp_path / "whole")
    ta.resume(tmp_path / "parts")  # finished already, so nothing changes
    assert_same_folders(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.slow
def test_a_thousand_steps_a_new_process_and_a_thousand_more(tmp_path):
    for name, steps in (("whole", 2000), ("parts", 1000)):
        ta.train(small("dqn"), "CartPole-v1", out=tmp_path / name, steps=steps, warmup=500)
    command = [sys.executable, "-m", "trl_agents", "resume", tmp_path / "parts", "--steps", "2000"]
    assert "compiled backend" in subprocess.check_output(command, text=True)
    assert_same_folders(tmp_path / "parts", tmp_path / "whole")


def train_until_killed(name, out, steps, moment, tear, pipe):
    """Dies `moment` seconds after the first row of metrics, or halfway through a checkpoint."""
    real_save = checkpoint.save_file

    def torn_save(tensors, path, metadata):
        real_save(tensors, path, metadata)
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

    def arm(rows):
        if tear:
            checkpoint.save_file = torn_save
        elif not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.setitimer(signal.ITIMER_REAL, moment)

    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    if out.exists():
        ta.resume(out, callback=arm)
    else:
        start(name, out, steps, backend="eager", callback=arm)


@pytest.mark.slow
@pytest.mark.parametrize("name", long_but(EVERYTHING, "dqn"))
def test_twenty_kills(name, tmp_path):
    chance, out = random.Random(0), tmp_path / "killed"
    for number in range(20):
        arguments = (name, out, 10**6, chance.uniform(0.001, 0.15), number % 4 == 3)
        # Not a fork of this process, which can't use autograd once an earlier test has.
        process, pipe = processes.start(functools.partial(train_until_killed, *arguments))
        with pipe:
            process.join()
        assert process.exitcode == -signal.SIGKILL
    steps = int(metrics_of(out)[-1]["step"]) + 30
    ta.resume(out, steps=steps)
    start(name, tmp_path / "whole", steps, backend="eager")
    assert_same_folders(out, tmp_path / "whole")
    assert len(list((out / "checkpoints").iterdir())) == 2


@pytest.mark.long
@pytest.mark.parametrize(
    "task",
    [*(f"{x} {TASKS[x]}" for x in EVERYTHING), "td3 pure/Pendulum-v1 --seeds 3 --hidden 16 16"],
)
def test_twenty_kills_of_the_compiled_command(task, tmp_path):
    program = [sys.executable, "-m", "trl_agents"]
    out, chance = tmp_path / "killed", random.Random(1)
    train = [*program, "train", *task.split(), "--checkpoint-every", "300", "--log-every", "100"]
    train += ["--no-preset"]  # whose schedules are shares of a length, which changes below
    mid_write = 0
    for number in range(20):
        rows = out / "metrics.csv"
        before = rows.stat().st_mtime_ns if number else None
        process = subprocess.Popen(
            [*program, "resume", out] if number else [*train, "--steps", "1e8", "--out", out]
        )
        while not rows.exists() or rows.stat().st_mtime_ns == before:
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.4) + 0.2 * (number % 3 == 2))
        while number % 3 == 2 and not any((out / "checkpoints").glob(".*")):
            assert process.poll() is None
        process.kill()
        process.wait()
        mid_write += any((out / "checkpoints").glob(".*"))
    steps = str(int(last_checkpoint(out).name.split("-")[1]) + 1000)
    subprocess.check_call([*program, "resume", out, "--steps", steps])
    subprocess.check_call([*train, "--steps", steps, "--out", tmp_path / "whole"])
    assert mid_write > 0
    assert_same_folders(out, tmp_path / "whole")


@pytest.mark.slow
def test_a_killed_population_of_robots_ends_as_a_whole_one_on_other_threads(tmp_path):
    pytest.importorskip("mujoco")
    train = [sys.executable, "-m", "trl_agents", "train", "ppo", "pure/Hopper-v5", "--seeds", "2"]
    train += ["--vary", "env.gravity=9.81,5", "--backend", "compiled", "--hidden", "16"]
    train += ["--steps", "30000", "--checkpoint-every", "3000", "--eval-every", "0"]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    process = subprocess.Popen([*train, "--threads", "2", "--out", killed])
    while not any(killed.glob("checkpoints/step*")):
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert int(last_checkpoint(killed).name.split("-")[1]) < 30_000
    resumed = ta.resume(killed, progress=False)
    subprocess.check_call([*train, "--threads", "1", "--out", whole])
    assert resumed.backend == "compiled"
    assert_same(ta.load(killed), ta.load(whole))
    assert metrics_of(killed) == metrics_of(whole)


@pytest.mark.slow(but=["2-2"])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_signal_saves_and_stops(stop, workers, tmp_path):
    def send(rows):
        if rows[0]["step"] == 30:
            for process in (*multiprocessing.active_children(), multiprocessing.current_process()):
                os.kill(process.pid, stop)

    handler = signal.getsignal(stop)
    with pytest.raises(KeyboardInterrupt, match=r"Stopped at step 30.*resume") as stopped:
        start("ddpg", tmp_path / "parts", 60, callback=send, workers=workers)
    assert signal.getsignal(stop) is handler
    assert_same(ta.load(tmp_path / "parts"), stopped.value.run.state)
    assert_same(ta.resume(tmp_path / "parts").state, start("ddpg", None, 60).state)


@pytest.mark.slow
@pytest.mark.parametrize("envs", [1, 4, 16])
@pytest.mark.parametrize("stop", [None, 1050])
def test_a_period_of_100_comes_24_times_in_2400_steps(envs, stop, tmp_path):
    periods = dict.fromkeys(("log_every", "eval_every", "checkpoint_every", "update_every"), 100)
    settings = {"envs": envs, "warmup": 0, "keep": 0, "eval_episodes": 1, "backend": "traced"}
    run = ta.train(
        small("dqn", "Counter-v0"),
        "Counter-v0",
        out=tmp_path,
        steps=stop or 2400,
        **periods,
        **settings,
    )
    if stop:
        run = ta.resume(tmp_path, steps=2400)
    rows = metrics_of(tmp_path)
    assert len(rows) == len([row for row in rows if row["eval_return"]]) == 24
    assert run.state["counters", "updates"] == 24
    assert len(list((tmp_path / "checkpoints").iterdir())) == 24 + bool(stop)


@pytest.mark.slow(but=["BipedalWalker-v3"])
@pytest.mark.parametrize("env", ["LunarLander-v3", "BipedalWalker-v3"])
def test_box2d_is_restored_in_a_later_episode(env, tmp_path):
    pytest.importorskip("Box2D")
    agent = small("dqn" if "Lunar" in env else "ddpg", env)
    settings = {"env_kwargs": {"max_episode_steps": 40}, "eval_every": 0, "backend": "traced"}
    ta.train(agent, env, out=tmp_path, steps=110, **settings)
    assert_same(
        stored(ta.resume(tmp_path, steps=150)), stored(ta.train(agent, env, steps=150, **settings))
    )


@pytest.mark.slow(but=["Unrepeatable-v0"])
@pytest.mark.parametrize("env", ["Unrepeatable-v0", lambda: AsyncVectorEnv([lambda: Counter(7)])])
def test_an_environment_that_cannot_be_restored_starts_anew(env, tmp_path):
    agent = small("dqn", env)
    ta.train(agent, env, out=tmp_path, steps=3, n_step=3, eval_every=0, backend="eager")
    with pytest.warns(Notice, match="didn't restore 1 of 1 .* new episode"):
        run = ta.resume(tmp_path, env=env, steps=6)
    assert stored(run)["observation"][:, 0].floor().tolist() == [0, 1, 2, 0, 1, 2]
    assert run.checkpoint.tensors["memory"]["successor"]["0"].tolist() == [1, 2, 2, 4, 5, 5]


def test_older_checkpoints_by_step_and_by_episode(tmp_path):
    agent, out = small("dqn", "Counter-v0"), tmp_path / "run"
    settings = {"warmup": 0, "eval_every": 0, "backend": "eager"}
    run = ta.train(
        agent, "Counter-v0", out=out, steps=20, checkpoint_episodes=2, keep=0, **settings
    )
    at_twelve = ta.train(agent, "Counter-v0", steps=12, **settings).state
    for choice in ("episode:4", "step:12", 12):
        assert_same(ta.load(out, checkpoint=choice), at_twelve)
    with pytest.raises(ta.InputError, match=r"episode 3\. There are: 2, 4, 6"):
        ta.load(out, checkpoint="episode:3")
    with pytest.raises(ta.InputError, match="would overwrite"):
        ta.resume(out, checkpoint="episode:2")
    assert_same(ta.resume(out, checkpoint="episode:2", out=tmp_path / "again").state, run.state)


@pytest.mark.slow
def test_the_best_policy_is_kept_for_each_member(tmp_path):
    settings = {
        "eval_every": 20,
        "log_every": 20,
        "checkpoint_every": 20,
        "keep": 0,
        "seeds": 2,
        "eval_episodes": 2,
    }
    run = ta.train(
        small("dqn", lr=0.1),
        "CartPole-v1",
        out=tmp_path,
        steps=110,
        warmup=0,
        backend="traced",
        **settings,
    )
    for member in (0, 1):
        rows = [row for row in run.metrics if row["member"] == member]
        best = max(rows, key=lambda row: (row["eval_return"], row["step"]))
        expected = ta.load(tmp_path, checkpoint=best["step"])[member]
        assert_same(ta.load(tmp_path, checkpoint="best")[member], expected)
        assert_same(run.best[member], expected)


def test_a_run_made_in_code_is_saved_afterwards_and_resumed(tmp_path):
    def composed():
        recipe = small("dqn").learning.loss
        q, optimizer = recipe.value_network, ta.optim.adam()
        loss = ta.losses.dqn_loss(q)
        updater = SoftUpdate(loss, tau=0.1)
        return ta.compose(
            env=env, policy=q, loss=loss, updater=updater, optimizer=optimizer, weights="fresh"
        )

    env, settings = lambda: gym.make("CartPole-v1"), {"backend": "eager", **quick("dqn")}
    ta.save(ta.train(composed(), env, steps=20, **settings), tmp_path)
    with pytest.raises(ta.InputError, match="made in code"):
        ta.resume(tmp_path)
    resumed = ta.resume(tmp_path, composed(), env, steps=40)
    assert_same(resumed.state, ta.train(composed(), env, steps=40, **settings).state)


@pytest.mark.slow
def test_a_reloaded_policy_normalises_alike(tmp_path):
    def env():
        shifted = gym.spaces.Box(-1e4, 1e4, (3,))
        return gym.wrappers.TransformObservation(
            gym.make("Pendulum-v1"), lambda x: 1000 + 50 * x, shifted
        )

    run = ta.train(
        small("ddpg", env, normalize=True), env, steps=60, backend="eager", **quick("ddpg")
    )
    ta.save(run.state, tmp_path / "state")
    agent = small("ddpg", env, normalize=True)
    state, seen = ta.load(tmp_path / "state", agent), run.replay[30:31].select("observation")
    ta.evaluate(agent, state, env, episodes=1)
    assert_same(state, run.state)
    assert state["normalizer", "observation", "mean"].min() > 800
    expected = run.agent.act(run.state, seen, KEY, explore=False)[1]["action"]
    assert torch.equal(agent.policy(state)(seen)["action"], expected)
    assert expected.abs() < 1.9  # not saturated, as it would be on raw observations


tensors = st.builds(
    lambda shape, dtype: (torch.randn(shape) * 50).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]),
)
names = st.text(st.characters(codec="utf-8"), min_size=1, max_size=4)
nests = st.dictionaries(
    names, tensors | st.dictionaries(names, tensors, min_size=1, max_size=3), min_size=1, max_size=3
)


@pytest.mark.slow
@given(nests, st.floats(0, 1, exclude_max=True))
def test_a_checkpoint_comes_back_whole_or_not_at_all(tmp_path, nest, place):
    path, facts = tmp_path / "file", {"score": -0.1, "list": [1, None]}
    Checkpoint(nest, facts).write(path)
    assert Checkpoint.read(path).facts == facts
    assert_same(Checkpoint.read(path).tensors, nest)
    data = bytearray(path.read_bytes())
    cut = data[: int(place * len(data))]
    data[len(cut)] ^= 0x80
    for damaged in (data, cut):
        path.write_bytes(damaged)
        with pytest.raises(DamagedError):
            Checkpoint.read(path)


@pytest.mark.slow
def test_the_last_evaluation_is_logged_and_an_extension_drops_it(tmp_path):
    start("dqn", tmp_path / "whole", 40)
    run = start("dqn", tmp_path / "parts", 20)
    assert (
        float(metrics_of(tmp_path / "parts")[-1]["eval_return"]) == run.metrics[-1]["eval_return"]
    )
    ta.resume(tmp_path / "parts", steps=40)
    assert_same_folders(tmp_path / "parts", tmp_path / "whole")


def test_tuples_in_env_kwargs_come_back_as_tuples(tmp_path):
    kwargs, agent = {"rewards": (1, 2)}, small("dqn", "Counter-v0")
    ta.train(agent, "Counter-v0", env_kwargs=kwargs, steps=2, out=tmp_path, backend="eager")
    assert ta.resume(tmp_path).config.settings["env_kwargs"] == kwargs


def test_a_checkpoint_can_be_read_by_whoever_can_read_the_run(tmp_path):
    start("dqn", tmp_path, 2, backend="eager")
    assert last_checkpoint(tmp_path).stat().st_mode == (tmp_path / "config.toml").stat().st_mode
