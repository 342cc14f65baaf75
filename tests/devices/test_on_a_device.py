"""A run on CUDA, or on the stand-in, stays there and gives what the CPU gives."""

import threading

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from tensordict import TensorDict
from torch.utils._pytree import tree_leaves
from torchrl.envs import PendulumEnv

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._envs.batch import Seeds
from trl_agents._envs.shipped import SHIPPED
from trl_agents._envs.source import source_of
from trl_agents._jit.loops.loop_operator import BODIES
from trl_agents._jit.trace import tracing
from trl_agents._torch import devices, tree
from trl_agents._training import assembly
from trl_agents.memory import _priorities
from trl_agents.recipes.wgan import SMALLEST_SIDE

from helpers import KEY, assert_close, assert_same, batch_for, small, stored, transitions
from pure_envs import Cards, Count, Walk
from stand_in import STEADY
from toy_envs import Counter

long = pytest.mark.long
REPLAY = {"warmup": 2, "batch_size": 4, "buffer_size": 40}
RICH_REPLAY = REPLAY | {"n_step": 3, "prioritized": True}
ROLLOUT = {"envs": 2, "rollout": 4}
RUN = {"backend": "traced", "eval_every": 0}


class Naive(ta.Env):
    """Names no device, and keeps constants of every kind on the CPU."""

    observation_space, action_space, max_episode_steps = Box(-9, 9, (2,)), Discrete(2), 3
    moves, start = torch.tensor([[0.1, 0.0], [0.0, -0.1]]), torch.tensor([0.5, 0.25])

    def __init__(self):
        self.wind = torch.nn.Linear(2, 2)

    def reset(self, key):
        return {"place": self.start, "time": 0}, np.zeros(2, np.float32)

    def step(self, state, action, key):
        push, drift = self.start.clone(), torch.zeros(2)
        push[0], drift[1] = action, state["time"]
        place = state["place"] + self.moves[action] + 0.1 * self.wind(push + drift + torch.rand(2))
        place = ta.scan(lambda x, k: (x * self.start + torch.ones(2) * k, None), place, self.start)[
            0
        ]
        return {"place": place, "time": state["time"] + 1}, place, 1.0, False


class Newest(ta.memory.Memory):
    """A user's memory that names no device."""

    warmup, order = 2, torch.tensor([1, 0])

    def init(self, example):
        return {"rows": torch.cat([example, example]).to_dict(), "at": torch.tensor(0)}

    def add(self, state, transitions):
        index = (state["at"] + torch.arange(1),)
        rows = tree.map_leaves(lambda a, b: a.index_put(index, b), state["rows"], transitions)
        return {"rows": rows, "at": 1 - state["at"]}

    def sample(self, state, key, hyper):
        return TensorDict(state["rows"], [2])[self.order]

    def updates_due(self, state, before, after):
        return 1


def frames():
    space = Box(0, 255, (3, 3), np.uint8)
    drawn = TransformObservation(Counter(5), lambda x: np.full((3, 3), 9 * x[0], np.uint8), space)
    return FrameStackObservation(drawn, 4)


def nodes_of(module):
    for node in module.graph.nodes:
        yield node
        if node.target is torch.ops.trl_agents.loop.default:
            yield from nodes_of(BODIES[node.args[0]])


def on_host(node):
    return any(
        x.device.type == "cpu" for x in tree_leaves(node.meta.get("val")) if torch.is_tensor(x)
    )


def host_values(function, *args):
    graph = tracing.trace_nested(function, *args)[0]
    return [node.format_node() for node in nodes_of(graph.module) if on_host(node)]


def crossings(function, *args):
    """The shapes of what a call copies to or from the host."""
    nodes = nodes_of(tracing.trace_nested(function, *args)[0].module)
    found = [
        x for n in nodes for x in n.all_input_nodes if "val" in n.meta and on_host(x) != on_host(n)
    ]
    return sorted(tuple(node.meta["val"].shape) for node in found)


def places(nest):
    return {leaf.device for leaf in tree.flatten(nest)[0]}


