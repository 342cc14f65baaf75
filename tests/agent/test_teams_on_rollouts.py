"""MAPPO, IPPO, QMIX and shared on-policy agents, against their formulas."""

import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from test_teams import Leaving
from torchrl.envs.utils import ExplorationType, set_exploration_type

import trl_agents as ta
from trl_agents._envs.source import observe_state, source_of
from trl_agents._tools.check.examples import _played

from helpers import KEY, assert_same

QUICK = {"envs": 2, "backend": "eager", "eval_every": 0}
ONCE = {"epochs": 1, "minibatches": 1}


class Masked(Leaving):
    """Pays for action 1, and fails on a forbidden one."""

    def __init__(self):
        seen = Dict(observation=Box(0, 1, (2,)), action_mask=MultiBinary(3))
        super().__init__(3, Discrete(3, start=-1), seen, pay=lambda action: float(action == 1))

    def reset(self, seed=None, options=None):
        return self._noted(*super().reset(seed, options))

    def step(self, actions):
        assert all(self.seen[name]["action_mask"][x + 1] for name, x in actions.items())
        return self._noted(*super().step(actions))

    def _noted(self, seen, *rest):
        for name, x in seen.items():
            x["action_mask"][1:] = 1
            x["action_mask"] *= not (rest[1:] and rest[1][name])  # none once it has terminated
        self.seen = seen
        return seen, *rest


class Timed(Leaving):
    state_space = Box(0, 9, (1,))

    def state(self):
        return np.array([self.time], np.float32)


ENVS = {"box": functools.partial(Leaving, pay=lambda x: x[0]), "masked": Masked, "state": Timed}


def team_of(name, env, **settings):
    recipe, settings = getattr(ta, name), {"hidden": (8,), "preset": False} | settings
    if recipe.for_groups:
        return recipe(env, **settings)
    return ta.team(env, {"walker": recipe(ta.groups(env)["walker"], **settings)})


def played(team, env):
    """A state, a batch, and the group's loss with that state's weights."""
    observe_state(source := source_of(env), team.traits.global_state)
    state, batch = _played(team, source)
    team.write_back(state)
    return state, batch, team.shares(state, batch, KEY)["walker"][0].learning.loss


def whole_state(data, visible):
    if "global_state" in data:
        return data["global_state"]
    return (data["walker", "observation"] * visible).flatten(-2)


def presence(batch):
    now, after = ~batch["walker", "done"].bool(), batch["next", "walker"]
    return now, now & ~after["terminated"].bool()


@pytest.mark.slow(but=["mappo-masked"])
@pytest.mark.parametrize("kind", ENVS)
@pytest.mark.parametrize("name", ["mappo", "ippo", "ppo"])
def test_each_agent_has_its_own_advantages_while_it_is_present(name, kind):
    team = team_of(name, ENVS[kind], gamma=0.9, gae_lambda=0.7, value_coeff=1, **ONCE)
    state, batch, loss = played(team, ENVS[kind])
    shift = 0.1 * ta.random.uniform(KEY, batch["walker", "action_log_prob"].shape)
    batch["walker", "action_log_prob"] -= shift
    metrics = team.update(state, batch, KEY)[1]

    network, after = loss.critic_network.module, batch["next", "walker"]
    present, later = presence(batch)

    def value(data, visible):
        state = whole_state(data, visible)[..., None, :].expand(-1, -1, 3, -1)
        return network(data["walker", "observation"], *[state] * (name == "mappo")).detach()

    ahead = 0.9 * value(batch["next"], later) * (1 - after["terminated"])
    errors = after["reward"] + ahead - value(batch, present)
    advantages, carried = torch.zeros_like(errors), 0
    for t in reversed(range(batch.shape[1])):
        advantages[:, t] = carried = errors[:, t] + 0.63 * (1 - after["done"][:, t]) * carried
    pools = [present] if name == "ppo" else [present & x[:, None] for x in torch.eye(3).bool()]
    gains = [
        (advantages[x] - advantages[x].mean()) / advantages[x].std() * shift[..., None][x].exp()
        for x in pools
    ]
    assert not present.all()
    assert metrics["grad_norm/loss"].isfinite()
    assert ("global_state" in batch) == ((name, kind) == ("mappo", "state"))
    torch.testing.assert_close(metrics["loss_critic"], advantages[present].square().mean())
    torch.testing.assert_close(metrics["loss_objective"], -torch.cat(gains).mean())


