"""The shipped pure environments, against the originals that they stand in for."""

import dataclasses
import functools
import inspect
import math
import subprocess
import sys
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import trl_agents as ta
from trl_agents._envs.hosts.pettingzoo_adapter import TeamEnv, maker
from trl_agents._envs.shipped import SHIPPED
from trl_agents._envs.shipped.particles import Bodies, ParticleState
from trl_agents._envs.spaces import Spaces

from helpers import KEY

STEPS = 10_000
MARGIN = 1e-6  # this near a threshold, float32 may come down on the other side
SPREAD, TAG = "simple_spread_v4", "simple_tag_v4"
NAMES = [name.removeprefix("pure/") for name, kind in SHIPPED.items() if not kind.on_cpu]

CLASSIC = [
    ("CartPole-v1", {}),
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("Acrobot-v1", {}),
    ("MountainCar-v0", {}),
    ("MountainCar-v0", {"goal_velocity": 0.03}),
    ("MountainCarContinuous-v0", {}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.03}),
    ("Pendulum-v1", {}),
    ("Pendulum-v1", {"g": 3.7}),
]
_OTHER_RULES = {"max_cycles": 7, "continuous_actions": False, "terminate_on_success": True}
PARTICLES = [
    (SPREAD, {}),
    (SPREAD, {"N": 2, "local_ratio": 0.2, **_OTHER_RULES}),
    (SPREAD, {"N": 1}),
    (TAG, {}),
    (TAG, {"num_good": 2, "num_adversaries": 2, "num_obstacles": 0, **_OTHER_RULES}),
]


def each_of(cases):
    ids = ["-".join([name, *keywords]) for name, keywords in cases]
    return pytest.mark.parametrize(("name", "keywords"), cases, ids=ids)


def shipped(name, **keywords):
    return SHIPPED[f"pure/{name}"](**keywords)


def particle_original(name, **keywords):
    """The environment as the library wraps it, and the one inside, whose state can be set."""
    pytest.importorskip("mpe2")
    parallel = maker(f"mpe2:{name}")(**keywords)
    return TeamEnv(parallel), parallel.unwrapped


def original(name, **keywords):
    is_team = name in (SPREAD, TAG)
    return particle_original(name, **keywords)[0] if is_team else gym.make(name, **keywords)


def keys(count):
    return ta.random.split(KEY, count)


def random_actions(space, count, rng):
    if isinstance(space, gym.spaces.Discrete):
        return rng.integers(space.n, size=count)
    # Clipping puts some on the bounds, and ties some scores.
    shares = rng.uniform(-0.1, 1.1, (count, *space.shape)).clip(0, 1)
    return (space.low + shares * (space.high - space.low)).astype(np.float32)


def stacked(rows):
    if isinstance(rows[0], dict):
        return {name: stacked([row[name] for row in rows]) for name in rows[0]}
    return np.array(rows, np.float64)


def representable(values):
    """Rounded to float32, so that both sides start from exactly the same numbers."""
    return np.asarray(values, np.float32).astype(np.float64)


def step_all(env, states, actions, dtype=torch.float32):
    def tensor(array):
        value = torch.as_tensor(array)
        return value.to(dtype) if value.is_floating_point() else value

    return torch.vmap(env.step)(tree_map(tensor, states), tensor(actions), keys(len(actions)))


def assert_matches(ours, theirs, where, atol):
    """Within `atol`, and a few roundings of the value itself."""
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours.double().numpy()[where], theirs[where], rtol=3e-7, atol=atol)


def assert_all_occur(events):
    assert not [event for event, happened in events.items() if happened.sum() < 10]


def clear_of_thresholds(margins):
    clear = np.abs(margins).reshape(STEPS, -1).min(1) > MARGIN
    assert (~clear).sum() <= 10
    return clear


def assert_in_space(env, observations):
    for field in Spaces(env.observation_space, env.action_space).fields:
        values = field.pick(observations)
        assert (values.shape[1:], values.dtype) == (field.shape, field.dtype)
        assert values.isfinite().all()
        if isinstance(field.space, gym.spaces.Box):
            assert (
                (values.numpy() >= field.space.low) & (values.numpy() <= field.space.high)
            ).all()
        else:
            assert ((values == 0) | (values == 1)).all()


# The classic tasks, step by step


class Steps(NamedTuple):
    before: np.ndarray
    action: np.ndarray
    after: np.ndarray
    observation: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