def fetched(nest):
    return tree.map_leaves(lambda leaf: leaf.cpu(), tree.as_nest(nest))


def stays_and_agrees(training, device, steps):
    there, here = training.init(KEY.to(device)), training.init(KEY)
    assert places(there) == {device}
    assert host_values(training.step, there) == []
    step = ta.jit(training.step, "traced")
    for _ in range(steps):
        (there, metrics), here = step(there), step(here)[0]
    assert places((there, metrics)) == {device}
    assert here["agent", "counters", "updates"] > 0
    assert_close(fetched(there), here, 1e-3)


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        pytest.param(*case, marks=long)
        for case in [
            ("dqn", "pure/CartPole-v1", RICH_REPLAY | {"n_step": 12}),
            ("dqn", Cards(), REPLAY),
            ("a2c", "pure/Acrobot-v1", ROLLOUT),
            ("ppo", "pure/Pendulum-v1", ROLLOUT),
            ("pqn", "pure/MountainCar-v0", ROLLOUT),
            ("ddpg", "pure/MountainCarContinuous-v0", RICH_REPLAY),
            ("td3", "pure/Pendulum-v1", RICH_REPLAY),
            ("sac", "pure/Pendulum-v1", RICH_REPLAY),
            ("crossq", "pure/Pendulum-v1", REPLAY),
            ("sac", "pure/CartPole-v1", REPLAY),
            ("mappo", "pure/simple_spread_v4", ROLLOUT),
            ("ippo", "pure/simple_tag_v4", ROLLOUT),
            ("iddpg", "pure/simple_spread_v4", REPLAY),
            ("maddpg", "pure/simple_tag_v4", REPLAY),
            ("bicnet", "pure/simple_spread_v4", REPLAY),
        ]
    ],
)
def test_a_step_of_each_agent_has_nothing_on_the_host(device, name, env, settings):
    agent = small(name, env, **STEADY.get(name, {}))
    stays_and_agrees(ta.training(agent, env, **settings), device, 4)


@long
@pytest.mark.parametrize(
    ("name", "settings"), [("ppo", ROLLOUT), ("dqn", REPLAY | {"sequence_length": 2, "burn_in": 1})]
)
def test_a_recurrent_step_has_nothing_on_the_host(device, name, settings):
    agent = small(name, Walk(), recurrent="lstm", recurrent_size=4)
    stays_and_agrees(ta.training(agent, Walk(), **settings), device, 4)


def test_a_backward_pass_stays_in_the_thread_that_holds_the_lock(device):
    agent, threads = small("dqn"), set()

    def watch(layer, inputs, output):
        if isinstance(layer, torch.nn.Linear) and output.requires_grad:
            output.register_hook(lambda _: threads.add(threading.current_thread()))

    with torch.nn.modules.module.register_module_forward_hook(watch):
        key = KEY.to(device)
        agent.update(agent.init(key), batch_for("dqn").to(device), key)
    assert threads == {threading.current_thread()}


def test_a_row_that_was_drawn_twice_gets_its_last_priority(device):
    replay = _priorities.blank(9) | {"priority_alpha": torch.ones(()), "highest": torch.ones(())}
    replay = tree.map_leaves(lambda leaf: leaf.contiguous().to(device), replay)
    index, errors = torch.tensor([2, 0, 2, 0, 1] * 40), torch.arange(200.0) ** 2
    found = _priorities.from_errors(replay, index.to(device), errors.to(device))["priority"]
    torch.testing.assert_close(found[:4].cpu(), torch.tensor([198.0, 199.0, 197.0, 0.0]))


@long
@pytest.mark.parametrize("name", ["iql", "td3_bc"])
@pytest.mark.parametrize("online", [False, True])
def test_stored_transitions_live_on_the_device(device, name, online):
    env, data = "pure/Pendulum-v1", transitions("Pendulum-v1", 9)
    training = ta.training(small(name, env), env, data=data, online=online, batch_size=4)
    stays_and_agrees(training, device, 2)


def test_a_users_environment_and_a_prioritized_replay_need_no_host(device):
    env = Naive()
    stays_and_agrees(ta.training(small("dqn", env), env, **RICH_REPLAY), device, 4)


