"""Layers and habits of torch that a trace could get wrong, against plain torch."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import trl_agents as ta

from helpers import KEY


class Loss(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, batch):
        found = self.function(self.network, batch["x"])
        return TensorDict(found if isinstance(found, dict) else {"loss": found})


def agent_of(network, function, **update):
    policy = TensorDictModule(nn.Identity(), ["x"], ["y"])
    update = update or {"optimizer": ta.optim.sgd(1.0)}
    return ta.compose(loss=Loss(network, function), policy=policy, weights="keep", **update)


def rows():
    """All alike, so that it doesn't matter which a run draws."""
    return TensorDict(x=torch.randn(1, 6, 4).repeat(8, 1, 1), batch_size=[8])


def straight_through(network, x):
    hidden = network(x)
    hidden.data = hidden.data.sign()
    return (hidden - 0.3).square().mean()


HELPER = ta.jit(torch.tanh, "traced")
FUNCTIONS = {
    "lstm": lambda network, x: network(x)[0].square().mean(),
    "pdist": lambda network, x: functional.pdist(network(x)[0].T.contiguous()).mean(),
    "weight norm": lambda n, x: (x @ torch._weight_norm(n.weight.T, n.bias[:, None])).sin().mean(),
    "jitted helper": lambda network, x: HELPER(network(x)).square().mean(),
    "data": straight_through,
}


@pytest.mark.slow(but=["lstm-traced"])
@pytest.mark.filterwarnings("ignore:.*assigns to a tensor's .data.*Using the eager backend")
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *[(name, "traced") for name in ("lstm", "pdist", "weight norm")],
        *[
            ("lstm", "compiled"),
            ("pdist", "compiled"),
            ("jitted helper", "eager"),
            ("data", "auto"),
        ],
    ],
)
def test_a_step_is_that_of_plain_torch(name, backend):
    network = nn.LSTM(4, 4, batch_first=True) if name == "lstm" else nn.Linear(4, 4)
    plain, data = copy.deepcopy(network), rows()
    reference = (lambda n, x: n(x).tanh().square().mean()) if "jit" in name else FUNCTIONS[name]
    reference(plain, data["x"]).backward()
    agent = agent_of(network, FUNCTIONS[name])
    run = ta.train(agent, data, steps=1, batch_size=8, backend=backend, progress=False)
    for label, weight in plain.named_parameters():
        found = run.state["params", f"network.{label}"]
        torch.testing.assert_close(found, weight.detach() - weight.grad, atol=2e-5, rtol=0)


@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_a_checkpoint_draws_the_same_when_it_computes_again(backend):
    def dropped(weight):
        return functional.dropout(weight, 0.5).square().sum()

    def loss(network, x):
        return checkpoint(dropped, network.weight, use_reentrant=False) + dropped(network.weight)

    network = nn.Linear(100, 1, bias=False)
    plain = agent_of(network, lambda n, x: dropped(n.weight) + dropped(n.weight))
    state = plain.init(KEY)
    found = ta.jit(agent_of(network, loss).update, backend)(state, rows(), KEY)[0]
    expected = plain.update(state, rows(), KEY)[0]
    torch.testing.assert_close(*(x["params", "network.weight"] for x in (found, expected)))


def test_a_write_shows_in_unsafe_chunks():
    def function(x):
        first, _ = (x := x * 1).unsafe_chunk(2)
        x.add_(1)
        return first * 1

    assert ta.jit(function, "traced")(torch.zeros(4)).tolist() == [1, 1]


def test_what_an_update_could_not_honour_is_refused():
    def clamps(network, x):
        network.weight.data = network.weight.data.clamp(-0.01, 0.01)
        return network(x).sum()

    def named(*names):
        return lambda n, x: {"loss": n(x).sum(), "q": n(x), **{name: x.sum() for name in names}}

    network = nn.Linear(4, 4)
    for function, words in [
        (clamps, r"'network\.weight\.data'"),
        (named("q/mean"), "Two metrics are named 'q/mean'"),
        (named("grad_norm/loss"), "Two metrics are named 'grad_norm/loss'"),
    ]:
        agent = agent_of(network, function)
        with pytest.raises(ta.InputError, match=words):
            agent.update(agent.init(KEY), rows(), KEY)
    phase = ta.Phase("loss", None, torch.optim.Adam(network.parameters()))
    with pytest.raises(ta.InputError, match="the same optimizer"):
        agent_of(network, named(), phases=[phase, phase])
    with pytest.raises(ta.InputError, match="betas"):
        ta.optim.adam(betas=(0.9, 0.99999999))
    network.weight.register_hook(torch.zeros_like)
    with pytest.raises(ta.InputError, match=r"'network\.weight' has a hook"):
        agent_of(network, named())


def test_a_custom_operator_that_draws_is_refused():
    @torch.library.custom_op("unusual::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    noise.register_fake(torch.empty_like)
    agent = agent_of(nn.Linear(4, 4), lambda network, x: (network(x) * noise(x)).sum())
    with pytest.raises(ta.InputError, match=r"unusual\.noise.* draws from torch's generator"):
        ta.train(agent, rows(), steps=1, batch_size=8, backend="traced", progress=False)


def test_a_custom_operator_that_draws_in_place_is_refused():
    @torch.library.custom_op("unusual::fill", mutates_args=["x"])
    def fill(x: torch.Tensor) -> None:
        x.uniform_()

    def loss(network, x):
        fill(noise := torch.zeros_like(x))
        return (network(x) * noise).sum()

    agent = agent_of(nn.Linear(4, 4), loss)
    with pytest.raises(ta.InputError, match=r"unusual\.fill.* draws from torch's generator"):
        ta.train(agent, rows(), steps=1, batch_size=8, backend="traced", progress=False)
