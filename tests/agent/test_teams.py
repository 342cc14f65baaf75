"""PettingZoo environments, for real, through the ordinary loop."""

import functools
import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from tensordict import TensorDict

import trl_agents as ta
from trl_agents._torch.tree import by_path

from helpers import KEY, assert_close, assert_same, last_checkpoint, metrics_of, stored

pettingzoo = pytest.importorskip("pettingzoo")

SPREAD, TAG = "mpe2:simple_spread_v4", "mpe2:simple_tag_v4"
QUICK = {"warmup": 10, "batch_size": 8, "backend": "traced"}


class Leaving(pettingzoo.ParallelEnv):
    """Agent k pays 1 a step, and ends at step 2k + 2. The last is only cut off."""

    def __init__(self, size=3, actions=None, observations=None, pay=lambda action: 1):
        self.possible_agents = [f"walker_{k}" for k in range(size)]
        self.actions, self.pay = actions or Box(-1, 1, (2,)), pay
        self.observations = observations or Box(0, 1, (2,))

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.observations.seed(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return {agent: self.observations.sample() for agent in self.agents}, {}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(map(self.actions.contains, actions.values()))
        self.time += 1
        ends = {agent: self.time == 2 * int(agent[-1]) + 2 for agent in actions}
        self.agents = [agent for agent in actions if not ends[agent]]
        return (
            {agent: self.observations.sample() for agent in actions},
            {agent: self.pay(action) for agent, action in actions.items()},
            {agent: end and bool(self.agents) for agent, end in ends.items()},
            {agent: end and not self.agents for agent, end in ends.items()},
            {},
        )


def small(name, env, **settings):
    if name in ("bicnet", "iddpg", "maddpg"):
        return getattr(ta, name)(env, hidden=(8, 8), **settings)
    own = getattr(ta, name)(ta.groups(env)["walker"], hidden=(8, 8), **settings)
    return ta.team(env, {"walker": own})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bicnet", "iddpg", "maddpg", "ddpg"])
def test_agents_that_leave(name):
    agent = small(name, Leaving, normalize=True)
    run = ta.train(agent, Leaving, steps=12, **QUICK | {"backend": "eager"})
    batch = stored(run).clone()
    assert (run.metrics[-1]["length"], run.metrics[-1]["return"]) == (6, 4)
    assert batch["next", "walker", "reward"][:6].sum(0).flatten().tolist() == [2, 4, 6]
    assert batch["next", "walker", "terminated"][:6].sum(0).flatten().tolist() == [1, 1, 0]
    assert ta.evaluate(agent, run.state, Leaving, episodes=2).tolist() == [4, 4]

    absent, dirty = batch["walker", "done"].bool(), batch.clone()
    for key in (("walker", "observation"), ("next", "walker", "observation")):
        dirty[key] = torch.where(absent, torch.nan, batch[key])
    dirty["next", "walker", "reward"] += absent * 1e9
    dirty["action"] += (absent * torch.full((2,), 1e9)).flatten(1)
    for found, expected in zip(
        *(agent.update(run.state, b, KEY) for b in (dirty, batch)), strict=True
    ):
        assert_same(found, expected)
    actions = [agent.act(run.state, b, KEY)[1]["walker", "action"] for b in (dirty, batch)]
    assert torch.equal(*(action[~absent[..., 0]] for action in actions))


@pytest.mark.slow
def test_a_bicnet_steps_over_absent_agents_and_acts_for_a_team_of_another_size():
    five = functools.partial(Leaving, 5)
    state = small("bicnet", Leaving, normalize=True).init(KEY)
    seen, done = torch.rand(5, 2), torch.tensor([[False], [True], [False], [True], [False]])
    larger = small("bicnet", five, normalize=True)
    of_five = larger.act(state, TensorDict(walker={"observation": seen, "done": done}), KEY, False)
    of_three = small("bicnet", Leaving, normalize=True).policy(state)(
        TensorDict(walker={"observation": seen[::2]})
    )
    torch.testing.assert_close(of_five[1]["walker", "action"][::2], of_three["walker", "action"])
    assert ta.evaluate(larger, state, five, episodes=1).tolist() == [6]
    with pytest.raises(ta.InputError, match="another agent's"):
        ta.evaluate(small("iddpg", five), small("iddpg", Leaving).init(KEY), five)


@pytest.mark.parametrize(("name", "talks"), [("bicnet", True), ("iddpg", False), ("maddpg", False)])
def test_one_agents_observation_changes_anothers_action_only_in_a_bicnet(name, talks):
    agent, seen = small(name, Leaving), torch.rand(3, 2)
    policy = agent.policy(agent.init(KEY))
    before = policy(TensorDict(walker={"observation": seen}))["walker", "action"]
    seen[1] += 1
    after = policy(TensorDict(walker={"observation": seen}))["walker", "action"]
    assert (before != after).any(-1).tolist() == [talks, True, talks]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "actions", "best"),
    [
        ("dqn", Discrete(3, start=-1), 0),
        ("iddpg", Discrete(3, start=-1), 1),
        ("maddpg", MultiDiscrete([2, 2], start=[1, 0]), [1, 1]),
    ],
)
def test_discrete_actions_and_structured_observations_are_learned(name, actions, best):
    def env():
        seen = Dict(place=Discrete(3), flags=MultiBinary(2))
        return Leaving(2, actions, seen, pay=lambda action: float(np.all(action == best)))

    agent = small(name, env, lr=0.01, gamma=0)
    run = ta.train(agent, env, steps=700, warmup=500, backend="traced")
    assert ta.evaluate(agent, run.state, env).mean() == 3


