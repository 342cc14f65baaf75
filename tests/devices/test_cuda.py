"""What the stand-in can't show: machine code, cuDNN, and the generators of two GPUs."""

import pytest
import torch

import trl_agents as ta
from trl_agents._jit import part
from trl_agents._jit.compile import compiling, forks
from trl_agents._jit.plan import cutting
from trl_agents._torch.randomness import KeyedRandomness

from helpers import TASKS, assert_close, quick, small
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