EXTREMES = {
    "CartPole-v1": ([-2.4, -5, -0.209, -4], [2.4, 5, 0.209, 4]),
    "Acrobot-v1": (-np.pi * np.array([1, 1, 4, 9]), np.pi * np.array([1, 1, 4, 9])),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-3 * np.pi, -8], [3 * np.pi, 8]),
}


def classic_steps(name, keywords):
    """Random play in the first half, and states from all over in the second."""
    env, rng, rows = gym.make(name, **keywords).unwrapped, np.random.default_rng(0), []
    env.reset(seed=0)
    for index, action in enumerate(random_actions(env.action_space, STEPS, rng)):
        if name == "Pendulum-v1":  # the original's angle keeps count of its turns, and ours doesn't
            env.state[0] = math.remainder(env.state[0], math.tau)
        before = representable(env.state if index < STEPS // 2 else rng.uniform(*EXTREMES[name]))
        env.state = before.copy()
        observation, reward, terminated, _, _ = env.step(action)
        rows.append((before, action, np.array(env.state), observation, reward, terminated))
        if terminated or index % 500 == 499:
            env.reset()
    return Steps(*map(np.array, zip(*rows, strict=True)))


def cartpole_events(steps):
    position, _, tilt, _ = steps.after.T
    limit = math.radians(12)
    events = {
        "leaves left": position < -2.4,
        "leaves right": position > 2.4,
        "falls left": tilt < -limit,
        "falls right": tilt > limit,
    }
    return events, [abs(position) - 2.4, abs(tilt) - limit]


def acrobot_events(steps):
    shoulder, elbow, shoulder_spin, elbow_spin = steps.after.T
    events = {
        "shoulder wraps": abs(shoulder - steps.before[:, 0]) > np.pi,
        "elbow wraps": abs(elbow - steps.before[:, 1]) > np.pi,
        "shoulder at its limit": abs(shoulder_spin) == 4 * np.pi,
        "elbow at its limit": abs(elbow_spin) == 9 * np.pi,
        "goal": steps.terminated,
    }
    return events, [np.cos(shoulder) + np.cos(shoulder + elbow) + 1]


def mountain_car_events(goal, steps, goal_velocity=0):
    position, velocity = steps.after.T
    events = {
        "wall": (position < -1.199999) & (velocity == 0),
        "right end": position > 0.599999,
        "fastest left": velocity < -0.069999,
        "fastest right": velocity > 0.069999,
        "goal": steps.terminated,
        "too slow at the goal": (position > goal) & ~steps.terminated,
    }
    return events, [position - goal, np.where(position > goal, velocity - goal_velocity, 1)]


def pendulum_events(steps):
    events = {
        "wraps": np.round(steps.before[:, 0] / math.tau) != np.round(steps.after[:, 0] / math.tau),
        "fastest clockwise": steps.after[:, 1] == -8,
        "fastest anticlockwise": steps.after[:, 1] == 8,
    }
    return events, [np.ones(STEPS)]


def events_and_margins(name, keywords, steps):
    """What must occur among the steps, and how far each step is from the task's thresholds."""
    events, margins = {
        "CartPole-v1": cartpole_events,
        "Acrobot-v1": acrobot_events,
        "MountainCar-v0": functools.partial(mountain_car_events, 0.5, **keywords),
        "MountainCarContinuous-v0": functools.partial(mountain_car_events, 0.45, **keywords),
        "Pendulum-v1": pendulum_events,
    }[name](steps)
    return events, np.stack(margins, 1)


@pytest.mark.slow(but=["MountainCarContinuous-v0-goal_velocity"])
@each_of(CLASSIC)
def test_a_classic_step_is_the_originals(name, keywords):
    env, steps = shipped(name, **keywords), classic_steps(name, keywords)
    events, margins = events_and_margins(name, keywords, steps)
    assert_all_occur(events)
    clear = clear_of_thresholds(margins)

    def compare(dtype, where, atol):
        state, observation, reward, terminated = step_all(env, steps.before, steps.action, dtype)
        assert_matches(observation, steps.observation, where, atol)
        assert_matches(reward, steps.reward, where & clear, atol)
        assert_matches(terminated, steps.terminated, where & clear, 0)
        turns = np.round((steps.after - state.double().numpy()) / math.tau)
        assert_matches(state, steps.after - math.tau * turns * (name == "Pendulum-v1"), where, atol)
        return observation

    # In float64, all that differs is what the original rounds to float32.
    everywhere = np.full(STEPS, True)
    compare(torch.float64, everywhere, 1e-8)
    if name == "Acrobot-v1":
        # Near the speed limits, a step of 0.2 s is unstable, and magnifies rounding.
        compare(torch.float32, (abs(steps.before[:, 2:]) < [2 * np.pi, 3 * np.pi]).all(1), 2e-5)
    atol = {"Acrobot-v1": 0.1, "Pendulum-v1": 2e-6, "CartPole-v1": 3e-7}.get(name, 1e-8)
    assert_in_space(env, compare(torch.float32, everywhere, atol))


# The particle tasks, step by step


def scatter(world, rng):
    """Put the bodies where random play seldom does: in a crowd, far out, or on their targets."""
    size = rng.choice([0.15, 0.5, 1.2, 3])
    for body in world.entities:
        body.state.p_pos = rng.uniform(-size, size, 2)
    on_landmarks = world.landmarks and rng.random() < 0.25
    for index, agent in enumerate(world.agents):
        agent.state.p_vel = rng.uniform(-1.3, 1.3, 2)
        if on_landmarks:
            landmark = world.landmarks[index % len(world.landmarks)]
            agent.state.p_pos = landmark.state.p_pos + rng.uniform(-0.08, 0.08, 2)
            agent.state.p_vel /= 4


def bodies_of(world):
    return Bodies(
        np.array([agent.state.p_pos for agent in world.agents]),
        np.array([agent.state.p_vel for agent in world.agents]),
        np.array([landmark.state.p_pos for landmark in world.landmarks]).reshape(-1, 2),
    )


def particle_steps(name, keywords):
    """Random play, which in the second half is scattered before every step."""
    (env, inner), rng, rows = particle_original(name, **keywords), np.random.default_rng(0), []
    seen, _ = env.reset(seed=0)
    actions = random_actions(env.action_space, STEPS, rng)
    for index, action in enumerate(actions):
        if index >= STEPS // 2:
            scatter(inner.world, rng)
        for body in inner.world.entities:
            body.state.p_pos = representable(body.state.p_pos)
            body.state.p_vel = representable(body.state.p_vel)
        returns = np.concatenate([group["episode_reward"][:, 0] for group in seen.values()])
        before = (*bodies_of(inner.world), returns, inner.steps)
        seen, reward, terminated, truncated, _ = env.step(action)
        rows.append((before, bodies_of(inner.world), seen, reward, terminated, truncated))
        if terminated or truncated:
            seen, _ = env.reset()
    before, after, seen, *outcomes = zip(*rows, strict=True)
    *bodies, returns, steps = map(np.array, zip(*before, strict=True))
    states = ParticleState(Bodies(*bodies), returns, steps)
    after = Bodies(*map(np.array, zip(*after, strict=True)))
    return states, actions, after, stacked(seen), *map(np.array, outcomes)


def distances(first, second):
    return np.linalg.norm(first[:, :, None] - second[:, None], axis=-1)


def spread_events(after):
    agents = after.positions.shape[1]
    apart = distances(after.positions, after.positions) + np.eye(agents)
    widest_gap = distances(after.positions, after.landmarks).min(1).max(1)
    events = {"all covered": widest_gap < 0.1} | ({"collision": apart < 0.3} if agents > 1 else {})
    return events, np.column_stack([apart.reshape(STEPS, -1) - 0.3, widest_gap - 0.1])


def tag_events(after, adversaries):
    chasers, prey = np.split(after.positions, [adversaries], 1)
    apart, speeds = distances(prey, chasers), np.linalg.norm(after.velocities, axis=-1)
    events = {
        "all caught": (apart < 0.125).any(2).all(1),
        "caught twice": (apart < 0.125).sum(2) > 1,
        "near the edge": (abs(prey) > 0.9) & (abs(prey) < 1),
        "outside": (abs(prey) > 1) & (abs(prey) < 2),
        "so far out that the cost is capped": abs(prey) > 2.2,
        "fastest adversary": np.isclose(speeds[:, :adversaries], 1),
        "fastest prey": np.isclose(speeds[:, adversaries:], 1.3),
    }
    if after.landmarks.size:
        events["hits an obstacle"] = distances(after.positions, after.landmarks) < 0.25
    return events, apart - 0.125


@pytest.mark.slow
@each_of(PARTICLES)
def test_a_particle_step_is_the_originals(name, keywords):
    env = shipped(name, **keywords)
    states, actions, after, seen, rewards, terminated, truncated = particle_steps(name, keywords)
    if name == SPREAD:
        events, margins = spread_events(after)
    else:
        events, margins = tag_events(after, env.spaces.groups["adversary"].size)
    events["time is up"] = truncated
    if keywords.get("terminate_on_success"):
        events["success on the last step"] = terminated & (
            states.steps == env.max_episode_steps - 1
        )
    assert_all_occur(events)
    clear = clear_of_thresholds(margins)

    state, observation, reward, ended = step_all(env, states, actions)
    # Contacts are stiff: they multiply the rounding of a distance by 10 on its way to a velocity.
    atol = {"observation": 3e-6, "reward": 1e-5, "episode_reward": 2e-5, "done": 0, "terminated": 0}
    assert list(observation) == list(seen)
    for group, entries in seen.items():
        assert list(observation[group]) == list(entries)
        for entry, expected in entries.items():
            assert_matches(observation[group][entry], expected, clear, atol[entry])
    for ours, theirs in zip(state.bodies, after, strict=True):
        assert_matches(ours, theirs, clear, atol["observation"])
    returns = np.concatenate([group["episode_reward"][..., 0] for group in seen.values()], 1)
    assert_matches(state.returns, returns, clear, atol["episode_reward"])
    assert_matches(state.steps, states.steps + 1, clear, 0)
    assert_matches(reward, rewards, clear, atol["reward"])
    assert_matches(ended, terminated, clear, 0)
    assert_in_space(env, observation)


@pytest.mark.parametrize("name", [SPREAD, TAG])
def test_bodies_in_one_place_stay_finite(name):
    env = shipped(name)
    state = tree_map(torch.zeros_like, env.reset(KEY)[0])
    result = env.step(state, torch.zeros(env.action_space.shape), KEY)
    assert all(leaf.isfinite().all() for leaf in tree_leaves(result))


# Starts, spaces and settings


@pytest.mark.slow(but=["MountainCar-v0"])
@pytest.mark.parametrize("name", NAMES)
def test_starts_are_distributed_as_the_originals(name):
    stats = pytest.importorskip("scipy.stats")
    env, theirs, count = shipped(name), original(name), 3000
    states, observations = torch.vmap(env.reset)(keys(count))
    assert_in_space(env, observations)
    theirs.reset(seed=0)
    expected = stacked([theirs.reset()[0] for _ in range(count)])
    for field in Spaces(env.observation_space, env.action_space).fields:
        columns = (np.asarray(field.pick(x)).reshape(count, -1).T for x in (observations, expected))
        for ours, wanted in zip(*columns, strict=True):
            if wanted.std() == 0:
                assert (ours == wanted).all()
            else:
                assert stats.ks_2samp(ours, wanted, method="asymp").pvalue > 1e-4

    drawn = np.column_stack([leaf.reshape(count, -1) for leaf in tree_leaves(states)])
    drawn = drawn[:, drawn.std(0) > 0]
    # Distances from the mean show a dependence that has no direction.
    for values in (drawn, abs(drawn - drawn.mean(0))):
        correlations = np.corrcoef(values.T) - np.eye(drawn.shape[1])
        assert abs(correlations).max() < 4.5 / math.sqrt(count)


@each_of(CLASSIC)
def test_classic_spaces_and_limits_are_the_originals(name, keywords):
    env, theirs = shipped(name, **keywords), original(name, **keywords)
    for ours, expected in zip(
        *[(x.observation_space, x.action_space) for x in (env, theirs)], strict=True
    ):
        assert ours == expected
        if isinstance(expected, gym.spaces.Box):  # whose == allows for rounding
            np.testing.assert_array_equal([ours.low, ours.high], [expected.low, expected.high])
    assert env.max_episode_steps == theirs.spec.max_episode_steps
    assert env.render_fps == theirs.metadata["render_fps"]


@each_of(PARTICLES)
def test_particle_spaces_and_limits_are_the_originals(name, keywords):
    env, (theirs, inner) = shipped(name, **keywords), particle_original(name, **keywords)
    assert env.spaces == dataclasses.replace(theirs.spaces, state=0)  # which is all that they see
    assert env.spaces.signature() == theirs.spaces.signature()
    assert list(env.spaces.columns.items()) == list(theirs.spaces.columns.items())
    assert env.observation_space == theirs.observation_space
    assert env.action_space == theirs.action_space
    assert env.max_episode_steps == inner.max_cycles
    assert env.render_fps == theirs.metadata["render_fps"]


@pytest.mark.parametrize("name", NAMES)
def test_whole_episodes_stay_in_the_space(name):
    env, count, rng = shipped(name), 256, np.random.default_rng(0)
    step, states = torch.vmap(env.step), torch.vmap(env.reset)(keys(count))[0]
    running = torch.ones(count, dtype=torch.bool)
    actions = torch.as_tensor(random_actions(env.action_space, count, rng))
    # Some hold an action for long, which builds up speed.
    patience = torch.linspace(0, 1, count).reshape(-1, *[1] * (actions.ndim - 1))
    for _ in range(min(env.max_episode_steps, 200)):
        fresh = torch.as_tensor(random_actions(env.action_space, count, rng))
        actions = torch.where(torch.rand_like(patience) < patience, actions, fresh)
        states, observations, _, terminated = step(states, actions, keys(count))
        assert_in_space(env, tree_map(lambda x, rows=running: x[rows], observations))
        running = running & ~terminated


@pytest.mark.parametrize(
    ("name", "keyword", "value"),
    [
        (name, keyword, "plenty")
        for name in NAMES
        for keyword in inspect.signature(SHIPPED[f"pure/{name}"]).parameters
    ]
    + [
        ("Pendulum-v1", "g", math.nan),
        (SPREAD, "N", 0),
        (SPREAD, "N", 2.5),
        (SPREAD, "local_ratio", 1.5),
        (SPREAD, "max_cycles", 0),
        (TAG, "num_good", 0),
        (TAG, "num_adversaries", 0),
        (TAG, "num_obstacles", -1),
    ],
)
def test_a_bad_value_is_refused_by_name(name, keyword, value):
    with pytest.raises(ta.InputError, match=f"^{keyword} must be"):
        shipped(name, **{keyword: value})


@pytest.mark.parametrize("name", NAMES)
def test_an_unsupported_keyword_is_refused(name):
    with pytest.raises(TypeError, match="curriculum"):
        shipped(name, curriculum=True)


# Transforms, pictures and imports


@pytest.mark.slow(
    but=["simple_spread_v4-N-local_ratio-max_cycles-continuous_actions-terminate_on_success"]
)
@each_of(CLASSIC + PARTICLES)
def test_tracing_and_vmap_agree_with_eager(name, keywords):
    env, count = shipped(name, **keywords), 4
    actions = torch.as_tensor(random_actions(env.action_space, count, np.random.default_rng(0)))

    def first_step(key, action):
        state, observation = env.reset(key)
        return state, observation, env.step(state, action, key)

    eager = [first_step(*row) for row in zip(keys(count), actions, strict=True)]
    _, _, reward, terminated = eager[0][2]
    assert (reward.shape, reward.dtype) == ((), torch.float32)
    assert (terminated.shape, terminated.dtype) == ((), torch.bool)
    traced = ta.jit(env.step, "traced")
    torch.testing.assert_close(traced(eager[0][0], actions[0], keys(count)[0]), eager[0][2])
    expected = tree_map(lambda *rows: torch.stack(rows), *eager)
    for batched in (
        torch.vmap(first_step),
        torch.vmap(ta.jit(first_step, "traced")),
        ta.jit(torch.vmap(first_step), "traced"),
    ):
        torch.testing.assert_close(batched(keys(count), actions), expected)


@pytest.mark.parametrize("name", NAMES)
def test_pictures_show_the_state(name):
    env = shipped(name)
    first, second = (env.reset(key)[0] for key in keys(2))
    picture = env.render(first)
    height, width, channels = picture.shape
    assert (picture.dtype, channels) == (np.uint8, 3)
    assert 400 <= height <= width <= 600
    assert np.array_equal(picture, env.render(first))
    assert picture.shape == env.render(second).shape
    assert not np.array_equal(picture, env.render(second))


@pytest.mark.slow
def test_the_originals_packages_are_not_needed():
    script = """
import sys
sys.modules.update(pygame=None, mpe2=None, pettingzoo=None)
from trl_agents import random
from trl_agents._envs.shipped import SHIPPED
for make in (kind for kind in SHIPPED.values() if not kind.on_cpu):
    env = make()
    env.render(env.reset(random.key(0))[0])
"""
    subprocess.run([sys.executable, "-c", script], check=True)
