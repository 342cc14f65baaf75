"""An environment's numbers in the state: `hyper`, `adapt` and `vary`."""

import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import trl_agents as ta
from trl_agents._envs.source import source_of
from trl_agents._tools.collect import record
from trl_agents._tools.scoring import score

from helpers import BACKENDS, KEY, metrics_of

SHORT = {"envs": 2, "rollout": 4, "progress": False, "backend": "traced"}


class Paid(ta.Env):
    """Each of an episode's three steps pays `wage + level`."""

    observation_space, action_space, max_episode_steps = Box(-99, 99, (1,)), Discrete(2), 3
    hyper = {"wage": 1.0, "level": 0, "spare": 0.0}

    def reset(self, key):
        return torch.zeros(()), self.hyper["wage"][None]

    def step(self, paid, action, key):
        pay = self.hyper["wage"] + self.hyper["level"]
        return paid + pay, pay[None], pay, False


class Promoted(Paid):
    def adapt(self, state, key):
        return {"level": self.hyper["level"] + 1}


class LazilyPromoted(Promoted):
    lazy_reset = True


def agent_for(env):
    return ta.a2c(env, hidden=(4,), preset=False)


@pytest.mark.slow(but=["traced-Promoted", "eager-LazilyPromoted"])
@pytest.mark.parametrize("kind", [Promoted, LazilyPromoted])
@pytest.mark.parametrize("backend", BACKENDS)
def test_members_adapt_from_their_own_values_and_are_evaluated_on_the_first(backend, kind):
    settings = SHORT | {"backend": backend, "log_every": 6, "eval_every": 18, "eval_episodes": 300}
    settings |= {"eval_episodes": 2} if backend == "eager" else {}
    run = ta.train(agent_for(kind()), kind(), steps=18, vary={"env.wage": [1, 10]}, **settings)
    returns = [(row["env.wage"], row["return"]) for row in run.metrics]
    assert returns == [(wage, 3 * (wage + level)) for level in range(3) for wage in (1, 10)]
    assert [row["eval_return"] for row in run.metrics[-2:]] == [3, 30]


@pytest.mark.slow
def test_a_stored_run_keeps_each_members_values(tmp_path):
    env, out = f"{__name__}:Promoted", tmp_path / "run"
    settings = SHORT | {"vary": {"env": {"wage": [1, 10]}}, "log_every": 6}
    ta.train(agent_for(env), env, steps=12, out=out, **settings)
    assert [x["return"] for x in ta.resume(out, steps=18, progress=False).metrics[-2:]] == [9, 36]
    assert [x["returns"] for x in score(out, 1)["members"]] == [[3], [30]]
    assert [x["returns"] for x in score(out, 1, env_kwargs={"wage": 5})["members"]] == [[15], [15]]
    (other := Promoted()).hyper["spare"] = 1.0
    with pytest.raises(ta.InputError, match=r"trained with env\.spare = 0\.0"):
        ta.resume(out, env=other, steps=24)
    pytest.importorskip("minari")
    assert record(out, tmp_path / "set-v0", 2, "greedy", "latest", 1, 0, None, False)[0] == [30, 30]


def test_a_subclass_or_an_instance_adds_to_the_numbers_and_changes_no_others():
    class Windy(ta.envs.Pendulum):
        hyper = {"wind": 0.5}

        def __init__(self):
            super().__init__(g=3)
            self.hyper = {"gust": 2.0}
            self.hyper["m"] = 7.0

    assert Windy().hyper == {"g": 3, "m": 7, "l": 1, "wind": 0.5, "gust": 2}
    env = ta.envs.Pendulum()
    assert env.hyper == {"g": 10, "m": 1, "l": 1}
    env.hyper["m"] = 2
    assert source_of(copy.deepcopy(env)).rules.hyper["m"].dtype == torch.float32
    with pytest.raises(ta.InputError, match=r"no hyper\['gravity'\]. Choose from: g, l, m"):
        env.hyper["gravity"] = 2.0


def test_a_wrapper_shares_the_numbers_that_it_declares_or_is_refused():
    class Forgetful(ta.Env):
        observation_space, action_space = Paid.observation_space, Paid.action_space
        max_episode_steps, inner = 3, Promoted()

        def reset(self, key):
            return self.inner.reset(key)

        def step(self, state, action, key):
            return self.inner.step(state, action, key)

    class Wrapper(Forgetful):
        hyper = Promoted.hyper

        def adapt(self, state, key):
            return self.inner.adapt(state, key)

    run = ta.train(agent_for(Wrapper()), Wrapper(), steps=18, log_every=6, **SHORT)
    assert [row["return"] for row in run.metrics] == [3, 6, 9]
    with pytest.raises(ta.InputError, match=r"Promoted\.adapt would never run"):
        _ = source_of(Forgetful()).rules


