"""Numbers in the info at an episode's end."""

import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torchrl.envs import GymWrapper, StepCounter, TransformedEnv
from torchrl.objectives import DQNLoss

import trl_agents as ta

from helpers import metrics_of, small
from pure_envs import Count

RUN = {"steps": 24, "warmup": 8, "batch_size": 4, "log_every": 12, "backend": "traced"}


class Reporting(gym.Env):
    """Three steps long. Only the last step's numbers are 3 and 30."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, **more):
        self.more = more

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {"count": 0}

    def step(self, action):
        self.count += 1
        info = {"count": self.count, "deep": {"tens": 10.0 * self.count}} | self.more
        return np.full(1, self.count, np.float32), 1.0, self.count == 3, False, info


class PureReporting(Count):
    def info(self, count):
        return {"count": count, "deep": {"tens": 10.0 * count}}


def vector(mode):
    return lambda: SyncVectorEnv([Reporting] * 2, autoreset_mode=mode)


KINDS = {
    "serial": (Reporting, {"envs": 2}),
    "workers": (Reporting, {"envs": 2, "workers": 2}),
    "population": (Reporting, {"seeds": 2}),
    "pure": (PureReporting(), {"envs": 2, "seeds": 2}),
} | {mode.name: (vector(mode), {}) for mode in AutoresetMode}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_they_are_logged_and_evaluated(kind):
    env, settings = KINDS[kind]
    agent = small("dqn", env)
    run = ta.train(agent, env, info=["count", "deep.tens"], eval_every=24, **RUN | settings)
    names = ("info/count", "info/deep.tens", "eval_info/count", "eval_info/deep.tens")
    assert [run.metrics[-1][name] for name in names] == [3, 30, 3, 30]
    assert (ta.evaluate(agent, run.state, env, episodes=3, info="deep.tens") == 30).all()


@pytest.mark.slow
def test_a_torchrl_environment_reports_its_entries():
    def env():
        return TransformedEnv(GymWrapper(Reporting()), StepCounter())

    run = ta.train(small("dqn", env), env, info=["step_count"], step_info=["step_count"], **RUN)
    assert run.metrics[-1]["info/step_count"] == 3
    assert run.replay[:6]["next", "step_count"].flatten().tolist() == [1, 2, 3] * 2


def test_what_a_vector_wrapper_adds_is_found_in_same_step_mode():
    def env():
        return gym.wrappers.vector.RecordEpisodeStatistics(vector(AutoresetMode.SAME_STEP)())

    row = ta.train(small("dqn", env), env, info=["episode.l", "count"], **RUN).metrics[-1]
    reported = 2 if gym.__version__.startswith("1.3.") else 3  # its wrapper misses a step
    assert (row["info/episode.l"], row["info/count"], row["length"]) == (reported, 3, 3)


@pytest.mark.slow
def test_a_team_reports_for_each_agent():
    spread = pytest.importorskip("mpe2.simple_spread_v4")

    def env():
        game = spread.parallel_env(max_cycles=3)
        step, steps = game.step, itertools.count()

        def first_reports_early(actions):
            early = next(steps) % 3 == 0
            return *step(actions)[:4], {"agent_0": {"won": 1}} if early else {}

        game.step = first_reports_early
        return game

    run = ta.train(small("iddpg", env), env, info=["agent_0.won"], **RUN)
    assert run.metrics[-1]["info/agent_0.won"] == 1


@pytest.mark.slow
def test_asking_for_them_changes_nothing_that_is_learned():
    agent = small("dqn", Reporting)
    plain, asked = (ta.train(agent, Reporting, info=x, **RUN).state for x in ([], ["count"]))
    assert (plain == asked).all()


@pytest.mark.parametrize(
    ("more", "name", "message"),
    [
        ({}, "cuont", "no 'cuont'. Did you mean.*count"),
        ({}, "count.x", "'count' is no dict"),
        ({"note": "good"}, "note", "'note' is 'good', not one finite number"),
        ({"note": np.ones(2)}, "note", "not one finite number"),
        ({"note": torch.nan}, "note", "'note' is nan"),
    ],
)
def test_one_that_is_missing_or_no_number_is_named(more, name, message):
    env = functools.partial(Reporting, **more)
    with pytest.raises(ta.RunError, match=message):
        ta.train(small("dqn", env), env, info=[name], **RUN)


def test_a_pure_environment_without_one_is_told_where_they_come_from():
    with pytest.raises(ta.InputError, match=r"no 'count'.*Count.info\(state\)"):
        ta.train(small("dqn", Count()), Count(), info=["count"], **RUN)


@pytest.mark.slow
def test_the_command_line_logs_resumes_and_evaluates_them(cli, tmp_path):
    train = "train dqn Taxi-v4 --env-kwargs max_episode_steps=5 --info prob --backend eager"
    assert cli(f"{train} --steps 10 --eval-every 10 --eval-episodes 1 --out run")[0] == 0
    assert cli("resume run --steps 20")[0] == 0
    rows = metrics_of(tmp_path / "run")
    assert {(row["info/prob"], row["eval_info/prob"]) for row in rows} == {("1.0", "1.0")}
    assert "prob" in cli("eval run --episodes 2")[1]


class Costly(gym.Env):
    """A step costs ten times the place that it leads to."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return np.zeros(1, np.float32), {"cost": 0}

    def step(self, action):
        self.place += 1 + int(action)
        return np.float32([self.place]), 1.0, self.place > 4, False, {"cost": 10 * self.place}


