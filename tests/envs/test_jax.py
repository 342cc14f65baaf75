"""Environments that are written in JAX, against JAX itself."""

import contextlib
import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

import trl_agents as ta
from trl_agents._base.errors import InputError
from trl_agents._envs.jax.env import _paths
from trl_agents._envs.jax.graph import Graph
from trl_agents._envs.jax.primitives import DTYPES, RULES, TYPED_RULES, Type
from trl_agents._envs.source import source_of
from trl_agents._torch import tree

from helpers import KEY, assert_same, config_of, metrics_of, small

jax = pytest.importorskip("jax")
gymnax = pytest.importorskip("gymnax")
jnp, lax = jax.numpy, jax.lax

GAMES = [f"{x}-MinAtar" for x in ("Breakout", "Asterix", "Freeway", "Seaquest", "SpaceInvaders")]
CLASSIC = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
OTHERS = [x for x in gymnax.registered_envs if x not in GAMES + CLASSIC and "MNIST" not in x]


@functools.cache
def our_generator():
    """A generator for JAX whose bits are ours. All that is made from bits is still JAX's own."""
    from jax.extend.random import define_prng_impl

    def call(rule, shape, words, *more):
        def on_host(*arrays):
            words, *more = (torch.from_numpy(np.array(x, np.int64)) for x in arrays)
            return rule(RULES["random_wrap"](words), *more).numpy().astype(np.uint32)

        result = jax.ShapeDtypeStruct(shape, jnp.uint32)
        return jax.pure_callback(on_host, result, words, *more, vmap_method="sequential")

    def keys(rule, shape, *given):
        return call(lambda *x: RULES["random_unwrap"](rule(*x)), (*shape, 2), *given)

    def typed(name, shape):
        return functools.partial(TYPED_RULES[name], Type(shape, ""))

    return define_prng_impl(
        key_shape=(2,),
        seed=None,
        split=lambda key, shape: keys(typed("random_split", shape), shape, key),
        random_bits=lambda key, _, shape: call(typed("random_bits", shape), shape, key),
        fold_in=lambda key, data: keys(RULES["random_fold_in"], (), key, data),
    )


def in_jax(keys):
    words = RULES["random_unwrap"](keys).numpy().astype(np.uint32)
    return jax.random.wrap_key_data(words, impl=our_generator())


def in_torch(array):
    return torch.from_numpy(np.array(array)).to(DTYPES[str(array.dtype)])


def as_nest(state):
    return tree.from_paths(zip(_paths(state), map(in_torch, jax.tree.leaves(state)), strict=True))


def assert_agree(found, expected, tolerance=0.0):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def played_in_jax(env, params, keys, actions):
    """The state before each step, and what the step gave. An episode that ends starts again."""

    def step(state, row):
        key, action = row
        observation, after, reward, terminated, info = env.step_env(key, state, action, params)
        truncated = env.is_truncated(after, params)
        first = env.reset_env(key, params)[1]
        going_on = jax.tree.map(functools.partial(jnp.where, terminated | truncated), first, after)
        return going_on, (state, after, info, observation, reward, terminated, truncated)

    return lax.scan(step, env.reset_env(keys[0], params)[1], (keys, actions))[1]


@pytest.mark.slow(but=["traced-Breakout-MinAtar"])
@pytest.mark.parametrize("name", GAMES + CLASSIC + OTHERS)
@pytest.mark.parametrize("backend", ["traced", pytest.param("compiled", marks=pytest.mark.long)])
def test_a_task_agrees_with_jax(name, backend):
    """Each of 1,000 steps starts from JAX's state, and must give JAX's next one."""
    original, params = gymnax.make(name)
    params = params.replace(max_steps_in_episode=min(params.max_steps_in_episode, 300))
    env, keys = ta.Env.from_jax(original, params), ta.random.split(KEY, 1000)
    actions = jax.vmap(original.action_space(params).sample)(
        jax.random.split(jax.random.key(0), 1000)
    )
    before, after, info, *expected = played_in_jax(original, params, in_jax(keys), actions)
    assert (expected[2] | expected[3]).sum() >= 3

    state = {"env": as_nest(before), "info": as_nest(info)}
    state, *found = ta.jit(torch.vmap(env.step), backend)(state, in_torch(actions), keys)
    tolerance = 0 if name in GAMES else 1e-4
    assert_agree(found, list(map(in_torch, expected)), tolerance)
    assert_agree(state, {"env": as_nest(after), "info": as_nest(info)}, tolerance)
    assert all(
        env.observation_space.contains(x.astype(env.observation_space.dtype))
        for x in found[0].numpy()
    )

    state, observation = torch.vmap(env.reset)(keys[:50])
    expected = jax.jit(jax.vmap(original.reset_env, (0, None)), static_argnums=1)(
        in_jax(keys[:50]), params
    )
    assert_agree(
        [observation, state["env"]], [in_torch(expected[0]), as_nest(expected[1])], tolerance
    )
