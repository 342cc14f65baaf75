"""Recurrent agents in whole runs, and the sequences that replay gives them."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker, TransformedEnv
from torchrl.envs.utils import ExplorationType
from torchrl.objectives import ClipPPOLoss

import trl_agents as ta
from trl_agents._torch.tree import size_in_bytes

from helpers import KEY, assert_same, small, stored, trains_as_a_population
from pure_envs import Recall

BRIEF = {
    "dqn": {"warmup": 16, "batch_size": 4, "update_every": 8, "sequence_length": 3, "burn_in": 1},
    "pqn": {"envs": 4, "rollout": 4},
    "a2c": {"envs": 2, "rollout": 4},
    "ppo": {"envs": 2, "rollout": 4},
}


def remembering(name, env, kind="gru", **settings):
    return small(name, env, recurrent=kind, recurrent_size=8, **settings)


def numbered(step, ends):
    """A step of each environment, which observes its own number and the step's."""
    done = torch.tensor(ends)[:, None]
    seen = torch.stack([torch.arange(len(ends)), torch.full((len(ends),), step)], 1).float()
    after = {"observation": seen, "reward": seen[:, 1:], "done": done, "terminated": done}
    after["truncated"] = torch.zeros_like(done)
    return TensorDict({"observation": seen, "next": after}, [len(ends)])


@pytest.mark.slow
@given(st.integers(1, 3), st.integers(15, 22), st.integers(1, 30), st.integers(0, 99))
def test_a_sequence_follows_one_environment_or_marks_where_it_does_not(envs, size, steps, seed):
    ends = np.random.default_rng(seed).random((steps, envs)) < 0.2
    replay = ta.memory.Replay(buffer_size=size, batch_size=200, sequence_length=4, burn_in=1)
    state = replay.init(numbered(0, [False] * envs))
    for step in range(steps):
        state = replay.add(state, numbered(step, ends[step].tolist()))
    batch = replay.sample(state, KEY, {})
    env, step = batch["observation"].long().unbind(-1)
    assert batch.shape == (200, 5)
    assert (step * envs + env >= steps * envs - size).all()
    ended, newest = torch.tensor(ends)[step, env], step == steps - 1
    follows = (env[:, 1:] == env[:, :-1]) & (step[:, 1:] == step[:, :-1] + 1)
    assert (follows | newest[:, :-1]).all()
    breaks = (ended | newest)[:, :-1]
    assert torch.equal(batch["is_init"][:, 1:, 0], breaks)
    assert torch.equal(batch["next", "done"][:, :-1, 0], breaks)
    assert torch.equal(batch["next", "terminated"][..., 0], ended)


def test_replay_holds_each_transition_once_however_long_the_sequences():
    def size(length):
        replay = ta.memory.Replay(buffer_size=1_000, sequence_length=length)
        return size_in_bytes(replay.init(numbered(0, [False])))

    assert size(2) == size(200) <= size(0) + 8 * 1_001


