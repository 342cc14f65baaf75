import os
import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict

import trl_agents as ta
from trl_agents._jit.compile import inductor

from helpers import TASKS, assert_close, quick, small


def test_jit_takes_nests_and_constants_and_leaves_inputs_alone():
    captured = torch.tensor([1.0, 2.0])

    def function(nest, scale=1):
        nest["x"].clone().mul_(0)
        return {"y": nest["x"].T * scale + captured, "same": (nest["x"], None, scale)}

    fast = ta.jit(function, "traced")
    for x, scale in ((torch.randn(2, 3), 2), (torch.randn(3, 2).T, 2), (torch.randn(2, 5), 3)):
        torch.testing.assert_close(fast({"x": x}, scale=scale)["y"], function({"x": x}, scale)["y"])
        assert fast({"x": x}, scale=scale)["same"][1:] == (None, scale)
    with pytest.raises(ta.InputError, match="Did you mean 'traced'"):
        ta.jit(function, "trace")


@pytest.mark.slow
def test_every_form_of_matrix_product_and_the_cache(monkeypatch):
    def products(pairs, bias):
        direct = [a @ b for a, b in pairs] + [a.mT.contiguous().mT @ b for a, b in pairs]
        return [*direct, torch.addmm(bias, *pairs[0]), pairs[0][0].T, bias, bias]

    sizes = [(9, 3, 10), (9, 11, 2), (1, 11, 10), (9, 11, 10)]
    pairs = [
        (torch.randn(*lead, m, k), torch.randn(*lead, k, n))
        for lead in ((), (3,))
        for m, k, n in sizes
    ]
    bias = torch.randn(10)
    torch.testing.assert_close(ta.jit(products, "compiled")(pairs, bias), products(pairs, bias))
    monkeypatch.setattr(inductor, "compiled", None)  # a second time needs no compiler
    torch.testing.assert_close(ta.jit(products, "compiled")(pairs, -bias), products(pairs, -bias))


@pytest.mark.slow
def test_compiled_flags_are_loaded_and_stored_beside_numbers_of_any_width():
    def mixed(flags, numbers):
        return [
            (x > 2, flags & (x < 3), torch.where(flags, x, 0), (x > 1).T | flags.T.contiguous())
            for x in numbers
        ]

    kinds = (torch.uint8, torch.int16, torch.bfloat16, torch.int32, torch.float32, torch.float64)
    whole = torch.randint(5, (2, 35, 83), generator=torch.Generator().manual_seed(0))
    given = whole[0] < 2, [whole[1], *map(whole[1].to, kinds)]
    torch.testing.assert_close(ta.jit(mixed, "compiled")(*given), mixed(*given), rtol=0, atol=0)


@pytest.mark.slow
def test_compiled_tanh_is_as_exact_as_float32():
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.logspace(-30, 30, 61)])
    x = torch.cat([x, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    found = ta.jit(torch.tanh, "compiled")(x)
    torch.testing.assert_close(found.double(), x.double().tanh(), rtol=5e-7, atol=0, equal_nan=True)
    assert found[-3:-1].tolist() == [1, -1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dqn", {"seeds": 4, "n_step": 3, "prioritized": True}),
        pytest.param("ddpg", {"envs": 3}, marks=pytest.mark.long),
        pytest.param("ppo", {"seeds": 2}, marks=pytest.mark.long),
    ],
)
def test_the_training_loop_is_the_same_on_every_backend(name, settings):
    agent = small(name, **({"noise": "ou"} if name == "ddpg" else {}))
    runs = {
        backend: ta.train(agent, TASKS[name], steps=48, backend=backend, **quick(name), **settings)
        for backend in ("eager", "traced", "auto")
    }
    assert runs["auto"].backend == "compiled"
    for backend in ("traced", "auto"):
        assert_close(runs[backend].state, runs["eager"].state, atol=1e-4)


@pytest.mark.slow
def test_without_a_compiler_it_trains_and_says_why_it_is_slower(tmp_path):
    command = "-m trl_agents train dqn CartPole-v1 --steps 60 --warmup 20 --eval-every 0 --out run"
    done = subprocess.run(
        [sys.executable, *command.split()],
        env=os.environ | {"CXX": str(tmp_path / "no-compiler")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("no working C++ compiler") == 1
    assert "on the traced backend" in done.stdout


def test_a_tensordicts_arithmetic_can_be_vmapped():
    def mixed(x, y):
        a, b = TensorDict(u=x, v=y), TensorDict(u=y, v=x)
        total = (-(a - b).abs().exp() * a / 3 + b.pow(2)).sub(a.sqrt().log(), alpha=2)
        return total.clamp_min(0.5).clamp_max(b).to_dict()

    given = torch.rand(2, 5, 3).add(0.1).unbind()
    torch.testing.assert_close(torch.vmap(ta.jit(mixed, "traced"))(*given), mixed(*given))
