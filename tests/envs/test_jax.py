"""Environments that are written in JAX, against JAX itself."""

import dataclasses
import functools
import json
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

import trl_agents as ta
from trl_agents._base.errors import InputError
from trl_agents._envs.batch import Seeds
from trl_agents._envs.jax.env import _paths
from trl_agents._envs.jax.primitives import DTYPES, RULES, TYPED_RULES, Type
from trl_agents._envs.source import source_of
from trl_agents._torch import tree

from helpers import KEY, assert_same, config_of, long_but, metrics_of, small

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


@pytest.mark.slow
@pytest.mark.parametrize("name", long_but(GAMES + CLASSIC + OTHERS, *GAMES, *CLASSIC))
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
    assert (expected[2] | expected[3]).sum() >= 3  # episodes end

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
    expected = jax.jit(jax.vmap(lambda key: original.reset_env(key, params)))(in_jax(keys[:50]))
    assert_agree(
        [observation, state["env"]], [in_torch(expected[0]), as_nest(expected[1])], tolerance
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", GAMES + CLASSIC)
def test_a_task_starts_as_it_does_with_jaxs_own_generator(name):
    (original, params), count = gymnax.make(name), 2000
    keys = jax.random.split(jax.random.key(0), count)
    theirs = as_nest(jax.jit(jax.vmap(lambda key: original.reset_env(key, params)[1]))(keys))
    ours = torch.vmap(ta.Env.from_jax(original).reset)(ta.random.split(KEY, count))[0]["env"]
    assert ours.keys() == theirs.keys()
    for field in ours:
        columns = (x[field].reshape(count, -1).T.double().numpy() for x in (ours, theirs))
        for a, b in zip(*columns, strict=True):
            assert np.ptp([a, b]) == 0 or stats.ks_2samp(a, b, method="asymp").pvalue > 1e-4, field


@dataclasses.dataclass(frozen=True)
class Params:
    goal: float = 3.0
    max_steps_in_episode: int = 5


jax.tree_util.register_dataclass(Params)


class Corridor:
    """It has the older interface, whose `done` includes the time limit, and no base class."""

    default_params = Params()

    def action_space(self, params):
        return gymnax.environments.spaces.Discrete(2)

    def observation_space(self, params):
        kinds = gymnax.environments.spaces
        pair = kinds.Tuple([kinds.Discrete(6), kinds.Box(0, 1, (2,), bool)])
        return kinds.Dict({"place": kinds.Box(0, 9, (1,)), "more": pair})

    def observed(self, state):
        flags = jnp.arange(2) < state["place"]
        return {"place": jnp.full(1, state["place"], float), "more": (state["time"], flags)}

    def reset_env(self, key, params):
        state = {"place": 0, "time": 0, "key": key}  # a step makes the place a float
        return self.observed(state), state

    def step_env(self, key, state, action, params):
        state = state | {"place": state["place"] + 1.0 * action, "time": state["time"] + 1}
        done = (state["place"] >= params.goal) | (state["time"] >= params.max_steps_in_episode)
        info = {"far": {"left": params.goal - state["place"]}, "picture": jnp.zeros((2, 2))}
        return self.observed(state), state, 1.0 * action, done, info


def ending(env, action):
    """The length of an episode of one action, and whether it is terminated and truncated."""
    state = env.reset(KEY)[0]
    for length in range(1, 100):
        state, _, _, *flags = env.step(state, torch.tensor(action), KEY)
        if any(flags):
            return length, *map(bool, flags)
    return None


def test_spaces_are_converted():
    env = ta.Env.from_jax(Corridor())
    pair = spaces.Tuple([spaces.Discrete(6), spaces.Box(0, 1, (2,), np.uint8)])
    assert env.observation_space == spaces.Dict(place=spaces.Box(0, 9, (1,)), more=pair)
    assert (env.action_space, env.max_episode_steps) == (spaces.Discrete(2), 5)
    assert source_of("gymnax/Pendulum-v1").spaces.action == spaces.Box(-2, 2, (1,))


def test_a_costly_reset_runs_only_at_an_end_and_plays_the_same():
    class Maze(Corridor):
        def reset_env(self, key, params):
            state = super().reset_env(key, params)[1]
            state["place"] = jax.random.uniform(key, (20_000,)).max()
            return self.observed(state), state

    def played(env):
        envs = source_of(env).open(Seeds((0,), 3))
        return ta.scan(envs.step, envs.init(KEY), ta.random.randint(KEY, (12, 3), 0, 2))

    env = ta.Env.from_jax(Maze())
    assert env.lazy_reset
    assert not ta.Env.from_jax(Corridor()).lazy_reset
    lazily, env.lazy_reset = played(env), False
    assert_agree(lazily, played(env))


def test_the_time_limit_truncates():
    env = pickle.loads(pickle.dumps(ta.Env.from_jax(Corridor())))
    assert (ending(env, 0), ending(env, 1)) == ((5, False, True), (3, True, False))
    for name in ("max_steps_in_episode", "max_episode_steps"):
        source = source_of("gymnax/MountainCar-v0", {name: 7})
        assert (source.time_limit, ending(source.env, 0)) == (7, (7, False, True))


def test_arguments_go_to_the_constructor_or_the_parameters():
    env = source_of("gymnax/Catch-bsuite", {"rows": 4, "max_steps_in_episode": 2}).env
    assert (env.observation_space.shape, ending(env, 0)) == ((4, 5), (2, False, True))
    env = source_of("gymnax/Pendulum-v1", {"max_torque": 5}).env
    assert env.action_space == spaces.Box(-5, 5, (1,))


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("Brekout-MinAtar", {}, "Did you mean 'Breakout-MinAtar'"),
        ("CartPole-v1", {"gravty": 1}, "no argument or parameter 'gravty'. Did you mean 'gravity'"),
        ("CartPole-v1", {"gravity": "low"}, "'gravity' of CartPole-v1 must be like 9.8"),
        ("CartPole-v1", {"gravity": [1, 2]}, "must be like 9.8"),
        ("CartPole-v1", {"max_episode_steps": 0}, "max_steps_in_episode"),
        ("CartPole-v1", {"max_episode_steps": 2.5}, "max_steps_in_episode"),
        ("Asterix-MinAtar", {"ramping": 2}, "must be like True"),
    ],
)
def test_a_wrong_id_or_argument_is_refused(name, kwargs, message):
    with pytest.raises(InputError, match=message):
        source_of(f"gymnax/{name}", kwargs)


