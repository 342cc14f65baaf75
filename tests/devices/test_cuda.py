"""What the stand-in can't show: machine code, cuDNN, and the generators of two GPUs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation

import trl_agents as ta
from trl_agents._jit import part
from trl_agents._jit.compile import compiling, forks
from trl_agents._jit.plan import cutting, device_steps
from trl_agents._torch.randomness import KeyedRandomness

from helpers import TASKS, assert_close, assert_same, quick, small
from stand_in import STEADY

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def agrees_with_the_cpu(agent, env, **settings):
    settings |= {"steps": 24, "seeds": 2}
    found = ta.train(agent, env, device="cuda", backend="compiled", **settings).state
    assert_close(found.cpu(), ta.train(agent, env, backend="eager", **settings).state, 1e-3)


@pytest.mark.parametrize("kind", ["", "pure/"])
@pytest.mark.parametrize("name", [*TASKS, "crossq"])
def test_a_compiled_population_agrees_with_the_cpu(name, kind):
    env = kind + TASKS.get(name, "Pendulum-v1")
    agrees_with_the_cpu(small(name, env, **STEADY.get(name, {})), env, **quick(name))


def test_so_does_one_with_priorities():
    env = "pure/Pendulum-v1"
    agrees_with_the_cpu(small("sac", env), env, prioritized=True, n_step=3, **quick("sac"))


def test_so_does_a_recurrent_one():
    env = "pure/CartPole-v1"
    agrees_with_the_cpu(small("ppo", env, recurrent="gru", recurrent_size=4), env, **quick("ppo"))


@pytest.mark.parametrize("env", ["CartPole-v1", "pure/CartPole-v1"])
def test_steps_are_replayed_as_graphs(env, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(replay(x)))
    ta.train(small("dqn", env), env, steps=100, device="cuda", backend="compiled", **quick("dqn"))
    assert len(replays) > 80


@pytest.mark.parametrize("options", [{}, {"recurrent": "gru"}])
def test_torchrl_runs_there_with_episodes_that_end_apart(options):
    agent, skip = small("a2c", "CartPole-v1", **options), ("sb3", "floor", "score", "process")
    settings = {"envs": 4, "rollout": 3, "device": "cuda", "seconds": 0.5, "rounds": 1}
    found = ta.benchmark(agent, "CartPole-v1", skip=skip + ("compile",) * len(options), **settings)
    assert all(row["steps_per_second"] > 0 for row in found["contenders"].values())
    assert len(found["contenders"]) == 3 - len(options)


def pictures():
    patterns = np.random.default_rng(0).normal(size=(4, 4 * 84 * 84))

    def drawn(x):
        return (127 + 127 * np.sin(x @ patterns)).astype(np.uint8).reshape(4, 84, 84)

    return TransformObservation(gym.make("CartPole-v1"), drawn, Box(0, 255, (4, 84, 84), np.uint8))


def test_convolutions_are_in_float32():
    """One step of SGD is a gradient, which TF32 gets wrong by about a thousandth."""
    agent = small("dqn", pictures, optimizer="sgd", lr=1.0, max_grad_norm=0)
    settings = {"warmup": 32, "batch_size": 32, "buffer_size": 64, "steps": 33, "eval_every": 0}
    first = ta.train(agent, pictures, backend="eager", **settings | {"steps": 1}).state["params"]
    there, here = (
        ta.train(agent, pictures, device=name, backend="traced", **settings).state["params"].cpu()
        for name in ("cuda", "cpu")
    )
    for name, step in (here - first).items(True, True):
        assert (there[name] - here[name]).norm() <= 1e-4 * step.norm(), name
    assert not (here == first).all()
    assert torch.backends.cudnn.allow_tf32  # as it was


@pytest.mark.parametrize(
    ("name", "env", "options", "settings"),
    [
        ("dqn", pictures, {}, {"buffer_size": 64, "batch_size": 32}),
        ("sac", "pure/Pendulum-v1", {}, {"prioritized": True, "batch_size": 256}),
        ("xqc", "pure/Pendulum-v1", {"actor_hidden": (16,)}, {"batch_size": 256}),
        ("ppo", "pure/CartPole-v1", {"recurrent": "lstm"}, {}),
        ("mappo", "pure/simple_spread_v4", {}, quick("ppo")),
    ],
)
def test_a_run_resumes_bit_for_bit(name, env, options, settings, tmp_path):
    agent = small(name, env, **options)
    settings = (quick(name) if name != "mappo" else {}) | settings
    settings |= {"device": "cuda", "backend": "compiled", "eval_every": 0}
    ta.train(agent, env, steps=24, out=tmp_path, **settings)
    resumed = ta.resume(tmp_path, agent, env, steps=64)
    assert_same(resumed.state, ta.train(agent, env, steps=64, **settings).state)


def test_a_custom_operator_that_draws_there_is_refused():
    @torch.library.custom_op("on_cuda::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    key = ta.random.key(0, "cuda")
    with pytest.raises(ta.InputError, match="draws from torch's"), KeyedRandomness(key):
        noise(torch.zeros(4, device="cuda"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_each_gpu_captures_its_own_work():
    for x in (torch.zeros(1, device="cuda:0"), torch.zeros(1, device="cuda:1")):
        replay = device_steps.capture_for(x.device, True)(lambda x=x: x.add_(1), x.device)
        assert x.item() == 0
        replay()
        assert x.item() == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_key_seeds_its_own_gpu_and_leaves_the_others_alone():
    def draw():
        with KeyedRandomness(ta.random.key(0, "cuda:1")):
            return torch.poisson(torch.full((64,), 5.0, device="cuda:1"))

    before, first = torch.cuda.get_rng_state(0), draw()
    torch.rand(9, device="cuda:1")
    assert torch.equal(draw(), first)
    assert torch.equal(torch.cuda.get_rng_state(0), before)


def test_forks_compile_for_the_cpu_in_a_process_that_uses_the_gpu(monkeypatch):
    def function(x):
        for number in range(3):
            with part(str(number)):
                x = (x * factor + number).sin()
        return x

    def noted(fork):
        texts.append(end(fork))
        return texts[-1]

    texts, end, factor = [], forks._Fork.end, 1 + torch.Generator().seed() % 2**20 / 2**20
    monkeypatch.setattr(forks._Fork, "end", noted)
    monkeypatch.setattr(cutting, "_WORTH_A_CUT", 1)
    monkeypatch.setattr(compiling, "_WORTH_A_FORK", 1)
    x = torch.rand(4, device="cuda").cpu()
    torch.testing.assert_close(ta.jit(function, "compiled")(x), function(x))
    assert texts
    assert all(texts)
