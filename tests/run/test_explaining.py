"""A NaN or an infinity is reported with the operation that gave it, and the user's line."""

import inspect
import pickle
import re

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import QValueActor
from torchrl.objectives import LossModule

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._run import rewinding
from trl_agents._torch import tree

from helpers import assert_same, long_but, small

PURE = "pure/CartPole-v1"
RUN = {"steps": 60, "warmup": 10, "batch_size": 8, "eval_every": 0, "backend": "traced"}


class Fused(LossModule):
    """Regresses on the reward, and adds `extra(values, fuse)`. A stage burns the fuse down."""

    def __init__(self, policy, extra):
        super().__init__()
        self.policy, self.extra = policy, extra

    def forward(self, batch):
        values = self.policy(batch.copy())["action_value"]
        loss = (values - batch["next", "reward"]).square().mean()
        return TensorDict(loss=loss + self.extra(values, batch["fuse"]).mean())


def burn(state, batch, key):
    left = state["hyper", "burn.fuse"] - state["counters", "updates"]
    return state, batch.set("fuse", left.expand(*batch.shape, 1))


def agent_with(extra, env=PURE, **phase):
    width = ta.networks.mlp(4, 2, (8,))
    policy = QValueActor(width, in_keys=["observation"], action_space="categorical")
    phases = [
        ta.Stage(burn, hyper={"fuse": 20.0}),
        ta.Phase("loss", None, ta.optim.adam(1e-3), **phase),
    ]
    parts = {"explore": ta.explore.epsilon_greedy(), "weights": "fresh", "phases": phases}
    return ta.compose(env=env, policy=policy, loss=Fused(policy, extra), **parts)


def negative_log(values, fuse):
    return torch.log(fuse + 0.5)  # here


def root_of_zero(values, fuse):
    distance = values.square() * fuse.clamp(min=0)
    return distance.sqrt()  # here


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    (offset,) = [k for k, line in enumerate(lines) if line.endswith("# here\n")]
    return f"{__file__}:{first + offset} ({lines[offset].strip()})"


def error_of(agent, env=PURE, **settings):
    with pytest.raises(ta.RunError) as caught:
        ta.train(agent, env, **RUN | settings)
    return caught.value


class Countdown(ta.Env):
    observation_space, action_space = Box(-100, 100, (4,)), Discrete(2)

    def reset(self, key):
        return torch.tensor(17.0), torch.ones(4)

    def step(self, left, action, key):
        unused = torch.log(-left)
        left = torch.where(left < -100, unused, left - 1)
        speed = torch.ones(4) / left  # here
        return left, speed, 0.0, False


# The 22nd update is the first with a fuse below 0, and the first comes at step 11.
LOG = f"At step 32, in the phase 'loss', log(-0.5) gave NaN, in {line_of(negative_log)}."
ROOT = "At step 31, in the phase 'loss', the gradient of sqrt gave an infinity, in "
ROOT += line_of(root_of_zero)
DIVISION = f"in the environment's step, div(1, 0) gave an infinity, in {line_of(Countdown.step)}."


@pytest.mark.slow
def test_three_faults_are_reported_with_their_lines_from_a_compiled_population():
    def either(values, fuse):  # one program for both
        is_first = fuse[:1, :1] % 1 == 0
        safe = torch.ones_like(fuse)
        first = negative_log(values, torch.where(is_first, fuse, safe))
        return first + root_of_zero(values, torch.where(is_first, safe, fuse - 0.5))

    agent, compiled = agent_with(either), RUN | {"backend": "compiled"}
    with pytest.warns(Notice, match="diverged") as notices:
        run = ta.train(agent, PURE, vary={"fuse": [20, 20.5, 1000]}, **compiled)
    assert run.backend == "compiled"
    assert (LOG in run.diverged[0], ROOT in run.diverged[1]) == (True, True), run.diverged
    assert any(LOG in str(notice.message) for notice in notices)
    sound = ta.train(agent, PURE, vary={"fuse": [1000, 2000, 3000]}, **compiled)
    assert_same(run.state[2], sound.state[0])

    error = error_of(
        small("dqn", Countdown()), Countdown(), seeds=2, warmup=100, backend="compiled"
    )
    assert f"At step 17, {DIVISION}" in str(error)