@long
def test_a_users_memory_names_no_device(device):
    stays_and_agrees(ta.training(small("dqn", Walk()), Walk(), memory=Newest()), device, 3)


@long
def test_a_data_set_lives_on_the_device(device):
    data = torch.randint(256, (12, 1, SMALLEST_SIDE, SMALLEST_SIDE), dtype=torch.uint8)
    agent = ta.wgan(data, latent=4, critic_steps=2, channels=2)
    stays_and_agrees(ta.training(agent, data, batch_size=4), device, 2)


@long
@pytest.mark.parametrize(
    "env",
    [
        *(name for name, kind in SHIPPED.items() if not kind.on_cpu),
        Count,
        lambda: ta.Env.from_torchrl(PendulumEnv()),
    ],
)
def test_each_pure_environment_steps_on_the_device(device, env):
    envs = source_of(env).open(Seeds((0,), 2))
    space = envs.spaces.action
    action = torch.full((2, *space.shape), 1 if isinstance(space, Discrete) else 0.5)
    there = envs.init(KEY.to(device)), action.to(device)
    assert host_values(envs.step, *there) == []
    found, expected = envs.step(*there), envs.step(envs.init(KEY), action)
    assert places(found) == {device}
    assert_close(fetched(found[0]), expected[0])
    assert_close(fetched(found[1]), expected[1])


def test_physics_stays_on_the_host(device):
    pytest.importorskip("mujoco")
    agent = small("a2c", env := "pure/InvertedPendulum-v5")
    training = ta.training(agent, env, **ROLLOUT)
    state = ta.jit(training.step, "traced")(training.init(KEY.to(device)))[0]
    assert (places(state["agent"]), places(state["envs"])) == ({device}, {devices.CPU})
    settings = ROLLOUT | RUN | {"steps": 32, "eval_every": 32, "vary": {"env.gravity": [9, 3]}}
    there, here = (ta.train(agent, env, device=name, **settings) for name in (str(device), "cpu"))
    assert_close(fetched(there.state), here.state, 1e-3)


def test_a_host_environment_sends_its_outcome_and_gets_its_action(device):
    agent, source = small("dqn"), source_of("CartPole-v1")
    settings = assembly.run_settings(agent, REPLAY | {"envs": 3}, None)
    first = tree.as_nest(agent.init(key := KEY.to(device)))
    process = assembly.assemble(agent, source, settings, None, (0,), first)
    state = process.start(first, key)
    assert places([part for name, part in state.items() if name != "envs"]) == {device}
    assert crossings(process.act, state) == [(3,), (3, 4)]
    outcome = process.envs.blank_outcome()
    sent = sorted(tuple(leaf.shape) for leaf in tree.by_path(outcome).values())
    assert crossings(process.absorb, state, process.act(state).taken, outcome) == sent


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("dqn", "CartPole-v1", RICH_REPLAY),
        pytest.param("dqn", frames, RICH_REPLAY | {"seeds": 2}, marks=long),
        pytest.param("dqn", Walk(), RICH_REPLAY | {"vary": {"priority_beta": [0, 1]}}, marks=long),
        pytest.param("a2c", "pure/CartPole-v1", ROLLOUT, marks=long),
        pytest.param("a2c", "CartPole-v1", ROLLOUT | {"backend": "eager"}, marks=long),
    ],
)
def test_a_checkpoint_moves_both_ways(device, name, env, settings, tmp_path):
    agent, settings = small(name, env), RUN | settings
    ta.train(agent, env, steps=4, out=tmp_path, **settings)
    there = ta.resume(tmp_path, agent, env, steps=10, device=str(device))
    assert places(there.state) == {device}
    assert there.replay is None or places(there.replay.sample(2).exclude("index")) == {device}
    back = ta.resume(tmp_path, agent, env, steps=16, device="cpu")
    unmoved = ta.train(agent, env, steps=16, **settings)
    assert_close(back.state, unmoved.state, 1e-3)
    if unmoved.replay is not None:
        assert_close(stored(back), stored(unmoved), 1e-3)


