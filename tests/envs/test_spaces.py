import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import trl_agents as ta

from helpers import KEY, quick, small, stored
from toy_envs import Masked, Matching, Spaces


def learned(name, env, **agent_settings):
    """The greedy score after a short run."""
    agent = small(name, env, hidden=(32,), lr=0.02, **agent_settings)
    schedule = {"warmup": 600, "update_every": 4} if name == "dqn" else {"envs": 16, "rollout": 2}
    run = ta.train(agent, env, steps=1400 if name == "dqn" else 5000, backend="traced", **schedule)
    return ta.evaluate(agent, run.state, env, episodes=50).mean()


NESTED = Dict(noise=Box(-1, 1, (2,)), inner=Tuple((Discrete(2), Dict(flag=MultiBinary(1)))))
STRUCTURED = {
    "FrozenLake": (gym.make("FrozenLake-v1").observation_space, lambda x: x % 2),
    "Blackjack": (gym.make("Blackjack-v1").observation_space, lambda x: x[2]),
    "nested": (NESTED, lambda x: x["inner"][1]["flag"][0]),
    "MultiDiscrete": (
        MultiDiscrete([[3, 2], [2, 4]], start=[[0, 5], [-1, 0]]),
        lambda x: x[0, 1] - 5,
    ),
    "MultiBinary": (MultiBinary((2, 2)), lambda x: x[1, 0]),
    "scalar Box": (Box(-1, 1, ()), lambda x: int(x > 0)),
    "integer Box": (Box(0, 1, (3,), np.int16), lambda x: x[1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", STRUCTURED)
def test_structured_observations_are_learned_from(kind):
    assert learned("dqn", Matching(*STRUCTURED[kind])) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "a2c"])
def test_offsets(name):
    space = Discrete(3, start=-1)  # the environment itself checks each action
    assert learned(name, Matching(space, lambda x: -x, space)) == 1


@pytest.mark.slow
def test_multidiscrete_actions():
    actions = MultiDiscrete([2, 3], start=[1, -1])
    assert learned("a2c", Matching(Discrete(2), lambda x: [x + 1, -x], actions)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "a2c"])
def test_masked_actions_are_never_taken(name):
    assert learned(name, Masked(), gamma=0.5) == 4  # the environment refuses a masked action


@pytest.mark.slow
def test_a_mask_from_info():
    task = next(name for name in gym.registry if name.startswith("Taxi"))
    agent = small("dqn", ta.MaskFromInfo(gym.make(task)))
    rows = stored(ta.train(agent, task, mask_from_info=True, steps=80, warmup=40, backend="traced"))
    assert rows["action_mask"].gather(1, rows["action"][:, None]).all()
    assert not rows["action_mask"].all()


def first_layer_input(space, value):
    seen, trunk = [], ta.networks.Trunk(Spaces(space))
    first = next(m for m in trunk.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Linear))
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    trunk(torch.as_tensor(np.full((1, *space.shape), value, space.dtype)))
    return seen[0]


@pytest.mark.slow(but=["space6-5-shape6-5"])
@pytest.mark.parametrize(
    ("space", "value", "shape", "reaches"),
    [
        (Box(0, 255, (3, 36, 40), np.uint8), 255, (3, 36, 40), 1),
        (Box(0, 255, (36, 40, 3), np.uint8), 255, (3, 36, 40), 1),
        (Box(0, 255, (2, 20, 20, 3), np.uint8), 255, (6, 20, 20), 1),
        (Box(0, 255, (20, 20), np.uint8), 255, (1, 20, 20), 1),
        (Box(0, 1, (20, 20, 1)), 1, (1, 20, 20), 1),
        (Box(0, 255, (7, 7, 3), np.uint8), 5, (147,), 5),
        (Box(0, 9, (20, 20), np.uint8), 5, (400,), 5),
    ],
)
def test_pixels(space, value, shape, reaches):
    seen = first_layer_input(space, value)
    assert (seen.shape[1:], seen.unique().tolist()) == (shape, [reaches])
    env = Matching(space, lambda x: 0)
    run = ta.train(
        small("dqn", env), env, steps=12, buffer_size=20, backend="traced", **quick("dqn")
    )
    assert run.replay.sample(2)["next", "observation"].numpy().dtype == space.dtype
    assert run.metrics[-1]["loss"] > 0


shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
leaves = st.one_of(
    st.builds(
        Box,
        st.just(0),
        st.just(9),
        shapes,
        st.sampled_from([np.float16, np.float64, np.uint8, np.uint16, np.int64]),
    ),
    st.builds(Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.builds(MultiDiscrete, st.lists(st.integers(1, 3), min_size=1, max_size=3)),
    st.builds(MultiBinary, st.integers(1, 3)),
)
spaces = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(Tuple)
        | st.dictionaries(
            st.sampled_from(["a", "b.c", "d/e", "observation"]), inner, min_size=1, max_size=2
        ).map(Dict)
    ),
    max_leaves=4,
)
action_spaces = st.one_of(
    st.builds(Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.builds(MultiDiscrete, st.lists(st.integers(1, 3), min_size=1, max_size=3)),
    st.builds(Box, st.floats(-1e3, 0), st.floats(0, 1e3), shapes, st.just(np.float64)),
)


@pytest.mark.slow
@settings(max_examples=40)
@given(spaces, action_spaces, st.booleans(), st.booleans())
def test_any_spaces_train_and_come_back_from_a_checkpoint(
    tmp_path_factory, observations, actions, on_policy, normalize
):
    env, out = Matching(observations, lambda x: 0, actions), tmp_path_factory.mktemp("run")
    name = {Discrete: "dqn", Box: "ddpg"}.get(type(actions))
    name = "a2c" if on_policy or name is None else name
    agent = small(name, env, normalize=normalize)
    run = ta.train(agent, env, steps=12, backend="eager", out=out, eval_every=0, **quick(name))
    assert run.metrics[-1]["updates"] > 0
    assert (ta.resume(out, agent, env).state == run.state).all()


def test_one_unbatched_structured_observation():
    agent = small("dqn", "Blackjack-v1")
    observation = TensorDict({"observation": {"0": 14, "1": 3, "2": 0}}, [])
    assert agent.act(agent.init(KEY), observation, KEY)[1]["action"].shape == ()


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (gym.spaces.Text(4), None, "Text observations .*TransformObservation"),
        (Dict(a=gym.spaces.Sequence(Discrete(2))), None, "Sequence observations"),
        (Dict(a=Discrete(2), action_mask=MultiBinary(3)), None, "one entry for each action"),
        (None, MultiBinary(2), "dqn can't act in MultiBinary.*a2c"),
        (None, Tuple((gym.spaces.Text(2),)), "Text actions .*TransformAction"),
        (None, Box(-np.inf, 1), "unbounded.*finite bounds"),
        (None, MultiDiscrete([2, 2]), "dqn can't act in MultiDiscrete.*a2c"),
    ],
)
def test_other_spaces_are_refused_with_advice(observations, actions, message):
    with pytest.raises(ta.InputError, match=message):
        ta.dqn(Spaces(observations, actions))


def test_an_agent_refuses_another_environment():
    with pytest.raises(ta.InputError, match=r"made for .*\[4\].*has .*\[6\]"):
        ta.train(small("dqn"), "Acrobot-v1")