@pytest.mark.parametrize("env", [PURE, pytest.param("CartPole-v1", marks=pytest.mark.slow)])
def test_the_error_names_the_line_and_has_what_repeats_the_update(env):
    agent = agent_with(negative_log, env)
    error = pickle.loads(pickle.dumps(error_of(agent, env)))
    head = "The loss 'loss' turned NaN or infinite at step 32."
    assert str(error) == f"{head} {LOG} That reached the loss 'loss'."
    assert agent.update(error.state, error.batch, error.key)[1]["loss"].isnan()
    assert_same(error.state["params"], ta.train(agent, env, **RUN | {"steps": 31}).state["params"])


@pytest.mark.slow
def test_a_backward_pass_is_reported_with_its_forward_line():
    agent = agent_with(root_of_zero, repeat=2, minibatches=2)
    error = error_of(agent)
    assert ROOT in str(error)
    assert error.state["params"].isfinite().all()
    assert not agent.update(error.state, error.batch, error.key)[0]["params"].isfinite().all()


def test_an_environment_is_reported_with_what_repeats_its_step():
    env = Countdown()
    error = error_of(small("dqn", env), env, envs=2, warmup=100)
    assert f"At step 34, {DIVISION} That reached the 'observation'." in str(error)
    assert env.step(error.state, error.action, error.key)[1].isinf().all()


