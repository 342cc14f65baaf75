"""BiCNet and the prey's DDPG, written out in plain torch."""

import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn.functional import mse_loss

import trl_agents as ta

from helpers import KEY, descend

pytest.importorskip("mpe2")


def group_transitions(group, rows, size, features, seed):
    generator = torch.Generator().manual_seed(seed)

    def normal(width):
        return torch.randn(rows, size, width, generator=generator)

    terminated = (normal(1) > 1)[:, :1].expand(rows, size, 1)  # all end together
    after = {"observation": normal(features), "reward": normal(1), "terminated": terminated}
    before = {"observation": normal(features), "action": normal(5).sigmoid()}
    return TensorDict({group: before, "next": {group: after | {"done": terminated}}}, [rows])


class Plain(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(inputs, 8), nn.ReLU())
        self.lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True)
        self.decoder = nn.Sequential(nn.Linear(12, 6), nn.ReLU(), nn.Linear(6, outputs))

    def forward(self, x):
        return self.decoder(self.lstm(self.encoder(x))[0])


def as_plain(tensors, prefix):
    found = {n.removeprefix(prefix): x for n, x in tensors.items() if n.startswith(prefix)}
    return {
        name.replace("ahead", "lstm").replace("back", "lstm") + "_reverse" * ("back" in name): x
        for name, x in found.items()
    }


def follow(slow, fast, tau):
    for target, online in zip(slow.parameters(), fast.parameters(), strict=True):
        target.data.lerp_(online.data, tau)


def test_bicnet():
    """Three rows of three agents: a broadcast between the two would go unseen by shapes."""
    agent = ta.bicnet("mpe2:simple_spread_v4", preset=False, hidden=(8, 6), action_penalty=0.1)
    state, actor, critic = agent.init(KEY), Plain(18, 5), Plain(23, 1)
    prefixes = {"actor_network.module.body.": actor, "value_network.module.body.": critic}
    for prefix, network in prefixes.items():
        network.load_state_dict(as_plain(state["groups", "agent", "params"], prefix))
    slow_actor, slow_critic = copy.deepcopy((actor, critic))
    for_actor, for_critic = (torch.optim.Adam(net.parameters(), 1e-3) for net in (actor, critic))

    def q(network, x, unit):
        return network(torch.cat([x, unit], -1))

    for number in range(8):
        batch = group_transitions("agent", 3, 3, 18, number)
        state, metrics = agent.update(state, batch, KEY)
        x, after = batch["agent", "observation"], batch["next", "agent"]
        future = q(slow_critic, after["observation"], slow_actor(after["observation"]).tanh())
        target = after["reward"] + 0.95 * future.detach() * ~after["terminated"]
        critic_loss = mse_loss(q(critic, x, 2 * batch["agent", "action"] - 1), target)
        descend(for_critic, critic_loss, clip=0.5)
        unit = actor(x).tanh()
        actor_loss = -q(critic, x, unit).mean() + 0.1 * unit.square().mean()
        descend(for_actor, actor_loss, clip=0.5)
        follow(slow_actor, actor, 1e-3)
        follow(slow_critic, critic, 1e-3)
        torch.testing.assert_close(metrics["loss_value"], critic_loss)
        torch.testing.assert_close(metrics["loss_actor"], actor_loss)
        torch.testing.assert_close(metrics["action_spread"], unit.std(-1, correction=0).mean())
    own = state["groups", "agent"]
    for (prefix, fast), slow in zip(prefixes.items(), (slow_actor, slow_critic), strict=True):
        found = as_plain(own["params"], prefix), as_plain(own["targets"], f"target_{prefix}")
        expected = dict(fast.state_dict()), dict(slow.state_dict())
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)


def test_the_prey():
    env = "mpe2:simple_tag_v4"
    settings = {"gamma": 0.95, "tau": 0.01, "noise": "ou", "sigma": 0.2, "noise_steps": 4_000}
    prey = ta.ddpg(ta.groups(env)["agent"], hidden=(64, 64), **settings)
    team = ta.team(env, {"adversary": "random", "agent": prey})
    state, actor, critic = team.init(KEY), ta.networks.mlp(14, 5), ta.networks.mlp(19, 1)

    def weights(state, prefix):
        own = sorted(state["groups", "agent", "params"].items())
        head, trunk = ([x for n, x in own if n.startswith(prefix + p)] for p in ("head", "trunk"))
        biases, matrices = (trunk + head)[::2], (trunk + head)[1::2]
        return [x for pair in zip(matrices, biases, strict=True) for x in pair]

    prefixes = {"actor_network.module.": actor, "value_network.module.": critic}
    for prefix, network in prefixes.items():
        for weight, value in zip(network.parameters(), weights(state, prefix), strict=True):
            weight.data.copy_(value)
    slow_actor, slow_critic = copy.deepcopy((actor, critic))
    for_actor, for_critic = (torch.optim.Adam(net.parameters(), 1e-3) for net in (actor, critic))
    for number in range(8):
        batch = group_transitions("agent", 16, 1, 14, number)
        state, metrics = team.update(state, batch, KEY)
        x, after = batch["agent", "observation"], batch["next", "agent"]
        later = torch.cat([after["observation"], slow_actor(after["observation"]).tanh()], -1)
        target = after["reward"] + 0.95 * slow_critic(later).detach() * ~after["terminated"]
        loss = mse_loss(critic(torch.cat([x, 2 * batch["agent", "action"] - 1], -1)), target)
        descend(for_critic, loss)
        actor_loss = -critic(torch.cat([x, actor(x).tanh()], -1)).mean()
        descend(for_actor, actor_loss)
        follow(slow_actor, actor, 0.01)
        follow(slow_critic, critic, 0.01)
        torch.testing.assert_close(metrics["loss_value/agent"], loss)
        torch.testing.assert_close(metrics["loss_actor/agent"], actor_loss)
    for prefix, network in prefixes.items():
        expected = list(network.parameters())
        torch.testing.assert_close(weights(state, prefix), expected, rtol=1e-3, atol=2e-5)

    # Each of the five dimensions has its own noise, times an epsilon that falls to 0.001.
    shapes = {"adversary": (3, 16), "agent": (1, 14)}
    seen = TensorDict(
        {g: {"observation": torch.zeros(2_000, *s)} for g, s in shapes.items()}, 2_000
    )
    seen["is_init"] = torch.ones(2_000, 1, dtype=torch.bool)
    for epsilon in (1, 0.5005, 0.001, 0.001):
        state, step = team.act(state, seen, KEY)
        spread = step["agent", "action"][:, 0].std(0) / (0.2 * 0.5 * epsilon)
        torch.testing.assert_close(spread, torch.ones(5), atol=0.06, rtol=0)
