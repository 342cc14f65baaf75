"""The Python state of a loss, a policy, a stage and an environment doesn't freeze in a run."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import trl_agents as ta
from trl_agents._base.errors import Notice

from helpers import KEY, assert_close, transitions
from pure_envs import Count

HOST, PURE = "CartPole-v1", "pure/CartPole-v1"
SHORT = {"steps": 12, "log_every": 4, "eval_every": 0, "warmup": 1, "batch_size": 2}


class Scaled(DQNLoss):
    """Reports its scale."""

    scale = 1.0

    def factor(self):
        return self.scale

    def forward(self, batch):
        return super().forward(batch).set("scale", torch.tensor(float(self.factor())))


class Counting(Scaled):
    n = 0

    def factor(self):
        self.n += 1
        return self.n


class Drawing(Scaled):
    def factor(self):
        return np.random.rand()


class Choosing(nn.Linear):
    """Its action is a Python number."""

    action = 0

    def forward(self, x):
        return super().forward(x) + 1e3 * torch.eye(2)[self.action]


class Alternating(Choosing):
    def forward(self, x):
        self.action = 1 - self.action
        return super().forward(x)


class Paying(Count):
    """Pays its scale, and 10 for the second action, in episodes of one step."""

    scale = 1.0

    def step(self, count, action, key):
        return count + 1, (count + 1.0)[None], self.scale + 10.0 * action, True


def dqn(env, network=None, kind=Scaled, stages=()):
    torch.manual_seed(0), np.random.seed(0)
    policy = QValueActor(network or nn.Linear(4, 2), action_space="categorical")
    loss = kind(policy, action_space="categorical")
    phases = [*stages, ta.Phase("loss", policy, ta.optim.adam(1e-3))]
    updater = SoftUpdate(loss, tau=0.1)
    agent = ta.compose(
        env=env, policy=policy, loss=loss, updater=updater, phases=phases, weights="fresh"
    )
    return agent, loss


def column(run, name):
    return [row[name] for row in run.metrics]


def counting_stage():
    calls = []

    def stage(state, batch, key):
        calls.append(None)
        return state, batch, {"calls": float(len(calls))}

    return ta.Stage(stage)


def own_replay():
    return {"replay": TensorDictReplayBuffer(storage=LazyTensorStorage(32), batch_size=2)}


IMPURE = {
    "loss": (PURE, lambda: {"kind": Counting}, dict, "scale", r"'Counting\.n'"),
    "draw": (HOST, lambda: {"kind": Drawing}, dict, "scale", "NumPy's global generator"),
    "stage": (PURE, lambda: {"stages": [counting_stage()]}, dict, "calls", r"'calls\[\d+\]'"),
    "policy": (HOST, lambda: {"network": Alternating(4, 2)}, dict, "loss", r"Alternating\.action"),
    "own replay": (HOST, lambda: {"kind": Counting}, own_replay, "scale", r"'Counting\.n'"),
}


@pytest.mark.slow(but=["policy"])
@pytest.mark.parametrize("name", IMPURE)
def test_a_part_that_changes_python_state_runs_eagerly_or_is_refused(name):
    env, parts, more, metric, place = IMPURE[name]

    def train(backend):
        return ta.train(dqn(env, **parts())[0], env, backend=backend, **SHORT, **more())

    with pytest.raises(ta.InputError, match=place):
        train("traced")
    with pytest.warns(Notice, match=f"{place}.*eager backend"):
        run = train("auto")
    assert run.backend == "eager"
    assert column(run, metric) == column(train("eager"), metric)
    assert len(set(column(run, metric))) == 3


def halving(owner):
    return lambda rows: setattr(owner, "scale", owner.scale / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "backend", "more"),
    [
        (PURE, "traced", dict),
        (HOST, "traced", lambda: {"seeds": 2}),
        (HOST, "traced", own_replay),
        pytest.param(PURE, "auto", dict, marks=pytest.mark.long),
    ],
)
def test_a_callback_changes_a_loss(env, backend, more):
    agent, loss = dqn(env)
    run = ta.train(agent, env, backend=backend, callback=halving(loss), **SHORT, **more())
    assert column(run, "scale")[:: len(run.members)] == [1, 0.5, 0.25]
    assert run.backend != "eager"


@pytest.mark.slow
def test_a_callback_changes_a_stage():
    class Reporting:
        scale = 1.0

        def __call__(self, state, batch, key):
            return state, batch, {"of_stage": self.scale}

    agent, _ = dqn(HOST, stages=[ta.Stage(stage := Reporting())])
    run = ta.train(agent, HOST, backend="traced", callback=halving(stage), **SHORT)
    assert column(run, "of_stage") == [1, 0.5, 0.25]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_a_callback_changes_a_policy_and_an_environment_for_evaluations_too(backend):
    env, network = Paying(max_episode_steps=2), Choosing(1, 2)

    def change(rows):
        env.scale, network.action = env.scale / 2, 1

    settings = SHORT | {"eval_every": 4, "eval_episodes": 1}
    run = ta.train(dqn(env, network)[0], env, backend=backend, callback=change, **settings)
    assert column(run, "eval_return") == [1, 10.5, 10.25]
    assert column(run, "return")[1:] == [10.5, 10.25]


def test_a_change_that_cannot_be_traced_is_refused_after_a_checkpoint(tmp_path):
    agent, loss = dqn(HOST)

    def change(rows):
        loss.factor = np.random.rand

    with pytest.raises(ta.InputError, match="NumPy's global generator"):
        ta.train(agent, HOST, backend="traced", callback=change, out=tmp_path / "run", **SHORT)
    assert any((tmp_path / "run" / "checkpoints").glob("step-000000004-*"))


READ_ONCE = {
    "weight": lambda env, network, loss: network.weight.data.mul_(2),
    "bias": lambda env, network, loss: setattr(network, "bias", nn.Parameter(torch.ones(2))),
    "gamma": lambda env, network, loss: loss.value_estimator.gamma.fill_(0.5),
    "_value_estimator": lambda env, network, loss: loss.make_value_estimator(gamma=0.5),
    "max_episode_steps": lambda env, network, loss: setattr(env, "max_episode_steps", 9),
}


@pytest.mark.slow(but=["_value_estimator-eager"])
@pytest.mark.parametrize("backend", ["eager", "traced"])
@pytest.mark.parametrize("name", READ_ONCE)
def test_a_change_to_what_the_run_has_copied_is_refused(name, backend, tmp_path):
    env, network = Paying(max_episode_steps=2), nn.Linear(1, 2)
    agent, loss = dqn(env, network)

    def change(rows):
        READ_ONCE[name](env, network, loss)

    with pytest.raises(ta.InputError, match=f"{name}' was changed during the run"):
        ta.train(agent, env, backend=backend, callback=change, out=tmp_path / "run", **SHORT)
    assert ta.load(tmp_path / "run")["counters", "steps"] == 4


def test_a_callback_may_write_a_state_back():
    agent = dqn(HOST)[0]
    states = map(agent.init, ta.random.split(KEY, 3))
    run = ta.train(
        agent, HOST, backend="eager", callback=lambda _: agent.write_back(next(states)), **SHORT
    )
    assert_close(run.state, ta.train(agent, HOST, backend="eager", **SHORT).state)


@pytest.mark.parametrize("name", ["weight", "max_episode_steps"])
def test_writing_a_state_back_hides_no_other_change(name):
    env, network = Paying(max_episode_steps=2), nn.Linear(1, 2)
    agent, loss = dqn(env, network)

    def change(rows):
        agent.write_back(agent.init(KEY))
        READ_ONCE[name](env, network, loss)

    with pytest.raises(ta.InputError, match=f"{name}' was changed during the run"):
        ta.train(agent, env, backend="eager", callback=change, **SHORT)


def test_a_change_to_an_instance_is_refused_only_if_copies_of_it_train():
    def train(envs):
        env = gym.make(HOST)

        def change(rows):
            env.unwrapped.gravity /= 2

        return ta.train(dqn(HOST)[0], env, backend="eager", callback=change, envs=envs, **SHORT)

    assert len(train(1).metrics) == 3
    with pytest.raises(ta.InputError, match=r"CartPoleEnv\.gravity' was changed"):
        train(2)


@pytest.mark.slow
def test_a_change_to_what_environments_share_is_refused_only_if_they_are_in_workers():
    shared = {"scale": 1.0, "other": 1.0}

    class Scaling(gym.RewardWrapper):
        def reward(self, reward):
            return shared["scale"]

    def train(name, workers):
        settings = SHORT | {"envs": 2, "workers": workers, "backend": "eager"}
        settings["callback"] = lambda _: shared.update({name: shared[name] / 2})
        return ta.train(dqn(HOST)[0], lambda: Scaling(gym.make(HOST)), **settings)

    assert len(train("scale", 0).metrics) == len(train("other", 1).metrics) == 3
    with pytest.raises(ta.InputError, match=r"shared\['scale'\]' was changed"):
        train("scale", 1)


def test_a_change_by_a_host_environment_is_refused_only_if_the_step_reads_it():
    shared = {"scale": 1.0, "other": 1.0}

    class Reading(Scaled):
        def factor(self):
            return shared["scale"]

    def train(name):
        class Changing(gym.Wrapper):
            def step(self, action):
                shared[name] /= 2
                return super().step(action)

        agent = dqn(HOST, kind=Reading)[0]
        return ta.train(agent, lambda: Changing(gym.make(HOST)), backend="traced", **SHORT)

    assert column(train("other"), "scale") == [1, 1, 1]
    with pytest.raises(ta.RunError, match=r"shared\['scale'\].*backend='eager'"):
        train("scale")


@pytest.mark.slow
def test_vmap_and_grad_of_an_update_follow_a_change_and_refuse_a_count():
    (agent, loss), batch = dqn(HOST), transitions(HOST, 4)
    state, keys = agent.init(KEY), ta.random.split(KEY)

    def both(agent):
        def scaled(x):
            metrics = agent.update(state, batch.clone().set("observation", x), KEY)[1]
            return metrics["loss"] * 0 + metrics["scale"] * x[0, 0]

        mapped = torch.vmap(agent.update, (None, None, 0))(state, batch, keys)[1]["scale"]
        return mapped[0].item(), torch.func.grad(scaled)(batch["observation"])[0, 0].item()

    assert both(agent) == (1, 1)
    loss.scale = 0.5
    assert both(agent) == (0.5, 0.5)
    with pytest.raises(ta.InputError, match=r"'Counting\.n'"):
        both(dqn(HOST, kind=Counting)[0])


@pytest.mark.slow
def test_a_lazy_constant_in_a_network_is_traced_and_passes_the_check():
    class Lazy(nn.Linear):
        ramp = None

        def forward(self, x):
            self.ramp = torch.arange(4.0) if self.ramp is None else self.ramp
            return super().forward(x * self.ramp)

    agent, batch = dqn(HOST, network := Lazy(4, 2))[0], transitions(HOST, 4)
    arguments, network.ramp = (agent.init(KEY), batch, KEY), None
    assert_close(ta.jit(agent.update, "traced")(*arguments)[0], agent.update(*arguments)[0])
    network.ramp = None
    assert "purity" in ta.check(agent, HOST)


def test_check_passes_a_transformer_whose_keys_have_a_bias_without_a_gradient():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Unflatten(-1, (4, 1)),
        nn.Linear(1, 32),
        nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True),
        nn.Flatten(-2),
        nn.Linear(128, 2),
    )
    assert "backends" in ta.check(dqn(HOST, network)[0], HOST)


def test_check_still_finds_a_gradient_that_differs_in_a_trace():
    class Steeper(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y if type(y) is torch.Tensor else 2 * y.detach() - y

    with pytest.raises(ta.InputError, match=r"traced update differs from eager in '.*module"):
        ta.check(dqn(HOST, Steeper(4, 2))[0], HOST)
