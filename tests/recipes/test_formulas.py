"""The classic systems, written out in plain torch, and cases that were worked by hand."""

import math

import pytest
import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.functional import linear, mse_loss, smooth_l1_loss
from torchrl.modules import ProbabilisticActor, QValueActor
from torchrl.objectives import A2CLoss, DQNLoss, SoftUpdate

import trl_agents as ta

from helpers import KEY, descend, observe, transitions
from toy_envs import Counter, Walker


def weights(state, group, prefix):
    """One network's tensors as leaves, without the recipe's prefix in their names."""
    return {
        name.removeprefix(prefix): value.clone().requires_grad_(group == "params")
        for name, value in state[group].items()
        if name.startswith(prefix)
    }


def layer(w, name, x):
    return linear(x, w[f"{name}.weight"], w[f"{name}.bias"])


def trunk(w, x, activation=torch.relu):
    return activation(layer(w, "trunk.layers.2", activation(layer(w, "trunk.layers.0", x))))


def assert_weights(state, group, prefix, expected):
    torch.testing.assert_close(weights(state, group, prefix), expected, rtol=1e-3, atol=2e-5)


def test_dueling_double_dqn_with_rmsprop():
    agent = ta.dqn(
        "CartPole-v1",
        preset=False,
        dueling=True,
        init="orthogonal",
        optimizer="rmsprop",
        lr=3e-4,
        target_every=4,
    )
    state, prefix = agent.init(KEY), "value_network.module.0.module."
    online, target = weights(state, "params", prefix), weights(state, "targets", f"target_{prefix}")
    first = online["trunk.layers.2.weight"]
    torch.testing.assert_close(first @ first.T, torch.eye(64) * 0.01**2)
    optimizer = torch.optim.RMSprop(online.values(), 3e-4)

    def q(w, x):
        advantage = layer(w, "head.0.advantage", trunk(w, x))
        return layer(w, "head.0.value", trunk(w, x)) + advantage - advantage.mean(-1, keepdim=True)

    for number in range(1, 11):
        b = transitions("CartPole-v1", 32, seed=number)
        state, metrics = agent.update(state, b, KEY)
        after = b["next"]
        best = q(online, after["observation"]).argmax(-1, keepdim=True)
        future = q(target, after["observation"]).gather(-1, best) * ~after["terminated"]
        loss = mse_loss(
            q(online, b["observation"]).gather(-1, b["action"][:, None]),
            after["reward"] + 0.99 * future,
        )
        descend(optimizer, loss)
        if number % 4 == 0:
            target = {name: value.detach().clone() for name, value in online.items()}
        torch.testing.assert_close(metrics["loss"], loss)
    assert_weights(state, "params", prefix, online)
    assert_weights(state, "targets", f"target_{prefix}", target)


