import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.modules import QValueActor
from torchrl.objectives import SoftUpdate

import trl_agents as ta
from trl_agents._base.errors import Notice

from helpers import KEY, TASKS, assert_close, assert_same, batch_for, long_but, quick, small

LIKE = {"iql": "sac", "td3_bc": "td3", "crossq": "sac", "xqc": "sac"}  # whose batches serve


def train(name, agent=None, updates=50, **settings):
    steps = updates * 8 if name in ("a2c", "ppo") else 10 + updates
    settings = {"steps": steps, "backend": "traced"} | quick(name) | settings
    return ta.train(agent or small(name), TASKS[name], **settings)


@pytest.mark.slow(but=["dqn"])
@pytest.mark.parametrize("name", long_but(TASKS, "dqn", "td3", "ppo"))
def test_a_member_is_its_seed_alone(name):
    alone, many = train(name, seed=7), train(name, seed=5, seeds=3)
    assert (many.state.shape, many.state["counters", "updates"].tolist()) == ((3,), [50] * 3)
    assert_close(many.state[2], alone.state, atol=2e-4)
    assert [row["seed"] for row in many.metrics] == [5, 6, 7]


@pytest.mark.slow
def test_draws_do_not_depend_on_the_populations_size():
    first, second = (train("dqn", seeds=size).replay.storage._storage for size in (2, 12))
    assert torch.equal(first["action"][:60, 1], second["action"][:60, 1])
    assert torch.equal(first["observation"][:60, 1], second["observation"][:60, 1])


@pytest.mark.slow
def test_each_varied_value_goes_with_every_seed():
    run = train("ddpg", updates=10, seeds=2, vary={"lr": [1e-4, 1e-2], "gamma": "0.5,0.9"})
    assert [(m.seed, *m.settings.values()) for m in run.members[:5]] == [
        (0, 1e-4, 0.5), (1, 1e-4, 0.5), (0, 1e-4, 0.9), (1, 1e-4, 0.9), (0, 1e-2, 0.5),
    ]  # fmt: skip
    assert_close(
        run.state[5], train("ddpg", small("ddpg", lr=1e-2, gamma=0.5), 10, seed=1).state, atol=2e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TASKS, *LIKE, "discrete sac"])
def test_every_sweepable_setting_lives_in_the_state(name):
    """If one were frozen into the trace, its members would silently be alike.

    So a graph that was traced with one value of each must do what an agent with others does.
    """
    name, like = ("sac", "dqn") if name == "discrete sac" else (name, LIKE.get(name, name))
    schema = getattr(ta, name).schema
    varying = [setting for setting in schema.declarations if schema.can_vary(setting)]
    noisy = {"noise": "ou"} if name in ("ddpg", "td3", "td3_bc") else {}
    if name == like == "sac":  # its actions are in a Box
        varying.remove("entropy_share")
    if "first_sigma" in varying:  # it only sets a first weight, for actions in a Box
        varying.remove("first_sigma")

    def agent(whole, share, **changes):
        values = {x: whole if schema.kind(x) is int else share for x in varying}
        if name == "dqn" and not changes:
            del values["target_every"]
        return small(name, TASKS[like], **noisy | values | changes)

    def play(act, update, state):
        batch, actions = batch_for(like), []
        for key in ta.random.split(KEY, 4):
            state, step = act(state, batch.select("observation").reshape(-1), key)
            state = update(state, batch, key)[0]
            actions.append(step["action"])
        return {"state": state, "actions": torch.stack(actions)}

    # With tau DQN has no target_every, and epsilon_steps matters only if epsilon has a way to go.
    for changes in [{}, {"tau": 0, "epsilon_start": 1}] if name == "dqn" else [{}]:
        first, second = agent(2, 0.02, **changes), agent(99, 0.3, **changes)
        graphs = [ta.jit(function, "traced") for function in (first.act, first.update)]
        play(*graphs, first.init(KEY))
        expected = play(second.act, second.update, second.init(KEY))
        assert_close(play(*graphs, second.init(KEY)), expected)


