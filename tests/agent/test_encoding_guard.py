"""Indices and one-hot rows, handed to real TorchRL environments that take one or the other."""

import functools
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Categorical
from torchrl.envs import (
    AsyncEnvPool,
    GymEnv,
    GymWrapper,
    MultiAction,
    ParallelEnv,
    PendulumEnv,
    RenameTransform,
    SerialEnv,
    StepCounter,
    Transform,
)

import trl_agents as ta

from helpers import KEY, long_but, small


def cartpole(indices):
    return GymEnv("CartPole-v1", categorical_action_encoding=indices)


def maker(indices):
    return functools.partial(GymEnv, "CartPole-v1", categorical_action_encoding=indices)


def agent_that_gives(indices):
    agent = small("dqn", cartpole(indices))
    return agent, agent.init(KEY)


def refused(indices):
    return pytest.raises(ta.InputError, match=f"categorical_action_encoding={indices}")


def play_rollout(env, agent, state):
    return env.rollout(3, agent.policy(state))


def play_without_stopping(env, agent, state):
    return env.rollout(3, agent.policy(state), break_when_any_done=False)


def play_step(env, agent, state):
    return env.step(agent.policy(state)(env.reset()).clone())


def play_act(env, agent, state):
    return env.step(agent.act(state, env.reset(), KEY)[1])


def play_jitted_act(env, agent, state):
    return env.step(ta.jit(agent.act, "traced")(state, env.reset(), KEY)[1])


def play_collector(env, agent, state):
    return next(iter(Collector(env, agent.policy(state), frames_per_batch=4)))


PLAYS = [play_rollout, play_without_stopping, play_step, play_act, play_jitted_act, play_collector]
# Two environments with two actions, so that a batch of indices has the shape of a one-hot row.
KINDS = {
    "plain": cartpole,
    "transformed": lambda indices: cartpole(indices).append_transform(StepCounter()),
    "serial": lambda indices: SerialEnv(2, maker(indices)),
    "both": lambda indices: SerialEnv(2, maker(indices)).append_transform(StepCounter()),
    "vector": lambda indices: GymWrapper(
        gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"}),
        categorical_action_encoding=indices,
    ),
}


@pytest.mark.parametrize("indices", [True, False])
@pytest.mark.parametrize(
    ("kind", "play"), [*(("plain", x) for x in PLAYS), *((x, play_rollout) for x in [*KINDS][1:])]
)
def test_the_other_encoding_is_refused_and_its_own_is_played(kind, play, indices):
    agent, state = agent_that_gives(indices)
    with refused(indices):
        play(KINDS[kind](not indices), agent, state)
    steps = play(KINDS[kind](indices), agent, state)
    pushed_right = steps["next", "observation"][..., 1] > steps["observation"][..., 1]
    assert torch.equal(pushed_right, (steps["action"] if indices else steps["action"][..., 1]) == 1)


@pytest.mark.parametrize(
    "kind", long_but(["parallel", "threading", "multiprocessing"], "threading")
)
@torch.no_grad()  # or the pool of processes can't send the policy's outputs, and hangs
def test_environments_that_step_elsewhere(kind):
    makers = [maker(False)] * 2
    env = ParallelEnv(2, makers) if kind == "parallel" else AsyncEnvPool(makers, backend=kind)
    try:
        for play in (play_rollout, play_without_stopping):
            with refused(True):
                play(env, *agent_that_gives(True))
            assert play(env, *agent_that_gives(False))["action"].shape == (2, 3, 2)
    finally:
        env.close()


def test_several_choices_at_once():
    env = gym.wrappers.TransformAction(
        gym.make("CartPole-v1"), lambda x: np.int64(x[0]), gym.spaces.MultiDiscrete([2, 3])
    )
    agent = small("a2c", env)
    with refused(True):
        play_rollout(GymWrapper(env), agent, agent.init(KEY))
    steps = play_rollout(GymWrapper(env, categorical_action_encoding=True), agent, agent.init(KEY))
    assert steps["action"].shape == (3, 2)


def test_it_is_the_action_that_reaches_the_environment_that_counts():
    agent, state = agent_that_gives(True)

    def followed_by(function, key):
        last = TensorDictModule(function, ["action"], [key])
        return TensorDictSequential(agent.policy(state), last)

    encoded = followed_by(lambda x: torch.nn.functional.one_hot(x, 2), "action")
    assert cartpole(False).rollout(3, encoded)["action"].shape == (3, 2)
    renamed = cartpole(False).append_transform(RenameTransform([], [], ["action"], ["push"]))
    with refused(True):
        renamed.rollout(3, followed_by(torch.clone, "push"))


@pytest.mark.slow
def test_a_guarded_step_still_compiles_as_one_graph():
    agent_that_gives(True)
    env = PendulumEnv()
    step = env.rand_action(env.reset())
    found = torch.compile(env.step, backend="eager", fullgraph=True)(step.clone())
    assert (found == env.step(step)).all()


ELSEWHERE = """
import pickle, sys, torch
from torchrl.envs import EnvBase, GymEnv
stock = EnvBase.step
import trl_agents as ta
ta.ddpg("Pendulum-v1")
assert EnvBase.step is stock
GymEnv("CartPole-v1").rollout(3, lambda td: td.set("action", torch.tensor(1)))
GymEnv("CartPole-v1").rollout(3, pickle.load(sys.stdin.buffer))
"""


@pytest.mark.slow
def test_torchrl_is_untouched_until_such_a_policy_arrives():
    agent, state = agent_that_gives(True)
    sent = pickle.dumps(agent.policy(state))
    ran = subprocess.run([sys.executable, "-c", ELSEWHERE], input=sent, capture_output=True)
    assert b'"<string>", line 9' in ran.stderr
    assert b"InputError: This environment takes one-hot actions" in ran.stderr


def test_actions_that_a_transform_mends_or_the_spec_asks_for_are_let_through():
    class ToOneHot(Transform):
        def _inv_apply_transform(self, action):
            return torch.nn.functional.one_hot(action, 2)

    def playing(action):
        return lambda td: td.set("action", torch.tensor(action))

    agent_that_gives(indices=True), agent_that_gives(indices=False)
    mended = cartpole(False).append_transform(ToOneHot(None, None, ["action"], ["action"]))
    assert (mended.rollout(3, playing(1))["next", "observation"][:, 1].diff() > 0).all()
    assert len(cartpole(True).append_transform(MultiAction()).rollout(2, playing([0, 1]))) == 2
    pairs = PendulumEnv()
    pairs.action_spec = Categorical(2, (2,))
    pairs._step = lambda step: PendulumEnv._step(step.copy().set("action", torch.zeros(1)))
    assert pairs.rollout(3)["action"].shape == (3, 2)