@pytest.mark.slow
def test_a_nan_that_waited_in_the_state_is_followed_back():
    class Hidden(Countdown):
        def reset(self, key):
            return {"left": torch.tensor(9.5), "root": torch.tensor(0.0)}, torch.ones(4)

        def step(self, state, action, key):
            root = state["root"] + state["left"].sqrt()  # here
            reward = torch.where(state["left"] < -20, root, 0)
            return {"left": state["left"] - 1, "root": root}, torch.ones(4), reward, False

    assert str(error_of(small("dqn", Hidden()), Hidden(), warmup=100)).endswith(
        f"At step 11, in the environment's step, sqrt(-0.5) gave NaN, in {line_of(Hidden.step)}. "
        "That was kept in the run's 'envs.state.root'. That reached the 'reward'."
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", long_but(["links", "frames", "rollout"], "links", "rollout"))
def test_going_back_changes_nothing_and_finds_the_same_from_any_distance(name, monkeypatch):
    def stacked():
        grey = gym.wrappers.TransformObservation(
            gym.make("CartPole-v1"),
            lambda x: (x * 50 + 128).clip(0, 255).astype("uint8").repeat(324).reshape(36, 36),
            Box(0, 255, (36, 36), "uint8"),
        )
        return gym.wrappers.FrameStackObservation(grey, 2)

    links = {"n_step": 3, "prioritized": True, "envs": 2}
    settings = RUN | (links if name == "links" else {"env": stacked})
    settings |= {"buffer_size": 24, "warmup": 30}
    if name == "rollout":
        settings = {"env": "CartPole-v1", "steps": 64, "envs": 2, "rollout": 8, "backend": "traced"}
    env = settings.pop("env", PURE)
    agent = small("a2c" if name == "rollout" else "dqn", env, optimizer="sgd", max_grad_norm=0)

    def run(longest):
        def limited(self, steps):
            keep(self, longest)
            self._due = float("inf")

        monkeypatch.setattr(rewinding.Rewinder, "_keep", limited)
        with pytest.warns(Notice, match="Member 1 .* diverged"):
            return ta.train(agent, env, vary={"lr": [1e-3, 1e15]}, **settings | {"eval_every": 0})

    keep = rewinding.Rewinder._keep
    near, far = run(5), run(1000)
    assert re.search(r"At step \d+, in .* gave .*\.py:\d+", near.diverged[1])
    assert near.diverged == far.diverged
    monkeypatch.setattr(rewinding, "is_foreseeable", lambda memory: False)
    monkeypatch.setattr(rewinding, "_OWN_MEMORY_BYTES", 0)
    plain = run(0)
    assert "can't go back" in plain.diverged[1]
    for other in (near, far):
        assert tree.equal(other.checkpoint.tensors, plain.checkpoint.tensors)


@pytest.mark.slow
def test_a_nan_action_is_followed_back_from_the_replay():
    class Root(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh() + (0.5 - x[..., :1].abs()).sqrt() * 0  # here

    class Stored(LossModule):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, batch):
            return TensorDict(loss=(batch["action"] * self.policy.module.bias).mean())

    policy, env = TensorDictModule(Root(3, 1), ["observation"], ["action"]), "Pendulum-v1"
    parts = {"optimizer": ta.optim.sgd(), "weights": "fresh", "explore": ta.explore.gaussian()}
    agent = ta.compose(env=env, policy=policy, loss=Stored(policy), **parts)
    text = str(error_of(agent, env, warmup=0, update_every=50, steps=100))
    assert re.search(r"at step 50. At step \d+, in acting, sqrt\(-", text)
    assert f"{line_of(Root.forward)}. That was kept in the run's 'memory.rows.action'." in text


@pytest.mark.slow
def test_the_batches_of_a_torchrl_buffer_are_repeated():
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    error = error_of(agent_with(negative_log, "CartPole-v1"), "CartPole-v1", replay=replay)
    assert LOG in str(error)
    assert len(replay) == 60


@pytest.mark.slow
def test_fixed_data():
    class Logs(LossModule):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, batch):
            logs = batch["sample"].log()  # here
            return TensorDict(loss=(self.network.module(logs) - 1).square().mean())

    data = torch.cat([torch.ones(200, 2), -torch.ones(1, 2)])
    network = TensorDictModule(nn.Linear(2, 1), ["sample"], ["out"])
    agent = ta.compose(
        policy=network, loss=Logs(network), optimizer=ta.optim.adam(1e-3), weights="fresh"
    )
    with pytest.raises(
        ta.RunError, match=re.escape(f"log(-1) gave NaN, in {line_of(Logs.forward)}")
    ) as caught:
        ta.train(agent, data, steps=200, batch_size=8, backend="traced")
    assert (caught.value.batch["sample"] < 0).any()


@pytest.mark.slow
def test_a_team():
    env = "pure/simple_spread_v4"
    agent = ta.iddpg(env, hidden=(8,), preset=False, lr=1e15, optimizer="sgd")
    error = error_of(agent, env)
    assert re.search(r"At step \d+, in the phase '\w+', .* gave .* A lower lr", str(error))
    assert not agent.update(error.state, error.batch, error.key)[0].isfinite().all()


@pytest.mark.slow
def test_what_a_callback_changes_counts_only_from_then_on():
    offset = torch.tensor(100.0)

    def shifted(values, fuse):
        return torch.log(offset + 0 * fuse)  # here

    def callback(rows):
        offset.fill_(-1 if rows[0]["step"] == 40 else 50)

    error = error_of(agent_with(shifted), callback=callback, log_every=20)
    assert f"At step 41, in the phase 'loss', log(-1) gave NaN, in {line_of(shifted)}" in str(error)


def test_steps_that_cannot_be_repeated_get_no_explanation():
    calls = []

    def counting(values, fuse):
        calls.append(None)
        return torch.log(torch.tensor(30.5 - len(calls)))

    error = error_of(agent_with(counting), backend="eager")
    assert re.match("The loss 'loss' turned NaN .* unknown: taken again, the same", str(error))
    assert error.state is None
    assert len(calls) < 60  # those of the second time were undone