def test_a_composed_agent_varies_by_the_names_in_its_state():
    def agent(lr):
        q = QValueActor(nn.Linear(4, 2), action_space="categorical")
        loss = ta.losses.dqn_loss(q)
        updater = SoftUpdate(loss, tau=0.1)
        return ta.compose(
            env=TASKS["dqn"],
            policy=q,
            loss=loss,
            updater=updater,
            optimizer=ta.optim.adam(lr),
            weights="fresh",
        )

    assert_close(
        train("dqn", agent(1.0), vary={"lr": [0.1, 0.01]}).state[1], train("dqn", agent(0.01)).state
    )
    with pytest.raises(ta.InputError, match="Did you mean 'gamma'"):
        train("dqn", agent(1.0), vary={"gama": [0.9]})


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"hidden": [8, 16]}, "'hidden': it is structural"),
        ({"batch_size": [8, 16]}, "'batch_size': it is structural"),
        ({"max_grad_norm": [0, 1]}, "0 switches a part"),
        ({"gamma": [0.9, 2]}, "gamma must be"),
        ({"lr": 0.1}, "needs a list"),
        ({"gama": [0.9]}, "Did you mean 'gamma'"),
    ],
)
def test_what_cannot_vary_is_refused(vary, message):
    with pytest.raises(ta.InputError, match=message):
        train("dqn", vary=vary)


@pytest.mark.slow
@pytest.mark.parametrize("name", long_but(["dqn", "ddpg", "a2c"], "dqn"))
def test_a_member_that_diverges_is_reported_and_harms_no_other(name, tmp_path):
    agent = small(name, optimizer="sgd", max_grad_norm=0)
    with pytest.warns(Notice, match=r"Member 1 \(seed 0, lr .*diverged. The loss '\w+' turned NaN"):
        run = train(name, agent, vary={"lr": [1e-3, 1e15]}, out=tmp_path, eval_episodes=1)
    assert list(run.diverged) == [1]
    assert_same(run.state[0], train(name, agent, vary={"lr": [1e-3, 1e-2]}).state[0])
    assert list(ta.resume(tmp_path, steps=run.steps + 8).diverged) == [1]


@pytest.mark.slow
def test_one_of_many_is_saved_loaded_and_used_alone(tmp_path):
    run = train("dqn", updates=5, seeds=8)
    ta.save(run.state[3], tmp_path / "new" / "fourth.safetensors")
    agent = small("dqn")
    state = ta.load(tmp_path / "new" / "fourth.safetensors", agent)
    assert_same(state, run.state[3])
    assert agent.act(state, TensorDict(observation=torch.zeros(4)), KEY)[1]["action"].shape == ()
    together = ta.evaluate(agent, run.state, "CartPole-v1", episodes=3)
    assert together[3].tolist() == ta.evaluate(agent, state, "CartPole-v1", episodes=3).tolist()
    assert len(run.replay) == 8 * run.steps


@pytest.mark.slow(but=["dqn-lr_decay_updates-values3"])
@pytest.mark.parametrize(
    ("name", "setting", "values"),
    [
        ("dqn", "weight_decay", [0.01, 10.0]),
        ("dqn", "max_grad_norm", [10.0, 1e-3]),
        ("dqn", "tau", [0.01, 0.5]),
        ("dqn", "lr_decay_updates", [99, 4]),
        ("ddpg", "noise_steps", [999, 2]),
    ],
)
def test_varying_a_setting_that_is_off_by_default_switches_it_on(name, setting, values):
    varied = train(name, updates=4, vary={setting: values}, backend="eager")
    alone = train(name, small(name, **{setting: values[1]}), 4, backend="eager")
    assert_same(varied.state[1], alone.state)


def test_a_number_that_nothing_reads_cannot_be_varied():
    q = QValueActor(nn.Linear(4, 2), action_space="categorical")
    loss = ta.losses.dqn_loss(q)
    loss.register_buffer("spare", torch.tensor(1.0))
    parts = {"updater": SoftUpdate(loss, tau=0.1), "optimizer": ta.optim.adam(), "weights": "fresh"}
    agent = ta.compose(env="CartPole-v1", policy=q, loss=loss, **parts)
    with pytest.raises(ta.InputError, match="nothing reads it"):
        train("dqn", agent, vary={"spare": [1, 2]})