@pytest.mark.slow
def test_a_flag_wins_over_an_earlier_runs_way_to_give_the_number(cli):
    train = (
        f"train a2c {__name__}:Paid --steps 6 --envs 2 --rollout 3 --backend eager --eval-every 0"
    )
    for flags, returns in [
        ("--env-kwargs wage=2 --out 0", [6]),
        ("--from 0 --vary env.wage=3,4 --out 1", [9, 12]),
        ("--from 1 --from-member 1 --out 2", [12]),
        ("--config 1/config.toml --env-kwargs wage=5 --out 3", [15]),
        ("--config 0/config.toml --vary env.wage=6,7 --out 4", [18, 21]),
    ]:
        assert not cli(f"{train} {flags}")[0]
        assert [float(row["return"]) for row in metrics_of(Path(flags[-1]))] == returns


@pytest.mark.parametrize(
    ("name", "values"),
    [
        (
            "CartPole-v1",
            {"gravity": 5, "masscart": 2, "masspole": 0.3, "length": 0.7, "force_mag": 7},
        ),
        ("Pendulum-v1", {"g": 4, "m": 1.5, "l": 0.6}),
        ("MountainCar-v0", {"gravity": 0.004, "force": 0.003}),
        ("MountainCarContinuous-v0", {"power": 0.004}),
        ("Acrobot-v1", {"link_mass_1": 1.4, "link_mass_2": 0.6, "link_moi": 0.8}),
    ],
)
def test_a_classic_tasks_constants_are_gymnasiums(name, values):
    ours, theirs = source_of(f"pure/{name}", values).env, gym.make(name).unwrapped
    for label, value in values.items():
        label = label.upper() if "link" in label else label
        assert hasattr(theirs, label)
        setattr(theirs, label, value)
    if name == "CartPole-v1":
        theirs.total_mass, theirs.polemass_length = 2.3, 0.3 * 0.7
    theirs.reset(seed=0), theirs.action_space.seed(0)
    for _ in range(8):
        state, action = torch.tensor(np.array(theirs.state)).float(), theirs.action_space.sample()
        found = ours.step(state, torch.tensor(action), KEY)[1]
        np.testing.assert_allclose(found, theirs.step(action)[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (Paid(), {"vary": {"env.wag": [1, 2]}}, r"no hyper\['wag'\]. Did you mean 'wage'"),
        (Paid(), {"vary": {"env.spare": [1, 2]}}, "Paid never reads it"),
        (Paid(), {"vary": {"env.level": [1, 2.5]}}, "env.level"),
        ("CartPole-v1", {"vary": {"env.gravity": [1, 2]}}, "only a pure environment"),
        ("pure/Pendulum-v1", {"vary": {"env.g": [1]}, "env_kwargs": {"g": 2}}, "env_kwargs too"),
        ("pure/CartPole-v1", {"env_kwargs": {"gravty": 1}}, "Did you mean 'gravity'"),
        ("pure/Pendulum-v1", {"env_kwargs": {"m": "heavy"}}, r"hyper\['m'\] is 'heavy'"),
    ],
)
def test_values_that_could_not_take_effect_are_refused(env, settings, words):
    with pytest.raises(ta.InputError, match=words):
        ta.train(agent_for(env), env, steps=8, **SHORT, **settings)


@pytest.mark.parametrize(
    ("adapt", "words"),
    [
        (lambda self: {"level": self.hyper["level"] + 0.5}, "Declare it with a decimal point"),
        (lambda self: {"wage": torch.ones(2)}, r"has shape \[\], not \[2\]"),
        (lambda self: self.hyper["wage"], "are dicts from plain names"),
        (lambda self: self.hyper.update(wage=2.0), "can't be set in a step"),
        (lambda self: {"wage": self.hyper["wage"].add_(1)}, "changes its hyper"),
        (lambda self: {"wage": np.random.rand()}, "isn't pure"),
    ],
)
def test_mistakes_in_adapt_are_named(adapt, words):
    kind = type("Mistaken", (Paid,), {"adapt": lambda self, state, key: adapt(self)})
    with pytest.raises(ta.InputError, match=words):
        _ = source_of(kind()).rules


def test_a_callback_cannot_change_a_number_unseen():
    env = Paid()
    with pytest.raises(ta.InputError, match=r"hyper\['wage'\]' was changed during the run"):
        ta.train(
            agent_for(env),
            env,
            steps=32,
            log_every=8,
            **SHORT,
            callback=lambda _: env.hyper.update(wage=2.0),
        )
