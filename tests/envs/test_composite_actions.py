"""Dict, Tuple and MultiBinary actions, from the loss to the environment."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from tensordict import TensorDict
from torch.distributions import Categorical, Normal

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._torch.tree import by_path

from helpers import KEY, assert_same, small

pytestmark = pytest.mark.usefixtures("cli")  # which works in a folder of its own

SEEN = Box(-1, 1, (2,))
MIXED = Dict(
    turn=Discrete(3, start=-1),
    arm=Tuple([Box(0, 2, (2,), np.float64), Dict(grip=MultiBinary(2))]),
    gears=MultiDiscrete([2, 4], start=[5, 0]),
)
SPACES = {"mixed": MIXED, "binary": MultiBinary((2, 3)), "lone": Tuple([Box(-1, 1, (1,))])}
QUICK = {"steps": 32, "envs": 2, "rollout": 4, "backend": "eager"}


def paid(action):
    push, fingers = action["arm"]
    return (
        (action["turn"] == 1) * 1.0 + fingers["grip"][0] - abs(push[1] - 1.5) + action["gears"][0]
    )


class Strict(gym.Env):
    """Observes a function of its actions, and fails on one outside its space."""

    observation_space = SEEN

    def __init__(self, kind="mixed"):
        self.action_space = copy.deepcopy(SPACES[kind])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        total = gym.spaces.flatten(self.action_space, action).sum()
        self.seen = np.sin(self.seen + total).astype(np.float32)
        return self.seen, paid(action) if isinstance(action, dict) else total, False, False, {}


class Pure(ta.Env):
    observation_space, action_space, max_episode_steps = SEEN, MIXED, 3

    def reset(self, key):
        return (seen := ta.random.uniform(key, (2,), -1, 1)), seen

    def step(self, state, action, key):
        assert action["turn"].dtype == action["arm"][1]["grip"].dtype == torch.int64
        return state, state, paid(action), False


gym.register("StrictActions-v0", Strict, max_episode_steps=5)
ENV = "StrictActions-v0"


@pytest.mark.parametrize("name", ["a2c", "ppo"])
def test_the_loss_adds_up_the_parts_log_probabilities_and_entropies(name):
    once = {"epochs": 1, "minibatches": 1} if name == "ppo" else {}
    agent = small(name, ENV, entropy_coeff=0.5, first_sigma=2.0, **once)
    state, seen = agent.init(KEY), ta.random.normal(KEY, (3, 4, 2))
    batch = agent.act(state, TensorDict(observation=seen, batch_size=[3, 4]), KEY)[1]
    batch["advantage"] = batch["value_target"] = seen[..., :1]
    push, gears, grip, turn = (batch["params", "0"], *(batch["params", k, "logits"] for k in "213"))
    raw = batch["unclipped_action"]
    parts = [
        (Normal(push["loc"], push["scale"]), raw["arm", "0"]),
        (Categorical(logits=grip), batch["action", "arm", "1", "grip"]),
        (Categorical(logits=gears), batch["action", "gears"] - torch.tensor([5, 0])),
        (Categorical(logits=turn), batch["action", "turn"] + 1),
    ]
    log_prob = sum(x.log_prob(value).reshape(3, 4, -1).sum(-1) for x, value in parts)
    entropy = sum(x.entropy().reshape(3, 4, -1).sum(-1) for x, _ in parts)
    assert not torch.equal(raw["arm", "0"], batch["action", "arm", "0"])
    batch["action", "turn_log_prob"] -= 0.1
    weight = np.exp(0.1) if name == "ppo" else log_prob

    metrics = agent.update(state, batch, KEY)[1]
    torch.testing.assert_close(metrics["loss_entropy"], -0.5 * entropy.mean())
    torch.testing.assert_close(metrics["loss_objective"], -(weight * seen[..., 0]).mean())


@pytest.mark.slow(but=["ppo-mixed"])
@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize("name", ["a2c", "ppo"])
def test_a_run_gives_legal_actions_and_resumes_exactly(name, kind):
    given = QUICK | {"env_kwargs": {"kind": kind}, "eval_every": 0}
    agent = small(name, Strict(kind), hidden=(8,))
    whole = ta.train(agent, ENV, **given)
    ta.train(agent, ENV, out="run", **given | {"steps": 12})
    assert_same(ta.resume("run", steps=32).state, whole.state)


@pytest.mark.slow
def test_a_vector_environment_takes_them():
    def make():
        return gym.make_vec(ENV, 2, vectorization_mode="sync")

    run = ta.train(small("a2c", ENV), make, **QUICK)
    assert 3 * 5 < run.metrics[-1]["return"] < 8 * 5


@pytest.mark.slow
def test_it_passes_check():
    expected = {"vmap", "gradients", "actions"}
    assert expected <= {*ta.check(small("ppo", Pure(), hidden=(8,)), Pure())}
    with pytest.warns(Notice, match="Skipped the comparison"):  # TorchRL's own fails on the entropy
        assert expected <= {*ta.check(small("a2c", ENV, hidden=(8,)), ENV)}


@pytest.mark.slow
def test_a_compiled_population_learns_every_part():
    agent = small("a2c", Pure(), lr=0.02, gamma=0.0, normalize_advantage=True)
    run = ta.train(agent, Pure(), steps=20_000, seeds=2, backend="compiled")
    assert ta.evaluate(agent, run.state, Pure()).min() > 3 * 7.7  # of 8 in each step


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", ["none", "gru"])
def test_export_gives_each_part_as_the_greedy_agent_does(recurrent):
    agent, seen = small("ppo", ENV, recurrent=recurrent), ta.random.normal(KEY, (5, 2))
    state = agent.init(KEY)
    ta.export(agent, state, "policy.pt2")
    states = [torch.zeros(5, 1, 64)] * (recurrent == "gru")
    found = torch.export.load("policy.pt2").module()(seen, *states)
    step = agent.act(state, TensorDict(observation=seen, batch_size=[5]), KEY, explore=False)[1]
    expected = [x for key, x in sorted(by_path(step["action"]).items()) if "_log" not in key[-1]]
    torch.testing.assert_close(list(found[:4]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["exploring", "random"])
def test_collect_stores_the_actions_that_were_played(policy, cli):
    minari = pytest.importorskip("minari")
    ta.train(small("a2c", ENV), ENV, out="run", eval_every=0, **QUICK)
    assert not cli(f"collect run --episodes 2 --policy {policy} --out data")[0]
    episode = minari.MinariDataset("data/data")[1]
    rows = list(gym.vector.utils.iterate(gym.vector.utils.batch_space(MIXED, 5), episode.actions))
    assert all(map(MIXED.contains, rows))
    np.testing.assert_allclose(list(map(paid, rows)), episode.rewards, rtol=1e-6)


def test_what_cannot_work_is_refused():
    with pytest.raises(ta.InputError, match=r"sac can't act in .* Use one of: a2c, ppo"):
        ta.sac(ENV)
    for space, words in [
        (Dict(a=Box(0, np.inf)), "unbounded"),
        (Dict(a_log_prob=Discrete(2)), "can't be named 'a_log_prob'"),
        (Tuple([Discrete(2, start=2**30)]), "values up to"),
        (Dict(a=gym.spaces.Text(3)), "Text actions are not supported"),
        (Dict(), "nothing to choose"),
    ]:
        with pytest.raises(ta.InputError, match=words):
            ta.Spaces(SEEN, space)
    with pytest.raises(ta.InputError, match="needs a Discrete action space"):
        ta.Spaces(Dict(x=SEEN, action_mask=MultiBinary(4)), MultiBinary(4))
