"""What a trace could freeze, or refuse for no good reason."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import LowRankMultivariateNormal, Normal
from torch.testing import assert_close
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor

import trl_agents as ta
from trl_agents._base.errors import InputError, Notice

from helpers import rolling_agent

READS = {
    "item": lambda t: t.item(),
    "float": float,
    "list": lambda t: t.tolist(),
    "numpy": lambda t: float(np.linalg.norm(t)),
    "array": lambda t: float(t.numpy()),
    "branch": lambda t: 3.0 if t else 5.0,
    "full": lambda t: torch.full((), t),
    "tensor": lambda t: torch.tensor([t, t]).sum(),
    "scan": lambda t: ta.scan(lambda c, _: (c + t.item(), None), torch.zeros(()), length=2)[0],
    "derived": lambda t: (t * 2).item(),
    "compared": lambda t: 3.0 if t > 1 else 5.0,
}


@pytest.mark.slow(but=["list"])
@pytest.mark.filterwarnings("ignore:.*Using the eager backend")
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_captured_tensor_that_python_reads(read):
    captured, x = torch.tensor(2.0), torch.ones(2)
    fast = ta.jit(lambda x: x * read(captured))
    for value in (2.0, 0.0, 4.0):
        captured.fill_(value)
        assert_close(fast(x), x * read(captured))


@pytest.mark.slow
def test_a_run_sees_a_new_value_of_a_tensor_that_python_reads():
    def history(backend):
        step = torch.tensor(1.0)

        def callback(rows):
            step.mul_(2)

        agent = rolling_agent(lambda x: x + step.item())
        settings = {"steps": 30, "warmup": 2, "batch_size": 4, "log_every": 10}
        run = ta.train(agent, "pure/CartPole-v1", callback=callback, backend=backend, **settings)
        return run.state["stages", "rolled"]

    assert_close(history("traced"), history("eager"))


def test_a_jitted_policy_follows_the_exploration_type():
    module = TensorDictModule(lambda x: (x, x.exp()), ["x"], ["loc", "scale"])
    actor = ProbabilisticActor(module, in_keys=["loc", "scale"], distribution_class=Normal)
    fast, x = ta.jit(lambda x: actor(TensorDict(x=x))["action"], "traced"), torch.zeros(3)
    for kind in (ExplorationType.RANDOM, ExplorationType.DETERMINISTIC, ExplorationType.RANDOM):
        with set_exploration_type(kind):
            assert fast(x).any() == (kind is ExplorationType.RANDOM)


def test_seeds_and_generators_are_not_ignored():
    generator = torch.Generator()

    def seeded(x):
        torch.manual_seed(3)
        return x + torch.rand(2)

    reason = "from a key" if torch.__version__ >= "2.13" else "from a key|Generator"
    for function in (seeded, lambda x: x + torch.rand(2, generator=generator)):
        with pytest.raises(InputError, match=reason):
            ta.jit(function, "traced")(torch.zeros(2))
        generator.manual_seed(3)
        with pytest.warns(Notice, match=reason):
            assert_close(ta.jit(function)(torch.zeros(2)), seeded(torch.zeros(2)))


def test_stock_operations_that_use_strides_inside():
    pictures = nn.Sequential(nn.Conv2d(4, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1))

    def values(x):
        low_rank = LowRankMultivariateNormal(x[:4], x[4:16].view(4, 3), x[:4].exp(), False)
        return [
            pictures(x.view(2, 3, 3, 4).permute(0, 3, 1, 2)).flatten(),
            (x[:16].view(4, 4).T * 2).fill_diagonal_(1).flatten(),
            torch.stft(x, 8, window=torch.ones(8), return_complex=True).real.flatten(),
            low_rank.log_prob(x[-4:])[None],
        ]

    def function(x):
        with torch.enable_grad():
            found = torch.cat(values(x := x.detach().requires_grad_()))
            return found.detach(), torch.autograd.grad(found.square().sum(), x)[0]

    x, fast = torch.randn(2, 72), ta.jit(function, "traced")
    expected = [torch.stack(rows) for rows in zip(*map(function, x), strict=True)]
    assert_close(list(fast(x[0])), [rows[0] for rows in expected], atol=1e-4, rtol=1e-4)
    assert_close(list(torch.vmap(fast)(x)), expected, atol=1e-4, rtol=1e-4)


def test_machine_code_keeps_the_digits_of_eager_torch():
    def function(x):
        rounded = x.bfloat16().float(), x.half().float() - x
        divided = x // 0.1, x % 0.1, x // (x - 1), (x / (x - 1) * 0).isnan()
        return (x * 1e-8).expm1().log(), *rounded, *divided

    fast = ta.jit(function, "compiled")
    fast(torch.full((32,), 1e8))  # which passes the check whatever happens near 0
    x = torch.tensor([1.003, 257.0, 0.5, 1.0, 0.7, -0.7, 3.0, 2.0]).repeat(4)
    assert_close(fast(x), function(x), equal_nan=True, atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    "write",
    [
        lambda y, x: y.pow_(3),
        lambda y, x: y.pow_(x),
        lambda y, x: y.float_power_(2.0),
        lambda y, x: y.add_(x, alpha=2).clamp_(0, 3).mul_(y),
        lambda y, x: y.masked_fill_(x > 1, 7.0),
        lambda y, x: y.gt_(x[0]),
        lambda y, x: y.copy_(x.T).relu_(),
        lambda y, x: y.copy_(x[0].float()),
        lambda y, x: y.copy_(x).neg_(),
        lambda y, x: y.fill_(2),
    ],
)
@pytest.mark.parametrize("seen", [False, True])
def test_a_write_into_a_new_tensor_with_or_without_a_view_of_it(write, seen):
    def function(x):
        y = x * 2
        others = y[1] if seen else y + 1
        write(y, x)
        return y, others, x * 1

    given = torch.rand(3, 3, dtype=torch.float64) + 0.5
    torch.testing.assert_close(ta.jit(function, "traced")(given), function(given))