def test_a_run_stores_the_state_that_each_step_began_with():
    agent = remembering("dqn", Recall(), lr=0.0)
    rows = stored(ta.train(agent, Recall(), steps=12, backend="eager", **BRIEF["dqn"]))
    first, before, after = rows["is_init"][:, 0], rows["recurrent_state"], rows["next"]
    assert first.tolist() == [True, False, False, False] * 3
    assert not before[first].any()
    assert torch.equal(before[~first], after["recurrent_state"][~after["done"][:, 0]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ppo", *(pytest.param(x, marks=pytest.mark.long) for x in ("dqn", "pqn", "a2c"))]
)
def test_it_learns_what_no_agent_without_memory_can(name):
    settings, run = {
        "dqn": ({"lr": 3e-3}, {"steps": 3_000, "warmup": 200, "update_every": 4, "batch_size": 8}),
        "pqn": ({"lr": 1e-2}, {"steps": 8_192, "envs": 16, "rollout": 8}),
        "a2c": ({"lr": 1e-2}, {"steps": 12_800, "envs": 16, "rollout": 8}),
        "ppo": ({"lr": 1e-2}, {"steps": 8_192, "envs": 16, "rollout": 8}),
    }[name]
    run |= {"sequence_length": 4, "burn_in": 1} if name == "dqn" else {}
    agent = remembering(name, Recall(), **settings)
    state = ta.train(agent, Recall(), backend="traced", **run).state
    assert ta.evaluate(agent, state, Recall(), 40).mean() == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "kind"), [("dqn", "lstm"), ("pqn", "gru"), ("a2c", "gru"), ("ppo", "lstm")]
)
def test_a_member_learns_what_it_would_alone(name, kind):
    agent = remembering(name, "pure/CartPole-v1", kind)
    trains_as_a_population(agent, "pure/CartPole-v1", "compiled", 1e-4, **BRIEF[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env", "more"),
    [
        ("ppo", "CartPole-v1", {}),
        ("dqn", "CartPole-v1", {"envs": 2, "prioritized": True, "n_step": 2, "buffer_size": 40}),
        pytest.param("dqn", "pure/CartPole-v1", {}, marks=pytest.mark.long),
    ],
)
def test_a_resume_in_mid_episode_is_exact(name, env, more, tmp_path):
    agent = remembering(name, env, "lstm")
    train = functools.partial(ta.train, agent, env, backend="traced", **BRIEF[name], **more)
    train(steps=38, out=tmp_path, eval_every=0)
    assert_same(ta.resume(tmp_path, steps=80).state, train(steps=80).state)


def test_evaluation_is_a_plain_loop_that_carries_the_state():
    def env():
        """Every episode is the same, and its return tells the actions apart."""
        made = gym.make("Pendulum-v1", max_episode_steps=9)
        made.reset = functools.partial(made.reset, options={"x_init": 0, "y_init": 0})
        return made

    agent = remembering("ppo", env, "lstm")
    state = agent.init(KEY)
    state["params"] = state["params"].apply(lambda x: x + torch.randn_like(x))
    game, carried, expected = env(), state, 0.0
    observation = game.reset()[0]
    for count in range(9):
        seen = {"observation": torch.tensor(observation)[None], "is_init": [[count == 0]]}
        carried, step = agent.act(carried, TensorDict(seen, [1]), KEY, explore=False)
        observation, reward, *_ = game.step(step["action"][0].numpy())
        expected += reward
    assert ta.evaluate(agent, state, env, 40) == pytest.approx([expected] * 40, rel=1e-4)


@pytest.mark.parametrize("primed", [False, True])
def test_a_stock_collector_carries_the_state_and_its_batch_trains(primed):
    agent = remembering("ppo", "CartPole-v1", "lstm")
    state = agent.init(KEY)
    env = TransformedEnv(GymEnv("CartPole-v1", categorical_action_encoding=True), InitTracker())
    collector = functools.partial(
        Collector, frames_per_batch=40, total_frames=40, auto_register_policy_transforms=primed
    )
    (steps,) = collector(env, agent.policy(state), exploration_type=ExplorationType.DETERMINISTIC)
    assert steps["is_init"].sum() > 1
    carried = state
    for row in steps.select("observation", "is_init", ("next", "recurrent_cell")).split(1):
        carried, step = agent.act(carried, row.exclude("next"), KEY, explore=False)
        torch.testing.assert_close(step["next", "recurrent_cell"], row["next", "recurrent_cell"])
    (steps,) = collector(env, agent.policy(state))
    assert agent.update(state, steps.reshape(4, 10), KEY)[0]["counters", "updates"] == 1


@pytest.mark.slow(but=["pt2"])
@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_export_takes_the_state_and_gives_the_next(suffix, tmp_path):
    agent, path = remembering("dqn", "CartPole-v1", "lstm"), tmp_path / f"policy.{suffix}"
    state = agent.init(KEY)
    ta.export(agent, state, path)
    if suffix == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        names = [x.name for x in session.get_inputs()]
        assert names == ["observation", "recurrent_state", "recurrent_cell"]

        def exported(*inputs):
            given = dict(zip(names, (x.numpy() for x in inputs), strict=True))
            return [torch.tensor(x) for x in session.run(None, given)]
    else:
        exported = torch.export.load(path).module()
    memory = [torch.zeros(3, 1, 8)] * 2
    for count, observation in enumerate(torch.randn(4, 3, 4)):
        seen = TensorDict({"observation": observation, "is_init": [[count == 0]] * 3}, [3])
        state, step = agent.act(state, seen, KEY, explore=False)
        action, *memory = exported(observation, *memory)
        assert torch.equal(action, step["action"])
        torch.testing.assert_close(memory[0], step["next", "recurrent_state"])


@pytest.mark.slow
def test_popgym_trains_from_the_command_line(cli):
    pytest.importorskip("popgym")
    command = "train ppo popgym:popgym-RepeatPreviousEasy-v0 --recurrent gru --out run --steps 256"
    brief = "--envs 4 --rollout 16 --epochs 1 --minibatches 2 --backend eager"
    assert cli(f"{command} {brief}")[0] == 0
    assert "mean return" in cli("eval run --episodes 2")[1]
    assert "recurrent_state" in str(ta.load("run").keys(True, True))


@pytest.mark.slow
def test_making_a_run_computes_the_loss_no_more_often_for_more_epochs(monkeypatch):
    calls, real = [], ClipPPOLoss.loss_critic
    monkeypatch.setattr(ClipPPOLoss, "loss_critic", lambda *a: calls.append(1) or real(*a))

    def count(**settings):
        agent = remembering("ppo", Recall(), **settings)
        calls.clear()
        ta.training(agent, Recall(), envs=4, rollout=4)
        return len(calls)

    assert count(epochs=5, minibatches=4) == count(epochs=1, minibatches=1) == 1


def test_sequences_need_room_and_a_length():
    agent = remembering("dqn", Recall())
    with pytest.raises(ta.InputError, match="burn_in needs a sequence_length"):
        ta.train(small("dqn", Recall()), Recall(), burn_in=2)
    with pytest.raises(ta.InputError, match="sequence_length is 0"):
        ta.train(agent, Recall(), sequence_length=0, burn_in=0)
    with pytest.raises(ta.InputError, match="buffer_size 10 is too small"):
        ta.train(agent, Recall(), buffer_size=10)
