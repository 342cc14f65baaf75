"""The WGAN, the data sampler and the data generator, written out in plain torch."""

import copy
import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import trl_agents as ta
from trl_agents import random

from helpers import KEY, descend


def labelled(count, seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(count, 1, 6, 6, generator=generator)
    return images, (images[:, 0, 0, 0] > 0.5).long()


def classifier():
    return nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Conv2d(2, 2, 3), nn.Flatten(), nn.Linear(8, 2)
    )


def copy_of(module, state, prefix):
    network = copy.deepcopy(module)
    network.load_state_dict({name: state["params", prefix + name] for name in module.state_dict()})
    return network


def assert_weights(network, state, prefix):
    expected = copy_of(network, state, prefix).state_dict()
    torch.testing.assert_close(network.state_dict(), expected, rtol=1e-3, atol=2e-5)


def adam(network, lr):
    return torch.optim.Adam(network.parameters(), lr, (0.0, 0.9))


def minibatches(key, rows, parts):
    """The rows of each minibatch, as a phase shuffles them."""
    return random.bits(random.fold_in(key, -1), (1, rows)).argsort(-1).reshape(parts, -1)


def test_the_penalty_of_a_linear_critic_with_weights_3_and_4():
    critic = nn.Linear(2, 1)
    critic.weight.data = torch.tensor([[3.0, 4.0]])
    loss = ta.losses.WGANLoss(ta.wgan(torch.randn(4, 2)).policy_module, critic)
    assert loss.gradient_penalty(torch.randn(7, 2), torch.randn(7, 2)).item() == pytest.approx(16)
    found = loss(TensorDict(sample=torch.randn(7, 2), batch_size=7))
    distance = found["score_generated"] - found["score_real"]
    assert (found["loss_critic"] - distance).item() == pytest.approx(160)


@pytest.mark.slow(but=["eager"])
@pytest.mark.parametrize("backend", ["eager", "compiled"])
def test_wgan(backend):
    agent = ta.wgan(torch.randn(9, 3), hidden=(8,), activation="tanh")
    state, update = agent.init(KEY), ta.jit(agent.update, backend)
    generator = copy_of(ta.networks.mlp(512, 3, (8,), "tanh"), state, "generator.network.")
    critic = nn.Sequential(nn.Identity(), *ta.networks.mlp(3, 1, (8,), "tanh"))
    critic = copy_of(critic, state, "critic.")
    for_generator, for_critic = adam(generator, 1e-4), adam(critic, 1e-4)
    for key in ta.random.split(KEY, 4):
        data, rows = torch.randn(20, 3), []
        state, metrics = update(state, TensorDict(sample=data, batch_size=20), key)
        # The n-th draw of a step comes from fold_in(its key, n).
        for part, own in zip(minibatches(key, 20, 5), ta.random.split(key, 5), strict=True):
            real = data[part]
            fake = generator(ta.random.normal(ta.random.fold_in(own, 0), (4, 512))).detach()
            share = ta.random.uniform(ta.random.fold_in(own, 2), (4, 1))
            between = (share * real + (1 - share) * fake).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            scores = critic(real).mean(), critic(fake).mean()
            loss = scores[1] - scores[0] + 10 * (slope.norm(dim=1) - 1).square().mean()
            descend(for_critic, loss)
            rows.append(torch.stack([*scores, loss]))
        loss = -critic(generator(ta.random.normal(ta.random.fold_in(key, 1), (4, 512)))).mean()
        descend(for_generator, loss)
        names = ("score_real", "score_generated", "loss_critic", "loss_generator")
        expected = [*torch.stack(rows).mean(0), loss]
        torch.testing.assert_close([metrics[n] for n in names], expected, atol=1e-4, rtol=1e-4)
    assert_weights(generator, state, "generator.network.")
    torch.testing.assert_close(state["params", "critic.1.weight"], critic[1].weight)