def test_qmix_mixes_the_present_agents_best_allowed_values():
    team = team_of("qmix", Masked, gamma=0.9)
    state, batch, loss = played(team, Masked)
    metrics = team.update(state, batch, KEY)[1]

    present, later = presence(batch)
    network, mixer = loss.local_value_network.module[0].module, loss.mixer_network.module
    now, after = batch["walker"], batch["next", "walker"]
    played_as = batch["action"].unflatten(-1, (3, 3)).argmax(-1, keepdim=True)
    chosen = network(now["observation"]).gather(-1, played_as) * present
    best = network(after["observation"]).where(after["action_mask"].bool(), -1e9).amax(-1, True)
    ahead = mixer.mix(best * later, whole_state(batch["next"], later)) * later.any(-2)
    errors = mixer.mix(chosen, whole_state(batch, present)) - after["reward"].mean(-2) - 0.9 * ahead
    torch.testing.assert_close(metrics["loss"], errors.square().mean())
    torch.testing.assert_close(metrics["td_error"], errors.square()[:, 0])


def test_qmix_learns_nothing_where_its_group_is_absent_and_takes_any_batch():
    team = team_of("qmix", Masked)
    state, batch, _ = played(team, Masked)
    for rows in (batch[:1], batch.reshape(4, -1).transpose(0, 1)):
        assert team.update(state, rows, KEY)[1]["loss"] > 0
    batch["walker", "done"] = torch.ones_like(batch["walker", "done"])
    assert team.update(state, batch, KEY)[1]["grad_norm/loss"] == 0


@pytest.mark.parametrize("name", ["ippo", "ppo"])
def test_a_policy_gives_a_collector_all_that_an_update_needs(name):
    team = team_of(name, Leaving, **ONCE)
    state, batch, _ = played(team, Leaving)
    batch = batch.exclude("action", *team.traits.stored)
    with set_exploration_type(ExplorationType.RANDOM), torch.no_grad():
        batch = team.policy(state)(batch)
    assert team.update(state, batch, KEY)[1]["max_ratio"] == pytest.approx(1, abs=1e-5)
    assert team.traits.run_defaults["rollout"] == 64


CASES = {"mappo": "state", "ippo": "masked", "qmix": "masked", "a2c": "box", "pqn": "masked"}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_resumes_exactly_exports_and_passes_check(name, tmp_path):
    env, brief = ENVS[CASES[name]], {} if name in ("qmix", "a2c") else ONCE
    team, replay = team_of(name, env, normalize=True, **brief), {"warmup": 8, "prioritized": True}
    given = QUICK | (replay if name == "qmix" else {"rollout": 4})
    whole = ta.train(team, env, steps=24, **given)
    ta.train(team, env, steps=10, out=tmp_path / "run", **given)
    assert_same(ta.resume(tmp_path / "run", agent=team, env=env, steps=24).state, whole.state)
    assert {"vmap", "gradients", "backends"} <= {*ta.check(team, env)}

    ta.export(team, whole.state, tmp_path / "team.pt2")
    batch = played(team, env)[1].reshape(-1)
    inputs = [batch["walker"].get(x, None) for x in ("action_mask", "done", "observation")]
    policy = torch.export.load(tmp_path / "team.pt2").module()
    (found,) = policy(*(x for x in inputs if x is not None))
    expected = team.act(whole.state, batch, KEY, explore=False)[1]["walker", "action"]
    present = ~inputs[1].bool()[..., 0]
    found = found.clamp(min=0) if env is Masked else found  # a forbidden action scores -1
    torch.testing.assert_close(found[present], expected[present])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mappo", pytest.param("qmix", marks=pytest.mark.long)])
def test_a_compiled_population_learns(name):
    given = {"rollout": 12} if name == "mappo" else {"warmup": 200, "batch_size": 32}
    team = team_of(name, Masked, lr=0.01, gamma=0)
    run = ta.train(team, Masked, steps=1_500, seeds=2, envs=2, backend="compiled", **given)
    assert (ta.evaluate(team, run.state, Masked) == 4).all()


def test_what_cannot_work_is_refused():
    with pytest.raises(ta.InputError, match="qmix can't act in Box"):
        team_of("qmix", Leaving)
    with pytest.raises(ta.InputError, match=r"global state of 1 numbers, and this .* has none"):
        ta.train(team_of("mappo", Timed), Leaving)
    groups = ta.groups(env := "pure/simple_tag_v4")
    with pytest.raises(ta.InputError, match="all from replay, or all from rollouts"):
        ta.team(env, {"adversary": ta.mappo(groups["adversary"]), "agent": ta.sac(groups["agent"])})
