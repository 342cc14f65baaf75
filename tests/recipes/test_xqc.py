"""XQC against its formula, and the returns that it divides rewards by."""

import math

import pytest
import torch
from torch.nn.functional import batch_norm, linear, normalize
from torchrl.objectives import SoftUpdate

import trl_agents as ta
from trl_agents._torch.randomness import KeyedRandomness

from helpers import KEY, small, stored, transitions

ENV, SO_FAR = "Pendulum-v1", ("next", "discounted_return")
TINY = {"hidden": (8,), "actor_hidden": (6,), "atoms": 11, "input_eps": 0.2}


def outputs(state, prefix, rows, member=..., training=True):
    """Of a network with one hidden layer, by its weights in `state`. Training moves statistics."""
    groups = (state[role].items() for role in ("params", "targets", "buffers"))
    own = {name: x[member] for group in groups for name, x in group if name.startswith(prefix)}

    def named(end):
        (found,) = (x for name, x in own.items() if name.endswith(end))
        return found

    def norm(x, k):
        kinds = ("running_mean", "running_var", "weight", "bias")
        given = (named(f"layers.{k}.{kind}") for kind in kinds)
        return batch_norm(x, *given, training, momentum=0.01, eps=1e-5 if k else TINY["input_eps"])

    features = norm(linear(norm(rows, 0), named("layers.1.weight")), 2).relu()
    head = "linear" if prefix == "actor" else "head"
    return linear(features, named(f"{head}.weight"), named(f"{head}.bias"))


def drawn(state, rows, training):
    loc, log_scale = outputs(state, "actor", rows, training=training).chunk(2, -1)
    normal = torch.distributions.Normal(loc, log_scale.exp())
    raw = loc + log_scale.exp() * torch.randn(loc.shape)
    return raw.tanh(), normal.log_prob(raw) - (2 * (1 - raw.tanh() ** 2)).log()


@pytest.mark.parametrize("steps", [None, 3])
def test_its_losses_are_the_papers(steps):
    agent = small("xqc", ENV, gamma=0.9, alpha=0.3, lr=0.0, policy_delay=1, **TINY)
    state, batch = agent.init(KEY), transitions(ENV, 16)
    state["targets"] = state["targets"].apply(lambda x: x + 0.3 * ta.random.normal(KEY, x.shape))
    batch[SO_FAR] = 2 * ta.random.normal(KEY, (16, 1))
    batch.update({"steps_to_next_obs": torch.full((16, 1), steps)} if steps else {})
    metrics = agent.update(state, batch, KEY)[1]

    now, after, support = batch["observation"], batch["next"], torch.linspace(-5, 5, 11)
    with KeyedRandomness(KEY):
        next_action, next_log_prob = drawn(state, after["observation"], training=False)
        action, log_prob = drawn(state, now, training=True)
    taken = torch.cat([now, batch["action"] / 2], 1)
    pairs = torch.cat([taken, torch.cat([after["observation"], next_action], 1)])
    later = torch.stack([outputs(state, "target", pairs, k)[16:].softmax(1) for k in range(2)])
    lower, target = (later @ support).argmin(0), torch.zeros(16, 11)
    rewards = after["reward"] / batch[SO_FAR].std(correction=0)
    for row in range(16):
        discount = 0 if after["terminated"][row] else 0.9 ** (steps or 1)
        for atom, chance in zip(support, later[lower[row], row], strict=True):
            moved = float(rewards[row] + discount * (atom - 0.3 * next_log_prob[row]))
            place = min(max(moved, -5), 5) + 5
            below = min(math.floor(place), 9)
            target[row, below] += chance * (below + 1 - place)
            target[row, below + 1] += chance * (place - below)
    log_q = torch.stack([outputs(state, "qvalue", pairs, k)[:16].log_softmax(1) for k in range(2)])
    tried = torch.cat([now, action], 1)
    q = torch.stack([outputs(state, "qvalue", tried, k, False).softmax(1) for k in range(2)])
    expected = {
        "loss_qvalue": -(target * log_q).sum() / 16,
        "loss_actor": (0.3 * log_prob[:, 0] - (q @ support).amin(0)).mean(),
        "loss_alpha": -math.log(0.3) * (log_prob + math.log(2) - 0.5).mean(),
        "td_error": ((log_q.exp() - target) @ support).abs().amax(0).square(),
    }
    assert 0 < lower.sum() < 16
    assert after["terminated"].any()
    torch.testing.assert_close(metrics.select(*expected).to_dict(), expected, atol=2e-6, rtol=1e-5)


def test_linear_weights_keep_unit_rows_and_the_actor_learns_on_every_third_update():
    agent = small("xqc", ENV, lr=0.05, **TINY)
    states = [agent.init(KEY)]
    for seed in range(3):
        states.append(agent.update(states[-1], transitions(ENV, 16, seed=seed), KEY)[0])
    ends = ("layers.1.weight", "head.weight", "linear.weight")
    names = [name for name in states[0]["params"].to_dict() if name.endswith(ends)]
    assert len(names) == 4
    for name in names:
        weights = torch.stack([state["params", name] for state in states])
        torch.testing.assert_close(weights, normalize(weights, dim=-1))
        moved = (weights.diff(dim=0).flatten(1).abs().amax(1) > 1e-4).tolist()
        assert moved == [*[name.startswith("qvalue")] * 2, True]


def test_an_option_of_sacs_that_it_would_ignore_is_refused():
    with pytest.raises(ta.InputError, match="no use for loss_function"):
        ta.losses.XQCLoss(None, None, torch.zeros(2), loss_function="l1")


def test_a_run_stores_each_episodes_discounted_return():
    env, settings = ta.envs.Pendulum(), {"warmup": 100, "envs": 2, "clip_rewards": True}
    env.max_episode_steps = 5
    agent = small("xqc", env, gamma=0.5, **TINY)
    rows = stored(ta.train(agent, env, steps=24, backend="eager", **settings)).reshape(12, 2)
    total = torch.zeros(2, 1)
    for step in rows:
        total = 0.5 * total + step["next", "reward"]
        endless = torch.where(step["next", "truncated"], total / (1 - 0.5**5), total)
        torch.testing.assert_close(step[SO_FAR], endless)
        total = total * ~step["next", "done"]
    assert rows["next", "done"].sum() == 4


@pytest.mark.parametrize("known", [True, False])
def test_a_rare_return_stays_inside_the_critics_range(known):
    seen = []

    def note(state, batch, key):
        seen.append(batch["next", "reward"].max())
        return state, batch

    policy = ta.networks.q_actor("CartPole-v1", ta.networks.Trunk("CartPole-v1", (8,)))
    parts = {"policy": policy, "loss": ta.losses.dqn_loss(policy, gamma=0.9), "weights": "fresh"}
    parts["updater"] = SoftUpdate(parts["loss"], tau=0.1)
    phases = [ta.Stage(note, prepared=True), ta.Phase(None, None, ta.optim.sgd())]
    agent = ta.compose(env="CartPole-v1", phases=phases, normalize_returns=True, **parts)
    batch = transitions("CartPole-v1", 400)
    batch["next", "reward"] = 7.0 * (torch.arange(400) == 0)[:, None]
    batch["next", "terminated"] = torch.zeros(400, 1, dtype=torch.bool)
    batch.update({SO_FAR: batch["next", "reward"]} if known else {})
    agent.update(agent.init(KEY), batch, KEY)
    assert float(seen[-1]) == pytest.approx(5 if known else 5 * (1 - 0.9))