def test_the_sampler_trains_on_the_chosen_batch_and_pays_for_validation_loss():
    train, validation, before = labelled(13, 0), labelled(20, 1), torch.get_rng_state()
    mine = classifier()
    torch.set_rng_state(before)
    env = ta.data.SamplerEnv(mine, train, validation, batch_size=4, steps=3, cooldown=1)
    env.reset(seed=0)
    plain = copy.deepcopy(env.classifier)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for number, action in enumerate([2, 0, 1]):
        old = cross_entropy(plain(validation[0]), validation[1]).item()
        rows = slice(4 * action, 4 * action + 4 + (action == 2))
        descend(optimizer, cross_entropy(plain(train[0][rows]), train[1][rows]))
        new = cross_entropy(plain(validation[0]), validation[1]).item()
        seen, reward, terminated, truncated, _ = env.step(action)
        assert reward == pytest.approx(math.log(old / new), abs=1e-6)
        assert seen["observation"] == pytest.approx(plain[2].weight.flatten().tolist())
        assert seen["action_mask"].tolist() == [k != action for k in range(3)]
        assert (terminated, truncated) == (False, number == 2)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_samplers_dqn():
    env = ta.data.SamplerEnv(classifier(), labelled(12, 0), labelled(9, 1), batch_size=4)
    agent = ta.dqn(env, hidden=(), lr=1e-5, betas=(0, 0.9), double=False, target_every=20)
    replay = ta.train(agent, env, steps=40, buffer_size=1_000, backend="eager").replay
    state, prefix = agent.init(KEY), "value_network.module.0.module.head.0."
    online = copy_of(nn.Linear(36, 3), state, prefix)
    target, optimizer = copy.deepcopy(online), adam(online, 1e-5)
    for number in range(1, 46):
        b = replay.sample(10)
        state, metrics = agent.update(state, b, KEY)
        wanted = b["next", "reward"] + 0.99 * target(b["next", "observation"]).amax(-1, True)
        loss = mse_loss(online(b["observation"]).gather(-1, b["action"][:, None]), wanted)
        descend(optimizer, loss)
        target = copy.deepcopy(online) if number % 20 == 0 else target
        torch.testing.assert_close(metrics["loss"], loss, rtol=1e-4, atol=0)
    torch.testing.assert_close(
        state["targets", f"target_{prefix}weight"], target.weight, rtol=0, atol=1e-6
    )


def test_the_generators_reward_is_a_new_classifiers_validation_accuracy():
    (images, labels), validation = labelled(30, 0), labelled(200, 1)
    env = ta.data.RewriteEnv(classifier(), (images, labels), validation, batch_size=8, steps=30)
    seen = torch.tensor(env.reset(seed=0)[0])
    own_labels, plain = (seen[:, 0, 0, 0] > 0.5).long(), copy.deepcopy(env.classifier)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(30):
        descend(optimizer, cross_entropy(plain(1 - seen), own_labels))
    fresh, reward, terminated, *_ = env.step((1 - seen).numpy())
    torch.testing.assert_close(env.classifier.state_dict(), plain.state_dict())
    assert reward == (plain(validation[0]).argmax(-1) == validation[1]).float().mean()
    assert terminated
    assert not torch.equal(torch.tensor(fresh), seen)


@pytest.mark.slow
def test_the_generator():
    env = ta.data.RewriteEnv(classifier(), labelled(30, 0), labelled(9, 1), batch_size=5, steps=1)
    actor = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.Sigmoid())
    critic = nn.Sequential(nn.Flatten(), nn.Linear(36, 1))
    agent = ta.data.rewriter(env, actor=actor, critic=critic)
    replay, state = (
        ta.train(agent, env, steps=20, batch_size=5, backend="eager").replay,
        agent.init(KEY),
    )
    actor = copy_of(actor, state, "actor.module.network.")
    critic = copy_of(critic, state, "critic.module.network.")
    assert 1 / 6 < critic[1].weight.abs().max() <= math.sqrt(6 / 37)  # Xavier's, not the default
    for_actor, for_critic = adam(actor, 1e-4), adam(critic, 1e-3)
    for key in ta.random.split(KEY, 5):
        b = replay.sample(5)
        state, metrics = agent.update(state, b, key)
        for (row,) in minibatches(key, 5, 5):
            descend(for_critic, (critic(b["action"][row]).mean() - b["next", "reward"][row]).abs())
        loss = -critic(actor(b["next", "observation"][0])).mean()
        descend(for_actor, loss)
        torch.testing.assert_close(metrics["loss_actor"], loss)
    assert_weights(actor, state, "actor.module.network.")
    assert_weights(critic, state, "critic.module.network.")
    assert ta.check(agent, env)
