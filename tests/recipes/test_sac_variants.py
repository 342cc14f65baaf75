"""SAC with Discrete actions, SAC and TD3 with memory, and what a run does with them and XQC."""

import copy
import math

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from torchrl.modules import set_recurrent_mode

import trl_agents as ta
from trl_agents._bind.torchrl_patches import branch_free
from trl_agents._torch.randomness import KeyedRandomness

from helpers import (
    KEY,
    TRACED_OR_LONG,
    assert_same,
    long_but,
    quick,
    small,
    stored,
    trains_as_a_population,
    transitions,
)


@pytest.mark.parametrize("masked", [False, True])
def test_discrete_sac_sums_over_the_allowed_actions(masked):
    seen = Box(-9, 9, (6,))
    seen = Dict(observation=seen, action_mask=MultiBinary(3)) if masked else seen
    settings = {"gamma": 0.9, "alpha": 0.5, "entropy_share": 0.4, "lr": 0}
    agent = small("sac", ta.Spaces(seen, Discrete(3)), **settings)
    state, batch = agent.init(KEY), transitions("Acrobot-v1", 12)
    now, later = (ta.random.uniform(KEY, (2, 12, 3)) > 0.6 * masked).unbind()
    now[torch.arange(12), batch["action"]] = True
    ended = batch["next", "terminated"][:, 0]
    later[:, 0], later[ended] = True, False  # a final observation may allow nothing
    batch.update({"action_mask": now, "next": {"action_mask": later}} if masked else {})
    metrics = agent.update(state, batch, KEY)[1]

    def outputs(prefix, x, member=...):
        numbers = {name: y for name, y in state["params"].items() if name.startswith(prefix)}
        pairs = [(name[:-6] + "bias", y) for name, y in numbers.items() if name.endswith("weight")]
        for bias, weight in sorted(pairs, key=lambda pair: ("head" in pair[0], pair[0])):
            x = x @ weight[member].T + numbers[bias][member]
            x = x if "head" in bias else x.relu()
        return x

    def soft(x, allowed):
        p = outputs("actor", x).masked_fill(~allowed, -math.inf).softmax(-1)
        q = torch.stack([outputs("qvalue", x, k) for k in range(2)])
        entropy = torch.special.entr(p).sum(-1)
        return (p * q.amin(0)).sum(-1) + 0.5 * entropy, entropy, q

    value, entropy, q = soft(batch["observation"], now)
    ahead = torch.where(ended, 0, soft(batch["next", "observation"], later)[0])
    errors = q[:, torch.arange(12), batch["action"]] - batch["next", "reward"][:, 0] - 0.9 * ahead
    expected = {
        "loss_qvalue": errors.square().mean(1).sum(),
        "loss_actor": -value.mean(),
        "loss_alpha": math.log(0.5) * (entropy - 0.4 * now.sum(-1).log()).mean(),
    }
    assert ended.any()
    torch.testing.assert_close(metrics.select(*expected).to_dict(), expected)
    assert all(x.isfinite().all() for x in metrics.values())


@pytest.mark.slow(but=["td3-gru"])
@pytest.mark.parametrize(("name", "kind"), [("sac", "gru"), ("td3", "gru"), ("sac", "lstm")])
def test_with_memory_the_critics_learn_as_in_stock_torchrl(name, kind):
    settings = {"hidden": (8,), "recurrent_size": 6, "optimizer": "sgd", "critic_lr": 1.0}
    agent = small(name, recurrent=kind, **settings)
    state, batch = agent.init(KEY), transitions("Pendulum-v1", 3, 5)
    done = batch["next", "done"]
    batch["is_init"] = torch.cat([torch.ones_like(done[:, :1]), done[:, :-1]], 1)
    batch["next", "is_init"] = batch["is_init"]
    for key in ("recurrent_state", "recurrent_cell")[: 1 + (kind == "lstm")]:
        batch[key] = batch["next", key] = torch.zeros(3, 5, 1, 6)
    agent.write_back(state)
    stock = copy.deepcopy(agent.learning.loss)
    stock.deactivate_vmap = True  # torch's own GRU has no rule for it
    stock._make_vmap()
    with KeyedRandomness(KEY), branch_free(), set_recurrent_mode(True):
        expected = stock(batch.clone())["loss_qvalue"]
    expected.backward()

    after, metrics = agent.update(state, batch, KEY)
    torch.testing.assert_close(metrics["loss_qvalue"], expected)
    weights = stock.qvalue_network_params.flatten_keys()
    assert any(kind in key for key in weights.to_dict())
    for key, weight in ((k, x) for k, x in weights.items() if x.requires_grad):
        step = state["params", f"qvalue_network.{key}"] - after["params", f"qvalue_network.{key}"]
        torch.testing.assert_close(step, weight.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["a2c", "sac"])
def test_a_mask_that_allows_nothing_in_mid_episode_ends_the_run(name):
    class Stuck(ta.Env):
        observation_space = Dict(observation=Box(0, 1, (2,)), action_mask=MultiBinary(3))
        action_space = Discrete(3)

        def reset(self, key):
            return key, {"observation": torch.zeros(2), "action_mask": torch.zeros(3)}

        def step(self, state, action, key):
            return *self.reset(key), 1.0, False

    with pytest.raises(ta.RunError, match="NaN or infinite"):
        ta.train(small(name, Stuck()), Stuck(), steps=16, backend="eager", **quick(name))


MEMORY, SEQUENCES = {"recurrent": "gru", "recurrent_size": 4}, {"sequence_length": 3, "burn_in": 1}
VARIANTS = {
    "discrete": ("sac", "pure/CartPole-v1", {}, {}),
    "sac-gru": ("sac", "pure/Pendulum-v1", MEMORY, SEQUENCES),
    "td3-gru": ("td3", "pure/Pendulum-v1", MEMORY, SEQUENCES),
    "xqc": ("xqc", "pure/Pendulum-v1", {"actor_hidden": (8,), "atoms": 11}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", VARIANTS)
def test_it_resumes_exactly_and_exports(case, tmp_path):
    name, env, own, settings = VARIANTS[case]
    agent, settings = small(name, env, hidden=(8,), **own), settings | quick(name)
    whole = ta.train(agent, env, steps=18, backend="eager", **settings)
    ta.train(agent, env, steps=14, backend="eager", out=tmp_path / "run", **settings)
    assert_same(ta.resume(tmp_path / "run", steps=18).state, whole.state)

    ta.export(agent, whole.state, tmp_path / "policy.pt2")
    seen, policy = stored(whole).select("observation"), torch.export.load(tmp_path / "policy.pt2")
    expected = agent.act(whole.state, seen, KEY, explore=False)[1]["action"]
    blank = [torch.zeros(18, 1, 4)] * (own is MEMORY)
    found = policy.module()(seen["observation"], *blank)
    torch.testing.assert_close(found[0] if blank else found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", TRACED_OR_LONG)
@pytest.mark.parametrize("case", long_but(VARIANTS, "xqc"))
def test_it_passes_check_and_runs_as_a_population(case, backend):
    name, env, own, settings = VARIANTS[case]
    agent = small(name, env, hidden=(8,), optimizer="sgd", **own)
    trains_as_a_population(agent, env, backend, 1e-4, warmup=58, batch_size=8, **settings)
