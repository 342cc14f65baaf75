"""`training`: the whole run as a function."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

import trl_agents as ta
from trl_agents._torch.tree import by_path

from helpers import (
    KEY,
    TASKS,
    assert_close,
    assert_same,
    last_checkpoint,
    long_but,
    metrics_of,
    quick,
    small,
)
from pure_envs import Count

CARTPOLE = "pure/CartPole-v1"


def scanned(training, length):
    return lambda state: ta.scan(lambda state, _: training.step(state), state, None, length=length)


def assert_alike(first, second):
    torch.testing.assert_close(
        by_path(first), by_path(second), rtol=1e-3, atol=2e-4, equal_nan=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "own", "settings"),
    [
        ("dqn", {}, {"n_step": 3, "prioritized": True, "buffer_size": 16, "update_every": 2}),
        ("td3", {"noise": "ou"}, {"envs": 2, "updates": 2}),
        ("ppo", {"normalize": True}, {}),
    ],
)
def test_vmap_over_keys_equals_a_loop_and_train(name, own, settings):
    env, settings = f"pure/{TASKS[name]}", quick(name) | settings
    settings["env_kwargs"] = {"max_episode_steps": 7}
    agent = small(name, env, **own)
    training = ta.training(agent, env, **settings)
    keys = torch.stack([ta.random.key(seed) for seed in (3, 4)])
    states = torch.vmap(training.init)(keys)
    before, generator = states.clone(), torch.get_rng_state()
    together, history = torch.vmap(scanned(training, 20))(states)
    assert_same(states, before)
    assert torch.equal(torch.get_rng_state(), generator)

    run = ta.jit(scanned(training, 20), "traced")
    for member, key in enumerate(keys):
        alone = run(training.init(key))
        assert_alike(together[member], alone[0])
        assert_alike(history[member], alone[1])
    assert history["updates"].sum(1).tolist() == together["agent", "counters", "updates"].tolist()
    assert history["updates"].sum() > 0
    assert history["episodes"].sum() > 0

    steps = int(alone[0]["steps"])
    trained = ta.train(agent, env, seed=4, steps=steps, log_every=7, backend="traced", **settings)
    assert_same(trained.state.exclude("noise"), alone[0]["agent"].exclude("noise"))
    assert trained.metrics[-1]["episodes"] == alone[1]["episodes"].sum()
    if "noise" in trained.state:
        assert torch.equal(trained.state["noise"], alone[0]["carry", "noise"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "a2c"])
def test_a_step_is_the_same_on_every_backend(name):
    training = ta.training(small(name, CARTPOLE), CARTPOLE, **quick(name))
    first = state = training.init(KEY)
    before = first.clone()
    for _ in range(14):
        state = training.step(state)[0]
    for backend in ("eager", "traced"):
        assert_close(ta.jit(scanned(training, 14), backend)(first)[0], state, atol=1e-4)
    assert_same(first, before)


@pytest.mark.slow
def test_a_vmapped_scan_learns_cartpole():
    agent = ta.ppo(CARTPOLE, lr=2e-3, gamma=0.98, gae_lambda=0.8, epochs=8, minibatches=2)
    run = scanned(training := ta.training(agent, CARTPOLE, envs=8, rollout=32), 100)
    states = torch.vmap(training.init)(ta.random.split(KEY, 3))
    states, history = ta.jit(torch.vmap(run), "compiled")(states)
    assert history["return"][:, :2].nanmean() < 40
    assert ta.evaluate(agent, states["agent"], "CartPole-v1").mean(1).min() > 200


@pytest.mark.slow
def test_the_metrics_are_those_of_the_step():
    env = Count(length=3)
    training = ta.training(small("dqn", env), env, envs=2, warmup=4, update_every=2)
    history = scanned(training, 6)(training.init(KEY))[1]
    assert history["episodes"].tolist() == [0, 0, 2, 0, 0, 2]
    assert history["updates"].tolist() == [0, 0, 1, 1, 1, 1]
    assert history["return"].nan_to_num(-1).tolist() == [-1, -1, 3, -1, -1, 3]
    assert history["loss"].isfinite().tolist() == [False, False, True, True, True, True]
    assert not history["env_fault"].any()


@pytest.mark.slow(but=["eager"])
@pytest.mark.parametrize("backend", long_but([None, "eager", "compiled"], "eager", "compiled"))
def test_a_scan_holds_one_copy_of_the_replay(backend):
    settings = {
        "n_step": 2,
        "prioritized": True,
        "buffer_size": 200_000,
        "warmup": 2,
        "batch_size": 8,
    }
    training = ta.training(small("dqn", CARTPOLE), CARTPOLE, **settings)
    state, run = training.init(KEY), scanned(training, 6)
    run = ta.jit(run, backend) if backend else run
    run(state)
    with torch.profiler.profile(profile_memory=True) as profile:
        after = run(state)[0]
    sizes = [event.self_cpu_memory_usage for event in profile.events()]
    assert sum(size for size in sizes if size >= 200_000) <= after["memory"].bytes()
    assert_close(after, scanned(training, 6)(state)[0], atol=1e-4)
    buffer = training.memory.as_buffer(after["memory"])
    assert isinstance(buffer, TensorDictReplayBuffer)
    assert len(buffer) == 6
    assert buffer[:6]["action"].data_ptr() == after["memory", "rows", "action"].data_ptr()


@pytest.mark.slow
def test_data_in_the_place_of_an_environment():
    data = torch.randn(40, 2)
    agent = ta.wgan(data, hidden=(8,), latent=4, critic_steps=2)
    training = ta.training(agent, data, batch_size=4)
    state = scanned(training, 3)(training.init(KEY))[0]
    assert_close(
        state["agent"], ta.train(agent, data, steps=3, batch_size=4, backend="eager").state
    )
    own = ta.train(agent, data, steps=3, memory=ta.memory.Dataset(data, 8), backend="eager")
    assert_close(own.state, state["agent"])


class Latest(ta.memory.Memory):
    """Learns from each step as it comes."""

    def init(self, example):
        return {"last": example.to_dict()}

    def add(self, state, transitions):
        return {"last": transitions.to_dict()}

    def sample(self, state, key, hyper):
        return TensorDict(state["last"], state["last"]["action"].shape[:1])

    def updates_due(self, state, before, after):
        return torch.tensor(1)


@pytest.mark.slow
@pytest.mark.parametrize("env", [CARTPOLE, "CartPole-v1"])
def test_a_memory_of_ones_own_trains_and_resumes(env, tmp_path):
    agent, settings = small("dqn"), {"backend": "traced", "eval_every": 0, "seeds": 2}
    newest = ta.memory.Replay(buffer_size=1, batch_size=1, warmup=0)
    expected = ta.train(agent, env, steps=12, memory=newest, **settings)
    for name, steps in (("whole", 12), ("parts", 5)):
        ta.train(agent, env, steps=steps, memory=Latest(), out=tmp_path / name, **settings)
    with pytest.raises(ta.InputError, match=r"Latest\(\) was made in code"):
        ta.resume(tmp_path / "parts", steps=12)
    with pytest.raises(ta.InputError, match="can't change that to Replay"):
        ta.resume(tmp_path / "parts", steps=12, memory=newest)
    assert "buffer_size" not in (tmp_path / "parts" / "config.toml").read_text()
    run = ta.resume(tmp_path / "parts", steps=12, memory=Latest())
    assert_close(run.state, expected.state)
    assert run.replay is None
    assert last_checkpoint(run.out).read_bytes() == last_checkpoint(tmp_path / "whole").read_bytes()
    assert metrics_of(run.out) == metrics_of(tmp_path / "whole")


def test_what_training_cannot_take_is_named():
    agent = small("dqn")
    with pytest.raises(ta.InputError, match="Use 'pure/CartPole-v1'"):
        ta.training(agent, "CartPole-v1")
    with pytest.raises(ta.InputError, match=r"'seeds' is a setting of ta\.train"):
        ta.training(agent, CARTPOLE, seeds=2)
    with pytest.raises(ta.InputError, match="made for"):
        ta.training(agent, "pure/Acrobot-v1")
    with pytest.raises(ta.InputError, match="Did you mean 'pure/CartPole-v1'"):
        ta.training(agent, "pure/Cartpole-v1")
    with pytest.raises(ta.InputError, match="warmup would have no effect"):
        ta.training(agent, CARTPOLE, memory=Latest(), warmup=5)
    training = ta.training(agent, CARTPOLE, memory=Latest())
    with pytest.raises(ta.InputError, match=r"state from training\.init"):
        training.step(agent.init(KEY))
    with pytest.raises(ta.InputError, match=r"The agent's is state\['agent'\]"):
        ta.evaluate(agent, training.init(KEY), CARTPOLE)
    with pytest.raises(ta.InputError, match="learns from rollouts"):
        ta.training(small("a2c"), CARTPOLE, memory=ta.memory.Replay())
    with pytest.raises(ta.InputError, match=r"priority_alpha.*prioritized"):
        ta.train(agent, CARTPOLE, steps=1, vary={"priority_alpha": [0.3, 0.5]}, backend="traced")
    with pytest.raises(ta.InputError, match="population"):
        training.step(torch.vmap(training.init)(ta.random.split(KEY)))
