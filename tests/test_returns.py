"""Returns and advantages against TorchRL's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.objectives.value.functional import (
    generalized_advantage_estimate,
    td_lambda_return_estimate,
)

import trl_agents as ta
from trl_agents import returns

from helpers import transitions


@given(st.integers(1, 40), st.floats(0, 1), st.floats(0, 1), st.integers(0, 1000))
def test_advantages_match_torchrl(length, gamma, lmbda, seed):
    after = transitions("CartPole-v1", 3, length, seed=seed)["next"]
    value, next_value = after["observation"][..., :1], after["observation"][..., 1:2]
    expected, _ = generalized_advantage_estimate(
        gamma, lmbda, value, next_value, after["reward"], after["done"], after["terminated"]
    )
    torch.testing.assert_close(
        returns.gae(value, next_value, after, gamma, lmbda, 1), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("terminated", [True, False])
def test_advantages_do_not_leak_across_episodes(terminated):
    done = torch.arange(8)[:, None] == 2
    value, reward = torch.randn(8, 1), torch.ones(8, 1)

    def advantages():
        outcome = {"reward": reward, "done": done, "terminated": done & terminated}
        return returns.gae(value, value, outcome, 0.9, 0.95, 0)[:3]

    before = advantages()
    reward[3:] = 1000
    assert torch.equal(advantages(), before)


ENV = "CartPole-v1"


@given(st.integers(1, 20), st.floats(0, 1), st.floats(0, 1), st.integers(0, 1000))
def test_lambda_returns_match_torchrl(length, gamma, lmbda, seed):
    after = transitions(ENV, 3, length, seed=seed)["next"]
    value = after["observation"][..., :1]
    expected = td_lambda_return_estimate(
        gamma, lmbda, value, after["reward"], after["done"], after["terminated"]
    )
    found = ta.returns.lambda_returns(
        value.masked_fill(after["terminated"], -torch.inf), after, gamma, lmbda
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_discounted_sums_and_a_missing_axis():
    values, discounts = torch.tensor([1.0, 2, 4]), torch.tensor([0.5, 0, 9])
    assert ta.returns.discounted(values, discounts, time=0).tolist() == [2, 2, 4]
    for half in (0.5, torch.full((1, 1), 0.5)):
        assert ta.returns.discounted(torch.ones(3, 1), half)[:, 0].tolist() == [1.75, 1.5, 1]
    with pytest.raises(ta.InputError, match="name the axis"):
        ta.returns.discounted(torch.ones(2, 3), 0.5)
    with pytest.raises(ta.InputError, match=r"reward has shape \[4, 4, 1\], and value \[4, 4\]"):
        ta.returns.gae(torch.ones(4, 4), torch.ones(4, 4), transitions(ENV, 4, 4)["next"], 1, 1)
