"""Changing a shipped agent's network."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import trl_agents as ta
from trl_agents._base.naming import SHIPPED_RECIPES

from helpers import KEY, assert_same, batch_for

DATA = torch.rand(8, 3)
NETWORKS = {"dqn": 1, "pqn": 1, "qmix": 1, "iql": 3}  # the others have two


class Own(nn.Module):
    def __init__(self, shape, outputs=5):
        super().__init__()
        self.own = nn.Sequential(nn.Flatten(), nn.LazyLinear(outputs, bias=False))
        self.scale = nn.Embedding(1, outputs)

    def forward(self, rows):
        return self.own(rows) * self.scale.weight


def trained(name, **settings):
    recipe = getattr(ta, name)
    env = "CartPole-v1" if name in ("dqn", "pqn") else "Pendulum-v1"
    env = "pure/simple_spread_v4" if recipe.for_groups else DATA if name == "wgan" else env
    env = ta.envs.SimpleSpread(continuous_actions=False) if name == "qmix" else env
    run = {"envs": 2, "rollout": 2} if recipe.experience.on_policy else {"batch_size": 4}
    run |= {"warmup": 2} if recipe.experience.noun == "replay" else {}
    agent = recipe(env, **settings | ({"epochs": 1, "minibatches": 1} if "ppo" in name else {}))
    return agent, ta.train(agent, env, steps=6, backend="eager", **run).state


def weights(state, word):
    return {k: x for k, x in state.items(True, True) if "params" in k and word in k[-1]}


@pytest.mark.slow(but=["wgan"])
@pytest.mark.parametrize("name", SHIPPED_RECIPES)
def test_an_own_network_is_drawn_for_each_seed_and_trained(name):
    agent, state = trained(name, network=Own)
    first, other = agent.init(KEY), agent.init(ta.random.key(1))
    own = weights(state, "own.") | weights(state, "scale.weight")
    assert len(own) == 2 * (NETWORKS | {"wgan": 1}).get(name, 2)
    for key, value in own.items():
        assert (first[key] != value).any()
        assert (first[key] != other[key]).any()


@pytest.mark.slow(but=["ppo"])
@pytest.mark.parametrize("name", SHIPPED_RECIPES)
def test_layer_norm_is_in_every_network(name):
    actor = {"actor_hidden": (6,)} if name == "xqc" else {}
    agent, state = trained(name, hidden=(6,), layer_norm=True, **actor)
    learner = agent._learners["agent"].agent if hasattr(agent, "_learners") else agent
    norms = {m for m in learner.learning.inventory.modules if isinstance(m, nn.LayerNorm)}
    assert len(norms) == NETWORKS.get(name, 2)
    assert all(x.isfinite().all() for x in weights(state, "").values())


def test_for_pictures_a_network_replaces_the_convolutions():
    spaces, pixels = (
        ta.Spaces(Box(0, 255, (20, 24, 3), "uint8"), Discrete(2)),
        torch.rand(20, 24, 3),
    )
    trunk = ta.networks.Trunk(spaces, (), network=lambda shape: nn.AdaptiveAvgPool2d(1))
    torch.testing.assert_close(trunk(255 * pixels), pixels.mean((0, 1)))
    assert ta.networks.Trunk(spaces, (7,), network=Own).features == 7


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_a_frozen_network_keeps_its_weights_and_statistics(name):
    pretrained = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).requires_grad_(False).eval()
    pretrained[1].running_mean.fill_(5)
    expected = {key: x.clone() for key, x in pretrained.state_dict().items()}
    agent = getattr(ta, name)("CartPole-v1", network=lambda shape: pretrained)
    agent.write_back(agent.update(agent.init(KEY), batch_for(name), KEY)[0])
    assert_same(dict(pretrained.state_dict()), expected)


@pytest.mark.parametrize("network", [None, Own])
@pytest.mark.parametrize("seen", [Box(0, 255, (20, 24, 3), "uint8"), Box(-1, 1, (3,))])
def test_layer_norm_reaches_convolutions_and_own_networks(seen, network):
    trunk = ta.networks.Trunk(ta.Spaces(seen, Discrete(2)), (), layer_norm=True, network=network)
    norms = sum(isinstance(module, nn.LayerNorm) for module in trunk.modules())
    assert norms == (1 if network else 2 if len(seen.shape) == 3 else 0)
    assert trunk(torch.as_tensor(seen.sample())).shape == (trunk.features,)


def test_an_own_network_reads_samples_that_are_single_numbers():
    def network(shape):
        return nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 3))

    assert ta.networks.OwnNetwork(network, ())(torch.zeros(5)).shape == (5, 3)


def test_a_teams_layers_name_an_unknown_activation():
    with pytest.raises(ta.InputError, match="Did you mean 'relu'"):
        ta.networks.Independent(2, 3, 1, activation="rleu")


def test_a_network_that_cannot_be_used_or_makes_a_setting_idle():
    with pytest.raises(ta.InputError, match="function from a shape to a new module"):
        ta.dqn("CartPole-v1", network=nn.Linear(4, 4))
    with pytest.raises(ta.InputError, match=r"must turn \[rows, 4\] into one tensor"):
        ta.dqn("CartPole-v1", network=lambda shape: nn.Linear(3, 4))
    with pytest.raises(ta.InputError, match=r"network\(\(4,\)\) failed: TypeError"):
        ta.dqn("CartPole-v1", network=lambda width: nn.Linear(width, 4))
    with pytest.raises(ta.InputError, match="hidden would have no effect"):
        ta.dqn("CartPole-v1", network=Own, hidden=(8,))


@pytest.mark.slow
def test_a_run_with_an_own_network_needs_its_agent_again(tmp_path):
    agent = ta.dqn("CartPole-v1", network=Own)
    ta.train(agent, "CartPole-v1", steps=8, warmup=4, backend="eager", out=tmp_path)
    with pytest.raises(ta.InputError, match="Only Python can give 'network'"):
        ta.load_agent(tmp_path)
    assert ta.resume(tmp_path, agent, steps=10).steps == 10
