"""An entry of the action whose bounds are equal."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict

import trl_agents as ta

from helpers import SMALL
from toy_envs import Ramp


def weights(run):
    return torch.cat([x.flatten() for x in run.state["params"].values(True, True)])


class Stuck(Ramp):
    """The middle entry of its action has one possible value."""

    action_space = Box(np.float32([-2, 0.5, 0]), np.float32([2, 0.5, 1]))

    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(action)


def test_crossq_trains_with_an_action_entry_whose_bounds_are_equal():
    agent = ta.crossq(Stuck, **SMALL)
    run = ta.train(agent, Stuck, steps=12, warmup=4, batch_size=4, backend="eager")
    assert weights(run).isfinite().all()
    assert float(agent.learning.loss.target_entropy) == pytest.approx(-2)


@pytest.mark.slow
def test_sac_trains_with_an_action_entry_whose_bounds_are_equal():
    agent = ta.sac(Stuck, **SMALL)
    run = ta.train(agent, Stuck, steps=12, warmup=4, batch_size=4, backend="traced")
    assert run.metrics[-1]["updates"] > 0
    assert weights(run).isfinite().all()
    assert ta.evaluate(agent, run.state, Stuck, episodes=1).tolist() == [24]

    # The entry adds nothing to the entropy, or to its target.
    loss = agent.learning.loss
    assert float(loss.target_entropy) == pytest.approx(math.log(2) + math.log(0.5) - 2)
    seen = TensorDict(observation=torch.zeros(5, 1), batch_size=[5])
    with loss.actor_network_params.to_module(loss.actor_network):
        distribution = loss.actor_network.get_dist(seen)
    action, log_prob = distribution.rsample_and_log_prob()
    others = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(seen["loc"][:, ::2], seen["scale"][:, ::2]),
        [
            torch.distributions.TanhTransform(),
            torch.distributions.AffineTransform(torch.tensor([0, 0.5]), torch.tensor([2, 0.5])),
        ],
    )
    assert (action[:, 1] == 0.5).all()
    for found in (log_prob, distribution.log_prob(action)):
        torch.testing.assert_close(found, others.log_prob(action[:, ::2]).sum(1), atol=1e-3, rtol=0)