class PureCostly(ta.Env):
    observation_space, action_space = Costly.observation_space, Costly.action_space

    def reset(self, key):
        return torch.zeros(1), torch.zeros(1)

    def step(self, place, action, key):
        place = place + 1 + action
        return place, place, 1.0, place > 4

    def info(self, place):
        return {"cost": 10 * place}


def costly_vector(mode):
    return lambda: gym.vector.SyncVectorEnv([Costly] * 2, autoreset_mode=mode)


@pytest.mark.slow(but=["pure", "host"])
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (PureCostly, {}),
        (Costly, {}),
        (Costly, {"workers": 1}),
        *[(costly_vector(mode), {}) for mode in gym.vector.AutoresetMode],
    ],
    ids=["pure", "host", "workers", *(mode.value for mode in gym.vector.AutoresetMode)],
)
def test_a_steps_info_is_stored_beside_its_reward(make, settings):
    agent = ta.dqn(make, hidden=(4,))
    settings = settings | {"steps": 40, "warmup": 30, "envs": 2, "backend": "traced"}
    rows = ta.train(agent, make, step_info=["cost"], progress=False, **settings).replay[:]["next"]
    assert rows["done"].any()
    assert torch.equal(rows["cost"], 10 * rows["observation"])


def test_a_stage_learns_from_a_steps_info():
    def penalised(state, batch, key):
        batch["next", "reward"] = batch["next", "reward"] - batch["next", "cost"]
        return (
            state,
            batch,
            {"penalty": (batch["next", "cost"] / batch["next", "observation"]).nanmean()},
        )

    policy = ta.networks.q_actor(env := PureCostly(), ta.networks.Trunk(env, hidden=(4,)))
    phases = [ta.Stage(penalised), ta.Phase(None, None, ta.optim.adam(1e-3))]
    loss = DQNLoss(policy, action_space="categorical", delay_value=False)
    agent = ta.compose(env=env, policy=policy, loss=loss, weights="fresh", phases=phases)
    settings = {"steps": 20, "warmup": 10, "backend": "traced", "progress": False}
    assert ta.train(agent, env, step_info=["cost"], **settings).metrics[-1]["penalty"] == 10
    assert "backends" in ta.check(agent, env, step_info=["cost"])


@pytest.mark.parametrize(
    ("make", "settings", "words"),
    [
        (Costly, {"step_info": ["costs"]}, "info of a step has no 'costs'. Did you mean 'cost'"),
        (PureCostly, {"step_info": ["costs"]}, "has no 'costs'. Did you mean 'cost'"),
        (Costly, {"step_info": ["reward"]}, "has that entry already"),
        (Costly, {"step_info": ["cost"], "n_step": 3}, "n_step adds up only rewards"),
    ],
)
def test_step_info_that_cannot_be_stored_is_refused(make, settings, words):
    with pytest.raises((ta.InputError, ta.RunError), match=words):
        ta.train(ta.dqn(make, hidden=(4,)), make, steps=8, backend="eager", **settings)