@long
@pytest.mark.parametrize("env", [Walk(), Counter])
def test_evaluation_revising_and_a_warm_start_work_there(device, env):
    agent = small("dqn", env)
    settings = REPLAY | RUN | {"steps": 8, "eval_every": 4, "eval_episodes": 2, "seeds": 2}
    settings |= {
        "state": agent.init(KEY),
        "revise": lambda state, scores, key: state.apply(lambda x: x.flip(0)),
    }
    there, here = (ta.train(agent, env, device=name, **settings) for name in (str(device), "cpu"))
    assert_close(fetched(there.best), here.best, 1e-3)
    scores = [ta.evaluate(agent, run.state, env, 2) for run in (there, here)]
    np.testing.assert_allclose(*scores, atol=1e-3)


@long
def test_a_video_is_drawn_from_a_state_on_the_device(device, tmp_path):
    class Drawn(Count):
        def render(self, count):
            return np.full((4, 4, 3), count.numpy(), np.uint8)

    agent, files = small("dqn", Drawn()), [tmp_path / "there.gif", tmp_path / "here.gif"]
    for key, file in zip((KEY.to(device), KEY), files, strict=True):
        ta.evaluate(agent, agent.init(key), Drawn(), 1, video=file)
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize("env", [frames, pytest.param(Walk(), marks=long)])
def test_a_replay_that_is_too_large_stays_on_the_host(device, env, monkeypatch):
    agent, settings = small("dqn", env), RICH_REPLAY | RUN | {"steps": 6}
    monkeypatch.setattr(devices, "bytes_for_data", lambda device: 100)
    with pytest.warns(Notice, match="stays in the host's memory"):
        run = ta.train(agent, env, device=str(device), **settings)
    assert (places(run.state), places(stored(run))) == ({device}, {devices.CPU})
    assert_close(fetched(run.state), ta.train(agent, env, **settings).state, 1e-3)


def test_of_data_that_is_too_large_only_batches_cross(device, monkeypatch):
    monkeypatch.setattr(devices, "bytes_for_data", lambda device: 100)
    memory = ta.memory.Dataset(torch.randn(50, 3), 4)

    def sample(key):
        with devices.on(key.device):  # as a run calls it
            return memory.sample({}, key, {}).apply(lambda leaf: leaf.to(key.device))

    with pytest.warns(Notice, match="The data would take"):
        assert crossings(sample, KEY.to(device)) == [(4,), (4, 3)]
    assert_same(fetched(sample(KEY.to(device))), sample(KEY))


@long
def test_a_device_without_doubles_holds_only_the_agent(device, monkeypatch):
    monkeypatch.setattr(devices, "_WITHOUT_DOUBLES", (device.type,))
    training = ta.training(small("dqn", Walk()), Walk(), **RICH_REPLAY)
    there, here, step = (
        training.init(KEY.to(device)),
        training.init(KEY),
        ta.jit(training.step, "traced"),
    )
    for _ in range(4):
        there, here = step(there)[0], step(here)[0]
    assert (places(there["agent"]), places(there["envs"])) == ({device}, {devices.CPU})
    assert all(x.is_cpu for x in tree.flatten(there)[0] if x.dtype == torch.float64)
    assert_close(fetched(there), here, 1e-3)


@long
def test_a_population_starts_on_the_device_of_its_keys(device):
    training, keys = ta.training(small("dqn", Walk()), Walk(), **REPLAY), ta.random.split(KEY)
    found = torch.vmap(training.init)(keys.to(device))
    assert places(found) == {device}
    assert_close(fetched(found), torch.vmap(training.init)(keys))


@long
@pytest.mark.parametrize("env", ["pure/CartPole-v1", "CartPole-v1"])
def test_a_nan_is_explained(device, env):
    agent = small("dqn", env, optimizer="sgd", lr=1e15, max_grad_norm=0)
    with pytest.raises(ta.RunError, match=r"At step \d+, in the phase 'loss', .* gave ") as caught:
        ta.train(agent, env, steps=12, device=str(device), **RICH_REPLAY, **RUN)
    assert caught.value.key.device == device
