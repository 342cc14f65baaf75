"""Keyed draws are the same whether their mode dozes or sees every operator."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import trl_agents as ta
from trl_agents._torch.randomness import KeyedRandomness

from helpers import KEY

X = torch.arange(6.0).reshape(2, 3)


class Noting(TorchDispatchMode):
    """Nothing dozes while it is active."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **kwargs or {})


class NoisyBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, slope: slope * torch.rand_like(slope))


def slope(function):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(function(x).square().sum(), x)[0]


def under_a_mode():
    with Noting() as mode:
        drawn = torch.rand(3).exp()
    assert mode.seen == ["aten.rand.default", "aten.exp.default"]
    return drawn


def woken_in_inference_mode():
    with torch.inference_mode(), Noting():
        first = torch.rand(3)
    return first + torch.rand(3)


def after_an_error():
    with pytest.raises(RuntimeError):
        torch.poisson(-X - 1)
    with pytest.raises(ZeroDivisionError), KeyedRandomness(KEY + 1):
        _ = 1 / 0
    return torch.rand(3)


def of_a_later_operator():
    with contextlib.closing(_Library("dozing_test", "DEF")) as library:
        library.define("noise(Tensor x) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
        library.impl("noise", lambda x: torch.rand(3) - torch.rand(3), "CPU")
        return torch.ops.dozing_test.noise(X)


class _Library(torch.library.Library):
    close = torch.library.Library._destroy


def compiled():
    graphs = []
    noisy = torch.compile(lambda x: x + torch.rand(3), backend=lambda g, _: graphs.append(g) or g)
    drawn = noisy(X)
    assert not graphs
    return drawn


CASES = {
    "factories": lambda: torch.rand(3) + torch.randn(3) + torch.randperm(3) + torch.randint(9, [3]),
    "in-place": lambda: X.clone().normal_() + nn.init.orthogonal_(X.clone()),
    "generator": lambda: torch.rand(3, generator=torch.Generator()),
    "dropout": lambda: slope(nn.Dropout(0.5)),
    "no-formula": lambda: slope(lambda x: torch.distributions.Beta(x + 1, 2.0).rsample()),
    "attention": lambda: nn.functional.scaled_dot_product_attention(X, X, X, dropout_p=0.5),
    "backward": lambda: slope(NoisyBackward.apply),
    "checkpoint": lambda: slope(lambda x: checkpoint(nn.Dropout(), x, use_reentrant=False)),
    "vmap": lambda: torch.vmap(lambda x: x * torch.randn(3), randomness="different")(X),
    "grad": lambda: torch.func.grad(lambda x: (x * torch.randn(3)).square().sum())(X),
    "scan": lambda: ta.scan(lambda c, x: (c + torch.rand(3), None), X, length=2)[0],
    "jit": lambda: ta.jit(lambda x: x + torch.rand(3), "traced")(X),
    "subclass": lambda: torch.rand_like(TwoTensor(X, -X) * torch.rand(3)),
    "profiled": torch.profiler.record_function("noise")(lambda: torch.rand(3)),
    "mode": under_a_mode,
    "inference": woken_in_inference_mode,
    "error": after_an_error,
    "custom": of_a_later_operator,
    "compiled": compiled,
}


@pytest.mark.parametrize("name", CASES)
def test_draws_are_those_of_a_mode_that_sees_everything(name):
    def draws():
        with KeyedRandomness(KEY) as mode:
            return CASES[name](), torch.rand(2), mode.draws

    generator, keys = torch.get_rng_state(), torch._C._dispatch_tls_local_include_set()
    found = draws()
    assert torch.get_rng_state().equal(generator)
    assert repr(torch._C._dispatch_tls_local_include_set()) == repr(keys)
    with Noting():
        torch.testing.assert_close(found, draws(), rtol=0, atol=0)
    assert found[2] > 1


def test_it_sees_only_the_random_operators_and_only_in_its_thread():
    seen, elsewhere = [], []

    class Watched(KeyedRandomness):
        def __torch_dispatch__(self, func, *rest, **named):
            seen.append(str(func))
            return super().__torch_dispatch__(func, *rest, **named)

    with Watched(KEY):
        with KeyedRandomness(KEY):
            assert KeyedRandomness.active().draws == 0
        slope(lambda x: (x * torch.rand(3)).tanh())
        thread = threading.Thread(target=lambda: elsewhere.append(torch.randn(1)))
        thread.start()
        thread.join()
    assert (seen, len(elsewhere)) == (["aten.rand.default"], 1)