def test_a_wrong_environment_is_refused():
    from gymnax.wrappers import FlattenObservationWrapper

    class Branching(Corridor):
        def step_env(self, key, state, action, params):
            return super().step_env(key, state, 1 if action else 0, params)

    for env in (FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0]), "CartPole-v1"):
        with pytest.raises(InputError, match="needs gymnax's reset_env and step_env"):
            ta.Env.from_jax(env)
    with pytest.raises(InputError, match=r"Branching raised TracerBool.*1 if action else 0"):
        ta.Env.from_jax(Branching())


@pytest.mark.slow
def test_a_population_trains_without_jax_and_logs_info(tmp_path, monkeypatch):
    env = ta.Env.from_jax(Corridor())
    agent, settings = small("ppo", env), {"envs": 2, "rollout": 8, "backend": "traced"}
    with monkeypatch.context() as patch:
        patch.delattr(jax.extend.core.Primitive, "bind")
        ta.train(agent, env, steps=32, seeds=2, info=["far.left"], out=tmp_path, **settings)
    rows = [row for row in metrics_of(tmp_path) if row.get("info/far.left")]
    assert rows
    assert all(0 <= float(row["info/far.left"]) < 3 for row in rows)
    ta.resume(tmp_path, env=ta.Env.from_jax(Corridor(), Params()), steps=48)
    with pytest.raises(InputError, match="environment has changed"):
        ta.resume(tmp_path, env=ta.Env.from_jax(Corridor(), Params(goal=4.0)), steps=64)


@pytest.mark.slow
def test_the_commands_take_an_id(cli):
    train = "train ppo gymnax/Breakout-MinAtar --backend traced --envs 2 --rollout 8 --eval-every 0"
    given = ("--lr-decay-updates", 0, "--env-kwargs", '{"max_steps_in_episode": 5}')
    status, out, error = cli(f"{train} --steps 32 --out whole", *given)
    assert not status, error
    assert "with the preset for MinAtar/*" in out
    assert config_of("whole")["env"] == "gymnax/Breakout-MinAtar"
    assert not cli(f"{train} --steps 16 --out parts", *given)[0]
    assert not cli("resume parts --steps 32")[0]
    assert float(metrics_of(Path("parts"))[-1]["length"]) == 5
    assert_same(ta.load("parts"), ta.load("whole"))
    status, out, _ = cli("eval parts --episodes 2 --json")
    assert (status, len(json.loads(out)["members"][0]["returns"])) == (0, 2)
    pytest.importorskip("minari")
    assert not cli("collect parts --episodes 2 --out data")[0]
    assert [*Path("data").rglob("*.hdf5")]


@pytest.mark.slow
def test_jax_is_kept_off_the_gpu(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    code = "import jax, trl_agents as ta; ta.dqn('gymnax/CartPole-v1'); "
    code += "print(jax.config.jax_platforms)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "cpu"


@pytest.mark.slow
def test_the_timing_script_runs(capsys):
    script = Path(__file__).parents[2] / "examples" / "timing" / "gymnax_step.py"
    runpy.run_path(str(script))["main"]("CartPole-v1", steps=4, turns=1, backend="traced")
    assert "times as long as lax.scan" in capsys.readouterr().out