class Duel(Leaving):
    """Two opponents with one name. Each does best to play 1, whatever the other does."""

    def __init__(self):
        super().__init__(2, Box(-1, 1, ()))

    def step(self, actions):
        lead, self.agents = float(actions["walker_0"] - actions["walker_1"]), []
        seen, ends = dict.fromkeys(actions, np.zeros(2)), dict.fromkeys(actions, True)
        return seen, {"walker_0": lead, "walker_1": -lead}, ends, dict.fromkeys(actions, False), {}


@pytest.mark.slow
def test_each_maddpg_actor_climbs_its_own_q():
    agent = small("maddpg", "test_teams:Duel", lr=0.01)
    run = ta.train(agent, Duel, steps=400, warmup=200, backend="traced")
    seen = TensorDict(walker={"observation": torch.rand(2, 2)})
    assert (agent.policy(run.state)(seen)["walker", "action"] > 0.9).all()


@pytest.mark.parametrize(("name", "central"), [("maddpg", True), ("iddpg", False)])
def test_only_maddpg_sees_the_other_groups(name, central):
    def apart():
        env = Leaving(2)
        env.group_map = {"first": ["walker_0"], "second": ["walker_1"]}
        return env

    agent = small(name, apart)
    run = ta.train(agent, apart, steps=8, backend="eager")
    batch, moved = stored(run), run.state.clone()
    moved["groups", "second", "params"] += 0.1  # which changes its next actions
    cases = [(run.state, batch), (moved, batch)]
    for key in (("second", "observation"), ("next", "second", "observation")):
        cases.append((run.state, batch.clone().set(key, batch[key] + 1)))
    first, *rest = (agent.update(*case, KEY)[1]["loss_value/first"] for case in cases)
    assert [bool(loss != first) for loss in rest] == [central] * 3


@pytest.mark.parametrize("name", ["bicnet", "ddpg"])
def test_absent_agents_stay_out_of_the_statistics(name):
    env = functools.partial(Leaving, observations=Box(990, 1010, (2,)))
    run = ta.train(
        small(name, env, normalize=True),
        env,
        steps=14,
        prioritized=True,
        backend="eager",
        warmup=12,
    )
    found = run.state["groups", "walker", "normalizer", "observation"]
    assert (found["mean"] - 1000).abs().max() < 10
    assert found["variance"].max() < 100


@pytest.mark.slow(but=["dqn"])
@pytest.mark.parametrize("name", ["dqn", "iddpg"])
def test_pictures_with_action_masks(name, tmp_path):
    class Masks(Leaving):
        def step(self, actions):
            assert set(actions.values()) <= {1, 2}
            return super().step(actions)

    seen = Dict(
        observation=Box(0, 255, (16, 16, 3), np.uint8), action_mask=Box(0, 1, (3,), np.int8)
    )
    seen["action_mask"].low[1:], seen["action_mask"].high[0] = 1, 0
    env = functools.partial(Masks, 2, Discrete(3), seen)
    run = ta.train(small(name, env), env, steps=16, **QUICK | {"backend": "eager"})
    assert stored(run)["walker", "observation"].dtype == torch.uint8
    assert any(weight.ndim == 4 for weight in run.state["groups", "walker", "params"].values())
    if name == "dqn":
        assert not stored(run)[10:]["action"][:, 3].any()  # of the agent that stays to the end

    ta.export(run.agent, run.state, tmp_path / "team.pt2")
    inputs = stored(run)["walker"].select("action_mask", "done", "observation")
    (found,) = torch.export.load(tmp_path / "team.pt2").module()(*by_path(inputs).values())
    scores = run.agent.policy(run.state)(stored(run).select("walker"))["walker", "action"].detach()
    allowed = inputs["action_mask"].bool()
    assert not allowed.all()
    expected = torch.where(allowed, scores, -1.0)
    torch.testing.assert_close(found, expected)

    onnxruntime = pytest.importorskip("onnxruntime")
    ta.export(run.agent, run.state, tmp_path / "team.onnx")
    named = {f"walker.{key}": value.numpy() for key, value in inputs.items()}
    (found,) = onnxruntime.InferenceSession(tmp_path / "team.onnx").run(None, named)
    torch.testing.assert_close(torch.tensor(found), expected)


