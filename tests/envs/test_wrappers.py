"""Wrappers that a setting names."""

import json

import gymnasium as gym
import pytest
from gymnasium.wrappers import FrameStackObservation, TimeAwareObservation, TimeLimit

import trl_agents as ta

from helpers import assert_same


def test_wrappers_are_those_of_a_factory_in_training_evaluation_and_resume(cli):
    def make():
        return FrameStackObservation(TimeAwareObservation(TimeLimit(gym.make("CartPole-v1"), 5)), 2)

    names = ["TimeLimit(max_episode_steps=5)", "TimeAwareObservation", "FrameStackObservation(2)"]
    names = [f"gymnasium.wrappers:{name}" for name in names]
    flags = "--no-preset --steps 12 --warmup 8 --backend eager --eval-every 0 --out run --wrappers"
    assert cli(f"train dqn CartPole-v1 {flags}", *names)[0] == 0
    assert cli("resume run --steps 16")[0] == 0
    agent = ta.dqn(make, preset=False)
    run = ta.train(agent, make, steps=16, warmup=8, backend="eager")
    assert_same(ta.load("run"), run.state)
    assert json.loads(cli("eval run --episodes 2 --json")[1])["members"][0]["returns"] == [5, 5]
    mixed = [names[0], TimeAwareObservation, names[2]]
    assert ta.evaluate(agent, run.state, "CartPole-v1", 2, wrappers=mixed).tolist() == [5, 5]


@pytest.mark.parametrize(
    ("env", "wrapper", "message"),
    [
        ("CartPole-v1", "gymnasium.wrappers:TimeLimt", "Did you mean 'TimeLimit'"),
        ("CartPole-v1", "gymnasium.wrappers:TimeLimit", "Can't apply.*max_episode_steps"),
        ("CartPole-v1", "gymnasium.wrappers:TimeLimit(steps", "Can't read the wrapper"),
        ("CartPole-v1", "gymnasium:make", "not a gymnasium.Wrapper class"),
        ("CartPole-v1", "TimeLimit", "must be module:name"),
        ("CartPole-v1", lambda env: env, "takes classes"),
        ("pure/CartPole-v1", TimeAwareObservation, "can't wrap a pure environment"),
        (lambda: gym.make_vec("CartPole-v1", 2), TimeAwareObservation, "one Gymnasium environment"),
    ],
)
def test_wrappers_that_cannot_be_used(env, wrapper, message):
    with pytest.raises(ta.InputError, match=message):
        ta.train(ta.dqn("CartPole-v1"), env, wrappers=[wrapper], steps=1)