@pytest.mark.parametrize("huber", [False, True], ids=["many environments", "huber"])
def test_ddpg(huber):
    extra = {"loss": "smooth_l1", "actor_reduction": "sum", "exploit": "target"} if huber else {}
    agent = ta.ddpg(
        Walker(),
        preset=False,
        hidden=(256, 128),
        actor_lr=1e-4,
        critic_lr=1e-3,
        tau=1e-3,
        sigma=0,
        **extra,
    )
    state, prefixes = agent.init(KEY), ("actor_network.module.", "value_network.module.")
    actor, critic = (weights(state, "params", prefix) for prefix in prefixes)
    slow_actor, slow_critic = (weights(state, "targets", f"target_{prefix}") for prefix in prefixes)
    for_actor, for_critic = (
        torch.optim.Adam(actor.values(), 1e-4),
        torch.optim.Adam(critic.values(), 1e-3),
    )

    def mu(w, x):
        return layer(w, "head.0", trunk(w, x)).tanh()

    def q(w, x, action):
        return layer(w, "head", trunk(w, torch.cat([x, action], -1)))

    for number in range(8):
        b = transitions(Walker(), 128, seed=number)
        state, metrics = agent.update(state, b, KEY)
        x, after = b["observation"], b["next"]
        future = q(slow_critic, after["observation"], mu(slow_actor, after["observation"]))
        target = after["reward"] + 0.99 * future * ~after["terminated"]
        critic_loss = (smooth_l1_loss if huber else mse_loss)(q(critic, x, b["action"]), target)
        descend(for_critic, critic_loss)
        actor_loss = -(torch.sum if huber else torch.mean)(q(critic, x, mu(actor, x)))
        descend(for_actor, actor_loss)
        for slow, fast in ((slow_actor, actor), (slow_critic, critic)):
            for name in slow:
                slow[name] = 0.999 * slow[name] + 0.001 * fast[name].detach()
        torch.testing.assert_close(metrics["loss_value"], critic_loss, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(metrics["loss_actor"], actor_loss, rtol=1e-3, atol=1e-4)
    for prefix, fast, slow in zip(
        prefixes, (actor, critic), (slow_actor, slow_critic), strict=True
    ):
        assert_weights(state, "params", prefix, fast)
        assert_weights(state, "targets", f"target_{prefix}", slow)

    seen, greedy = b.select("observation"), mu(slow_actor if huber else actor, x)
    assert not torch.allclose(mu(slow_actor, x), mu(actor, x), atol=1e-3)
    torch.testing.assert_close(
        agent.act(state, seen, KEY)[1]["action"], mu(actor, x), atol=1e-4, rtol=0
    )
    for step in (agent.act(state, seen, KEY, explore=False)[1], agent.policy(state)(seen)):
        torch.testing.assert_close(step["action"], greedy, atol=1e-4, rtol=0)


def test_a2c_with_a_shared_trunk():
    agent = ta.a2c("CartPole-v1", preset=False, shared=True, max_grad_norm=0)
    state, prefixes = agent.init(KEY), ("actor_network.module.0.module.", "critic_network.module.")
    body, value_head = (weights(state, "params", prefix) for prefix in prefixes)
    assert set(value_head) == {"head.0.weight", "head.0.bias"}  # the trunk is stored once
    optimizer = torch.optim.Adam([*body.values(), *value_head.values()], 7e-4)

    def value(x):
        return layer(value_head, "head.0", trunk(body, x, torch.tanh))

    for number in range(8):
        b = transitions("CartPole-v1", 3, 5, seed=number)
        goes_on = ~b["next", "done"][:, :-1, 0]
        b["observation"][:, 1:][goes_on] = b["next", "observation"][:, :-1][goes_on]
        state, metrics = agent.update(state, b, KEY)
        after, returns = b["next"], []
        bootstrap = value(after["observation"]).detach() * ~after["terminated"]
        future = bootstrap[:, -1]
        for t in reversed(range(5)):
            future = after["reward"][:, t] + 0.99 * torch.where(
                after["done"][:, t], bootstrap[:, t], future
            )
            returns.insert(0, future)
        advantage = torch.stack(returns, 1) - value(b["observation"])
        log_p = layer(body, "head.0", trunk(body, b["observation"], torch.tanh)).log_softmax(-1)
        policy = -(log_p.gather(-1, b["action"][..., None]) * advantage.detach()).mean()
        entropy = -(log_p.exp() * log_p).sum(-1).mean()
        loss = policy + 0.5 * advantage.square().mean() - 0.001 * entropy
        descend(optimizer, loss)
        ours = sum(metrics[f"loss_{part}"] for part in ("objective", "critic", "entropy"))
        torch.testing.assert_close(ours, loss)
    assert_weights(state, "params", prefixes[0], body)
    assert_weights(state, "params", prefixes[1], value_head)

    seen = b[0, :1].select("observation").expand(200)
    assert agent.act(state, seen, KEY)[1]["action"].unique().tolist() == [0, 1]
    assert len(agent.act(state, seen, KEY, explore=False)[1]["action"].unique()) == 1


class Table(nn.Module):
    """The same outputs for every observation."""

    def __init__(self, *values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, observation):
        return self.values.expand(*observation.shape[:-1], -1)


def table_dqn(online, target, *, double=False, gamma=1.0, tau=0.1):
    q = QValueActor(Table(*online), action_space="categorical")
    loss = DQNLoss(q, double_dqn=double, action_space="categorical")
    loss.make_value_estimator(gamma=gamma)
    updater = SoftUpdate(loss, tau=tau)
    loss.target_value_network_params["module", "0", "module", "values"].data.copy_(
        torch.tensor(target)
    )
    agent = ta.compose(
        env=Counter(),
        policy=q,
        loss=loss,
        updater=updater,
        optimizer=ta.optim.sgd(0.0),
        weights="keep",
    )
    return agent, agent.init(KEY)


def one_transition(reward=0.0, terminated=False, truncated=False):
    flags = {"terminated": torch.tensor([[terminated]]), "truncated": torch.tensor([[truncated]])}
    after = observe([0.0]).update({"reward": torch.tensor([[reward]]), **flags})
    return observe([0.0]).update({"action": torch.tensor([0]), "next": after})


def target_of(agent, state, batch):
    """Read from the squared error, for a Q of 1 and a target above it."""
    return 1 + agent.update(state, batch, KEY)[1]["loss"].sqrt().item()


@pytest.mark.parametrize(("double", "expected"), [(True, 3), (False, 5)])
def test_double_q(double, expected):
    agent, state = table_dqn((1.0, 2.0), (5.0, 3.0), double=double)
    assert target_of(agent, state, one_transition()) == expected


@pytest.mark.parametrize(("terminated", "expected"), [(True, 7), (False, 12)])
def test_only_termination_stops_the_bootstrap(terminated, expected):
    agent, state = table_dqn((1.0, 2.0), (5.0, 3.0))
    assert target_of(agent, state, one_transition(7.0, terminated, truncated=True)) == expected


def test_soft_targets():
    agent, state = table_dqn((1.0, 1.0), (0.0, 0.0))
    for expected in (0.1, 0.19):
        state, _ = agent.update(state, one_transition(), KEY)
        (target,) = state["targets"].values()
        assert target.tolist() == pytest.approx([expected] * 2)


def test_policy_loss_is_not_broadcast():
    probabilities = math.exp(-1), math.exp(-2), 1 - math.exp(-1) - math.exp(-2)
    logits = TensorDictModule(Table(*map(math.log, probabilities)), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, in_keys=["logits"], distribution_class=torch.distributions.Categorical
    )
    loss = A2CLoss(actor, TensorDictModule(Table(0.0), ["observation"], ["state_value"]))
    env = Counter(actions=Discrete(3))
    agent = ta.compose(
        env=env, policy=actor, loss=loss, optimizer=ta.optim.sgd(0.1), weights="keep"
    )
    advantage = torch.tensor([[1.0], [-1.0]])
    batch = observe([0.0], [0.0]).update(
        TensorDict(action=torch.tensor([0, 1]), advantage=advantage, value_target=advantage)
    )
    assert agent.update(agent.init(KEY), batch, KEY)[1]["loss_objective"].item() == pytest.approx(
        -0.5
    )
    with pytest.raises(ta.InputError, match=r"'advantage' has shape \[2\].*must be \[2, 1\]"):
        agent.update(agent.init(KEY), batch.set("advantage", advantage[:, 0]), KEY)