def test_each_group_has_its_own_agent_or_a_fixed_policy():
    def push_left(observation):
        return torch.tensor([0.0, 1, 0, 0, 0]).expand(*observation.shape[:-1], 5)

    groups = ta.groups(TAG)
    assert {name: group.size for name, group in groups.items()} == {"adversary": 3, "agent": 1}
    prey = ta.ddpg(groups["agent"], hidden=(8,), noise="ou")
    team = ta.team(TAG, {"adversary": push_left, "agent": prey})
    run = ta.train(team, TAG, steps=50, envs=2, prioritized=True, **QUICK)
    assert (stored(run)["action"][:, :15] == torch.tensor([0, 1, 0, 0, 0] * 3)).all()
    assert run.metrics[-1]["return"] == run.metrics[-1]["return/agent"]
    assert {"return/adversary", "loss_actor/agent", "loss_value/agent"} <= set(run.metrics[-1])

    frozen = ta.team(TAG, {"adversary": push_left, "agent": (prey, run.state["groups", "agent"])})
    returns = ta.evaluate(team, run.state, TAG, episodes=2)
    assert list(returns) == ["adversary", "agent"]
    np.testing.assert_equal(ta.evaluate(frozen, frozen.init(KEY), TAG, episodes=2), returns)


def test_returns_are_the_real_environments():
    from mpe2 import simple_spread_v4

    from trl_agents._envs.batch import Seeds

    env, total = simple_spread_v4.parallel_env(continuous_actions=True), 0
    env.reset(seed=Seeds((0,), 1, "evaluate")(0, 0))
    while env.agents:
        total += sum(env.step(dict.fromkeys(env.agents, np.eye(5, dtype="f")[2]))[1].values())
    team = ta.team(env, {"agent": lambda seen: torch.eye(5)[2].expand(*seen.shape[:-1], 5)})
    assert ta.evaluate(team, team.init(KEY), env, episodes=1)[0] == pytest.approx(total / 3)


@pytest.mark.slow
def test_a_population_of_teams_resumes_exactly(cli, tmp_path):
    train = f"train maddpg {TAG} --hidden 8 --random-groups Agent --envs 2 --no-preset --warmup 10"
    often = "--batch-size 8 --backend traced --log-every 20 --eval-every 0"
    for name, more in (("whole", "--steps 60 --seeds 2"), ("parts", "--steps 34 --seeds 2")):
        assert cli(f"{train} {often} {more} --out {name}")[0] == 0
    assert cli("resume parts --steps 60")[0] == 0
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert last_checkpoint(whole).read_bytes() == last_checkpoint(parts).read_bytes()
    assert metrics_of(whole) == metrics_of(parts)
    member = json.loads(cli("eval whole --json --episodes 2")[1])["members"][1]
    assert list(member["groups"]) == ["adversary", "agent"]
    assert member["returns"] == member["groups"]["adversary"]
    assert "adversary: " in cli("eval whole --episodes 1")[1]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["traced", pytest.param("compiled", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["bicnet", pytest.param("maddpg", marks=pytest.mark.long)])
def test_a_member_of_a_population_is_its_seed_alone(name, backend):
    agent, settings = small(name, SPREAD), QUICK | {"steps": 20}
    together = ta.train(agent, SPREAD, seeds=2, **settings | {"backend": backend})
    alone = ta.train(agent, SPREAD, seed=1, **settings | {"backend": "eager"})
    assert_close(together.state[1], alone.state, atol=1e-4)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ta.ddpg(SPREAD), "several agents.* Use one of: bicnet"),
        (lambda: ta.bicnet("Pendulum-v1"), "needs a PettingZoo environment"),
        (lambda: ta.bicnet("mpe2:simple_sprd_v4"), "simple_sprd_v4"),
        (lambda: ta.bicnet(TAG, random_groups=["agnt"]), "Did you mean 'agent'"),
        (lambda: ta.mappo(TAG, random_groups=["agent", "adversary"]), "names every group"),
        (lambda: ta.team(TAG, {"agent": "random"}), "'adversary' needs an agent"),
        (lambda: ta.team(SPREAD, {"agent": "randon"}), "or 'random', not 'randon'"),
        (lambda: ta.team(SPREAD, {"agent": ta.ddpg("Pendulum-v1")}), "other spaces"),
        (
            lambda: ta.team(SPREAD, {"agent": ta.a2c(ta.groups(SPREAD)["agent"], recurrent="gru")}),
            "no recurrent",
        ),
        (lambda: ta.train(ta.team(SPREAD, {"agent": "random"}), SPREAD), "No group"),
        (lambda: ta.train(ta.team(SPREAD, {"agent": torch.sin}), SPREAD), r"shape \[1, 3, 5\]"),
        (lambda: ta.train(ta.iddpg(SPREAD), SPREAD, n_step=3), "n_step needs a single agent"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(ta.InputError, match=words):
        mistake()
