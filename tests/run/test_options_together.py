"""Seeded combinations of options that cover every pair. Each trains, or is refused by name.

A refusal would hide the other pairs in its combination, so every pair that can train is also in
one that does.
"""

import functools
import itertools
import random
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from tensordict import TensorDict

import trl_agents as ta
from trl_agents._base.naming import SHIPPED_RECIPES
from trl_agents._torch.tree import by_path

OBSERVATIONS = {
    "numbers": lambda: Box(-1, 1, (3,)),
    "dict": lambda: Dict(place=Box(-1, 1, (2,)), turn=Discrete(3, start=1)),
    "frames": lambda: Box(0, 255, (12, 12), np.uint8),  # which are then stacked
}
ACTIONS = {"discrete": Discrete(4), "multi": MultiDiscrete([2, 3]), "box": Box(-1, 2, (2,))}
ACTIONS["mixed"] = Dict(ACTIONS | {"binary": MultiBinary(2)})
REPLAYS = {
    "uniform": {},
    "n_step": {"n_step": 3},
    "prioritized": {"prioritized": True},
    "both": {"n_step": 10, "prioritized": True},
}
POPULATIONS = {"alone": {}, "seeds": {"seeds": 2}, "varied": {"vary": {"lr": [1e-3, 1e-2]}}}


class Case(NamedTuple):
    agent: str
    observation: str
    action: str
    mask: str
    replay: str
    population: str
    backend: str

    @property
    def recipe(self):
        return getattr(ta, self.agent)

    def pairs(self):
        """Those that it tries. An option that its agent has no use for pairs only with that."""
        experience = self.recipe.experience
        idle = {"replay"} if "n_step" in experience.unused else set()
        idle |= set() if experience.needs_env else {"action", "mask"}
        pairs = itertools.combinations(self._asdict().items(), 2)
        found = {(a, b) for a, b in pairs if a[0] == "agent" or idle.isdisjoint((a[0], b[0]))}
        # The other backends are slow to start, so they are drawn only for their own pairs.
        return {(a, b) for a, b in found if self.backend == "eager" or b[0] == "backend"}


CHOICES = Case(
    sorted(SHIPPED_RECIPES),
    OBSERVATIONS,
    ACTIONS,
    ("unmasked", "observed", "info"),
    REPLAYS,
    POPULATIONS,
    ("eager", "traced", "compiled"),
)


@functools.cache
def acts_in(agent, action):
    return getattr(ta, agent).acts_in(ta.Spaces(Box(0, 1, (1,)), ACTIONS[action]))


def reasons_to_refuse(case):
    """What the manual rules out, as words of which a refusal must have some."""
    if not case.recipe.experience.needs_env:
        return ["no entry 'sample'"] if case.observation == "dict" else []
    team = case.recipe.for_groups
    fits = (
        (case.agent != "qmix" or case.action == "discrete")
        if team
        else acts_in(case.agent, case.action)
    )
    rules = {
        f"{case.agent} can't act in": not (fits or (team and case.action == "mixed")),
        "A team's actions are": team and case.action == "mixed",
        "action_mask' needs a Discrete": case.mask == "observed" and case.action != "discrete",
        "Masks from info need": case.mask == "info" and not team and case.action != "discrete",
        "action_mask' that can't be used": case.mask == "info"
        and team
        and case.action != "discrete",
        "n_step needs a single agent": team
        and not case.recipe.experience.on_policy
        and "n_step" in REPLAYS[case.replay],
        "n_step needs a loss": case.agent == "iql" and "n_step" in REPLAYS[case.replay],
    }
    return [words for words, applies in rules.items() if applies]


def drawn_cases():
    """Greedily: of a few that have an uncovered pair, the one that covers the most."""
    chance, chosen, covered = random.Random(0), [], set()
    everything = list(itertools.starmap(Case, itertools.product(*CHOICES)))
    for count in (0, 1, 2):  # of reasons, so that each refusal is met on its own
        having = {}
        for case in (case for case in everything if len(reasons_to_refuse(case)) == count):
            for pair in case.pairs():
                having.setdefault(pair, []).append(case)
        for pair in sorted(having):
            if pair not in covered:
                some = chance.choices(having[pair], k=60)
                chosen.append(max(some, key=lambda case: len(case.pairs() - covered)))
                covered |= chosen[-1].pairs()
    return chosen


class Strict(gym.Env):
    """Fails on an action outside its space, or one that its mask forbids."""

    def __init__(self, case):
        self.case, self.action_space = case, ACTIONS[case.action]
        self.prices = np.arange(gym.spaces.flatdim(self.action_space))
        self.observation_space = OBSERVATIONS[case.observation]()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), self._info()

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.case.mask == "unmasked" or self.mask[action]
        self.time += 1
        ends = self.np_random.random() < 0.2, self.time == 5
        return (
            self.observation_space.sample(),
            float(gym.spaces.flatten(self.action_space, action) @ self.prices),
            *ends,
            self._info(),
        )

    def _info(self):
        self.mask = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8)
        return {"action_mask": self.mask} if self.case.mask == "info" else {}


