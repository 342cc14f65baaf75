import copy
import pickle
import random

import numpy as np
import pytest
import torch

import trl_agents as ta

from helpers import KEY, TASKS, assert_close, assert_same, batch_for, small, transitions

every_agent = pytest.mark.parametrize("name", TASKS)


def generators():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def disturb_generators():
    torch.seed(), np.random.seed(), random.seed()


@pytest.mark.slow(but=["eager-a2c"])
@every_agent
@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_inputs_are_unchanged_and_the_key_decides(name, backend):
    agent, batch = small(name, normalize=True), batch_for(name)
    batch["td_error"] = torch.zeros(*batch.shape, 1)  # which a stock loss overwrites in place
    state = agent.init(KEY)
    for function, data in ((agent.update, batch), (agent.act, batch.select("observation"))):
        function, copies = ta.jit(function, backend), (state.clone(), data.clone())
        first = function(state, data, KEY)
        disturb_generators()
        before = generators()
        second = function(state, data, KEY)
        assert generators() == before
        for pair in zip((*first, state, data), (*second, *copies), strict=True):
            assert_same(*pair)
    assert not torch.equal(function(state, data, ta.random.key(1))[1]["action"], first[1]["action"])


@every_agent
def test_making_and_initialising_leave_the_generators_alone(name):
    before = generators()
    first = small(name).init(KEY)
    assert generators() == before
    disturb_generators()
    agent = small(name)
    assert_same(first, agent.init(KEY))
    other = agent.init(ta.random.key(1))["params"]
    assert all(not torch.equal(x, first["params", n]) for n, x in other.items() if x.ndim > 1)


@pytest.mark.slow(but=["a2c"])
@every_agent
def test_interleaved_states_do_not_interact(name):
    agent, batches = small(name), [batch_for(name, seed) for seed in range(3)]
    mixed = [agent.init(key) for key in ta.random.split(KEY)]
    alone = mixed[0]
    for batch in batches:
        alone, _ = agent.update(alone, batch, KEY)
    for batch in batches:
        mixed = [agent.update(state, batch, KEY)[0] for state in mixed]
    assert_same(mixed[0], alone)


@pytest.mark.slow(but=["dqn"])
@every_agent
def test_vmap_equals_a_loop(name):
    agent, keys = small(name, normalize=True), ta.random.split(KEY, 3)
    states, batches = (
        torch.vmap(agent.init)(keys),
        torch.stack([batch_for(name, n) for n in range(3)]),
    )
    assert_same(states[2], agent.init(keys[2]))
    for function, data in ((agent.update, batches), (agent.act, batches.select("observation"))):
        together = torch.vmap(function)(states, data, keys)
        for member in range(3):
            alone = function(states[member], data[member], keys[member])
            for joint, single in zip(together, alone, strict=True):
                assert_close(joint[member], single)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_jit_and_vmap_nest_both_ways_with_a_shared_batch(name):
    agent, keys, batch = small(name), ta.random.split(KEY, 2), batch_for(name)
    states, axes = torch.vmap(agent.init)(keys), (0, None, 0)
    expected = agent.update(states[1], batch, keys[1])[0]
    for function in (
        ta.jit(torch.vmap(agent.update, axes), "traced"),
        torch.vmap(ta.jit(agent.update), axes),
    ):
        assert_close(function(states, batch, keys)[0][1], expected)


@pytest.mark.slow
def test_the_users_modules_are_left_as_they_were():
    agent = small("ddpg")
    loss = agent.learning.loss
    before = copy.deepcopy(loss.state_dict()), [id(weight) for weight in loss.parameters()]
    ta.jit(agent.update, "traced")(agent.init(KEY), batch_for("ddpg"), KEY)
    agent.update(agent.init(KEY), batch_for("ddpg"), KEY)
    assert [id(weight) for weight in loss.parameters()] == before[1]
    tensors = {name: x for name, x in loss.state_dict().items() if isinstance(x, torch.Tensor)}
    torch.testing.assert_close(tensors, {name: before[0][name] for name in tensors}, rtol=0, atol=0)
    loss(batch_for("ddpg"))["loss_actor"].backward()
    assert all(weight.grad is not None for weight in loss.actor_network.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_update_works_where_gradients_are_off(mode):
    agent, batch = small("dqn"), batch_for("dqn")
    state = agent.init(KEY)
    with mode():
        result = agent.update(agent.update(state, batch, KEY)[0], batch, KEY)[0]
    assert_same(result, agent.update(agent.update(state, batch, KEY)[0], batch, KEY)[0])


def test_a_hyperparameter_changes_without_a_new_trace():
    agent, batch = small("dqn"), transitions("CartPole-v1", 8)
    update, state = ta.jit(agent.update, "traced"), agent.init(KEY)
    update(state, batch, KEY)
    state["hyper", "gamma"], state["hyper", "loss.lr"] = torch.tensor(0.5), torch.tensor(0.1)
    other = small("dqn", gamma=0.5, lr=0.1)
    both = update(state, batch, KEY)[0], other.update(other.init(KEY), batch, KEY)[0]
    assert_close(*(x.exclude("made_with") for x in both))
    assert len(update._traces) == 1


def test_a_shipped_agent_survives_pickling():
    agent = small("ddpg", tau=0.3)
    assert_same(pickle.loads(pickle.dumps(agent)).init(KEY), copy.deepcopy(agent).init(KEY))
