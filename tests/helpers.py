import csv
import tomllib
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import trl_agents as ta
from trl_agents._torch.tree import by_path

KEY = ta.random.key(0)
BACKENDS = ("eager", "traced", "compiled")
TRACED_OR_LONG = ["traced", pytest.param("compiled", marks=pytest.mark.long)]
TASKS = {
    "dqn": "CartPole-v1",
    "ddpg": "Pendulum-v1",
    "a2c": "CartPole-v1",
    "td3": "Pendulum-v1",
    "sac": "Pendulum-v1",
    "ppo": "CartPole-v1",
}


def small(name, env=None, **settings):
    if name == "ppo":
        settings = {"epochs": 2, "minibatches": 2} | settings
    return getattr(ta, name)(env or TASKS[name], **{"preset": False, "hidden": (16, 16)} | settings)


def rolling_agent(change=lambda x: x.roll(1)):
    """A DQN for CartPole, with a stage that changes six numbers of its own in every update."""

    def rolled(state, batch, key):
        state["stages", "rolled"] = change(state["stages", "rolled"])
        return state, batch

    policy = QValueActor(
        ta.networks.mlp(4, 2, (8,)), in_keys=["observation"], action_space="categorical"
    )
    loss = DQNLoss(policy, action_space="categorical")
    stage = ta.Stage(rolled, init=lambda key: torch.arange(6.0).view(2, 3))
    return ta.compose(
        env="CartPole-v1",
        policy=policy,
        loss=loss,
        updater=SoftUpdate(loss, tau=0.01),
        phases=[stage, ta.Phase("loss", policy, ta.optim.adam(1e-3))],
        explore=ta.explore.epsilon_greedy(),
        weights="fresh",
    )


def quick(name):
    """Run settings that reach the first updates soon."""
    return {"envs": 2, "rollout": 4} if name in ("a2c", "ppo") else {"warmup": 10, "batch_size": 8}


def transitions(env, *shape, seed=0):
    """Random transitions in the spaces of `env`, with both kinds of ending among them."""
    env = gym.make(env) if isinstance(env, str) else env
    generator = torch.Generator().manual_seed(seed)

    def normal(*size):
        return torch.randn(*shape, *size, generator=generator)

    space = env.action_space
    if isinstance(space, gym.spaces.Discrete):
        action = torch.randint(int(space.n), shape, generator=generator)
    else:
        action = normal(*space.shape).tanh() * 0.9 * torch.as_tensor(space.high)
    terminated, truncated = normal(1) > 1, normal(1) > 1
    after = {
        "observation": normal(*env.observation_space.shape),
        "reward": normal(1),
        "terminated": terminated,
        "truncated": truncated,
        "done": terminated | truncated,
    }
    observation = normal(*env.observation_space.shape)
    return TensorDict({"observation": observation, "action": action, "next": after}, shape)


def batch_for(name, seed=0):
    if name not in ("a2c", "ppo"):
        return transitions(TASKS[name], 16, seed=seed)
    return transitions(TASKS[name], 4, 4, seed=seed).set(
        "action_log_prob", torch.full((4, 4), -0.7)
    )


def observe(*rows):
    return TensorDict(observation=torch.tensor(rows), batch_size=[len(rows)])


def assert_same(first, second):
    torch.testing.assert_close(by_path(first), by_path(second), rtol=0, atol=0)


def assert_close(first, second, atol=2e-5):
    torch.testing.assert_close(by_path(first), by_path(second), rtol=1e-4, atol=atol)


def stored(run):
    """All that a run's replay holds, in the order of its rows."""
    return run.replay[: len(run.replay)]


def metrics_of(folder):
    """The rows of metrics.csv, without the one column that depends on the machine."""
    with open(folder / "metrics.csv") as file:
        return [{**row, "seconds": None} for row in csv.DictReader(file)]


def last_checkpoint(folder):
    return max((folder / "checkpoints").glob("step-*.safetensors"))


def descend(optimizer, loss, clip=None):
    optimizer.zero_grad()
    loss.backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()


def trains_as_a_population(agent, env, backend, atol, **settings):
    """It passes `check`, and a member learns what it would alone on the eager backend."""
    assert "vmap" in ta.check(agent, env)
    run = ta.train(agent, env, steps=64, seeds=2, backend=backend, **settings)
    alone = ta.train(agent, env, steps=64, seed=1, backend="eager", **settings)
    assert run.backend == backend
    assert run.state["counters", "updates"].min() >= 2
    assert_close(run.state[1]["params"], alone.state["params"], atol=atol)


def config_of(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


def long_but(cases, *usual):
    """The `usual` cases always run, and the other variants with the long tests."""
    return [x if x in usual else pytest.param(x, marks=pytest.mark.long) for x in cases]


SMALL = {"hidden": (4,), "preset": False}
COLLECT = {"warmup": 10**6, "buffer_size": 100, "backend": "eager"}


def collected(env, steps, name="dqn", **settings):
    run = ta.train(getattr(ta, name)(env, **SMALL), env, steps=steps, **COLLECT | settings)
    return run, run.replay[: len(run.replay)]