def single(case):
    env = Strict(case)
    env = gym.wrappers.FrameStackObservation(env, 2) if case.observation == "frames" else env
    if case.mask != "observed":
        return env
    space = Dict(observation=env.observation_space, action_mask=MultiBinary(4))
    return gym.wrappers.TransformObservation(
        env, lambda seen: {"observation": seen, "action_mask": env.unwrapped.mask}, space
    )


def team(case):
    class Pair(pytest.importorskip("pettingzoo").ParallelEnv):
        """Two agents, each in an environment of its own, that end together."""

        def __init__(self):
            self.envs = {f"player_{k}": single(case) for k in range(2)}
            self.possible_agents = list(self.envs)

        def observation_space(self, agent):
            return self.envs[agent].observation_space

        def action_space(self, agent):
            return self.envs[agent].action_space

        def reset(self, seed=None, options=None):
            self.agents = list(self.envs)
            firsts = [env.reset(seed=seed) for env in self.envs.values()]
            return [dict(zip(self.envs, part, strict=True)) for part in zip(*firsts, strict=True)]

        def step(self, actions):
            steps = [self.envs[name].step(action) for name, action in actions.items()]
            self.agents = [] if any(steps[0][2:4]) else self.agents
            return [dict(zip(actions, part, strict=True)) for part in zip(*steps, strict=True)]

    return Pair


def train(case):
    """Settings that mean nothing to the agent must be refused by name. It trains without them."""
    recipe, options = case.recipe, REPLAYS[case.replay] | POPULATIONS[case.population]
    from_info = case.mask == "info" and not recipe.for_groups  # a team's are always read
    options |= {"mask_from_info": True} if from_info else {}
    if not recipe.experience.needs_env:
        rows = torch.rand(6, *OBSERVATIONS[case.observation]().shape or (1,))
        env = made_for = (
            TensorDict(place=rows, batch_size=[6]) if case.observation == "dict" else rows
        )
        options |= {"steps": 2, "batch_size": 4}
    else:
        env = made_for = team(case) if recipe.for_groups else functools.partial(single, case)
        if from_info:
            made_for = ta.MaskFromInfo(env())
        on_policy = recipe.experience.on_policy
        options |= {"rollout": 4} if on_policy else {"warmup": 12, "batch_size": 4}
        options |= {"steps": 16, "envs": 2}
    brief = {"epochs": 1, "minibatches": 2, "critic_steps": 2, "hidden": (8,)}
    agent = recipe(made_for, **{n: x for n, x in brief.items() if n in recipe.schema.names})
    idle = [name for name in options if name in recipe.experience.unused]
    if idle:
        named = "".join(f"(?=.*{name})" for name in idle)
        with pytest.raises(ta.InputError, match=f"{named}.*no effect"):
            ta.train(agent, env, backend=case.backend, **options)
    used = {name: value for name, value in options.items() if name not in idle}
    return ta.train(agent, env, backend=case.backend, **used)


DRAWN = drawn_cases()
# A team's graph is large, and slow even to trace.
QUICK = [
    x for x in DRAWN if x.backend == "eager" or (x.backend == "traced" and not x.recipe.for_groups)
]
# Also the graph of each combination that trains eagerly.
TRACED = [case._replace(backend="traced") for case in QUICK if not reasons_to_refuse(case)]
LONG = sorted({*DRAWN, *TRACED} - {*QUICK})


def test_every_pair_is_drawn():
    for first, second in itertools.combinations(range(len(CHOICES)), 2):
        drawn = {(case[first], case[second]) for case in DRAWN}
        assert drawn == set(itertools.product(CHOICES[first], CHOICES[second]))


@pytest.mark.slow(but=["ppo-numbers-mixed-unmasked-n_step-varied-eager"])
@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(case, marks=pytest.mark.long) for case in LONG)], ids="-".join
)
def test_it_trains_or_is_refused_by_name(case):
    if reasons := reasons_to_refuse(case):
        with pytest.raises(ta.InputError, match="|".join(reasons)):
            train(case)
        return
    run = train(case)
    assert (run.backend, run.diverged) == (case.backend, {})
    assert len(run.members) == (1 if case.population == "alone" else 2)
    learned = []
    for member, state in zip(run.members, run.state.reshape(-1), strict=True):
        first, last = (weights_of(x) for x in (run.agent.init(ta.random.key(member.seed)), state))
        assert last.isfinite().all()
        assert not torch.equal(first, last)
        learned.append(last)
    assert len(learned) == 1 or not torch.equal(*learned)


def weights_of(state):
    leaves = sorted(by_path(state).items())
    return torch.cat([leaf.flatten() for path, leaf in leaves if "params" in path])
