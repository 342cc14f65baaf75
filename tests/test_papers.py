"""Each paper in examples/papers: against its formula or stock TorchRL, checked, and compiled."""

import copy
import re

import distillation
import meta_gradient
import muon
import numpy as np
import planning
import population_based
import pytest
import rainbow
import resets
import streaming
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torchrl.modules import QValueActor

import trl_agents as ta
from trl_agents._torch.randomness import KeyedRandomness

from helpers import (
    KEY,
    TRACED_OR_LONG,
    assert_close,
    assert_same,
    descend,
    long_but,
    trains_as_a_population,
    transitions,
)

CARTPOLE, PENDULUM = "pure/CartPole-v1", "pure/Pendulum-v1"
REPLAY, ROLLOUTS = {"warmup": 56, "batch_size": 8}, {"rollout": 4}
FEW = {"epochs": 2, "minibatches": 2}
PAPERS = {
    "rainbow": (rainbow.rainbow, CARTPOLE, {"atoms": 5}, REPLAY),
    "distillation": (distillation.ppo_rnd, distillation.Lock(), FEW, ROLLOUTS),
    "resets": (resets.sac_resets, PENDULUM, {"reset_every": 5}, REPLAY),
    "muon": (muon.ppo_muon, CARTPOLE, FEW, ROLLOUTS),
    "meta_gradient": (meta_gradient.meta_a2c, CARTPOLE, {}, ROLLOUTS),
    "planning": (planning.mpc, PENDULUM, {"plans": 4, "moves": 2, "hold": 2}, REPLAY),
    "streaming": (streaming.stream_q, CARTPOLE, {}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", TRACED_OR_LONG)
@pytest.mark.parametrize("name", long_but(PAPERS, "rainbow", "distillation"))
def test_it_passes_check_and_runs_as_a_population(name, backend):
    recipe, env, own, settings = PAPERS[name]
    trains_as_a_population(recipe(env, hidden=(8,), **own), env, backend, 2e-3, **settings)


@pytest.mark.long
@pytest.mark.parametrize(
    "paper",
    [rainbow, distillation, resets, muon, meta_gradient, population_based, planning, streaming],
)
def test_it_prints_its_result_beside_the_plain_agents(paper, capsys):
    paper.main(steps=1040, seeds=2, backend="traced")
    assert len(re.findall(r"Mean return of .*: -?\d", capsys.readouterr().out)) == 2


@pytest.mark.slow(but=["eager"])
@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_rainbow_learns_as_stock_torchrl_does(backend):
    agent = rainbow.rainbow(CARTPOLE, hidden=(8,), atoms=7, values=(-3, 3), optimizer="sgd", lr=0.1)
    state, batch = agent.init(KEY), transitions("CartPole-v1", 16)
    batch["next", "reward"][:4] = torch.tensor([[-9.0], [9.0], [0.0], [1.0]])  # at and on the atoms
    batch["next", "terminated"][:4] = True
    batch["steps_to_next_obs"] = torch.randint(1, 4, (16, 1))
    after, metrics = ta.jit(agent.update, backend)(state, batch, KEY)

    agent.write_back(state)
    loss = agent.learning.loss
    with KeyedRandomness(KEY):
        expected = loss(batch)["loss"]
    descend(torch.optim.SGD(loss.parameters(), 0.1), expected)
    torch.testing.assert_close(metrics["loss"], expected)
    torch.testing.assert_close(metrics["td_error"].sqrt(), batch["td_error"][:, 0])
    stock = {f"value_network.{n}": x for n, x in loss.value_network.named_parameters()}
    assert_close(after["params"], stock)
    assert all((after["params", name] != state["params", name]).any() for name in stock)


def test_rainbow_explores_by_its_noise_alone():
    agent = rainbow.rainbow(CARTPOLE)
    state, seen = agent.init(KEY), transitions("CartPole-v1", 4).select("observation")
    for explore in (True, False):
        first, second = (agent.act(state, seen, key, explore)[1] for key in ta.random.split(KEY, 2))
        assert torch.equal(first["action_value"], second["action_value"]) != explore


def test_the_bonus_is_the_students_error_and_the_student_learns():
    stage, batch = distillation.curiosity(4, scale=0.5, lr=0.01), transitions("CartPole-v1", 3, 5)
    hyper = {"bonus.scale": torch.tensor(0.5), "bonus.lr": torch.tensor(0.01)}
    state = TensorDict({"stages": {"bonus": stage.init(KEY)}, "hyper": hyper}, [])
    student, teacher = ta.networks.mlp(4, 32), ta.networks.mlp(4, 32)
    student.load_state_dict(state["stages", "bonus", "student"].to_dict())
    teacher.load_state_dict(state["stages", "bonus", "teacher"].to_dict())
    optimizer, seen = torch.optim.Adam(student.parameters(), 0.01), batch["next", "observation"]
    for _ in range(3):
        state, changed, _ = stage.function(state, batch.clone(), KEY)
        error = (student(seen) - teacher(seen)).square().mean(-1, keepdim=True)
        bonus = changed["next", "reward"] - batch["next", "reward"]
        torch.testing.assert_close(bonus, 0.5 * error / error.std(), rtol=1e-3, atol=1e-5)
        descend(optimizer, error.mean())
    assert_same(state["stages", "bonus", "teacher"], teacher.state_dict())


def test_each_seed_has_its_own_teacher():
    agent = distillation.ppo_rnd(CARTPOLE)
    first, second = (
        agent.init(key)["stages", "bonus", "teacher"] for key in ta.random.split(KEY, 2)
    )
    assert (first != second).all()


def test_between_resets_it_is_sac_and_a_reset_starts_over():
    settings = {"hidden": (32,), "layer_norm": True, "alpha": 0.5}
    agent, plain = (
        resets.sac_resets(PENDULUM, reset_every=2, **settings),
        ta.sac(PENDULUM, **settings),
    )
    first, batch = agent.init(KEY), transitions("Pendulum-v1", 16)
    state = agent.update(first, batch, KEY)[0]
    assert_same(state, plain.update(first, batch, KEY)[0])

    state["params"] = state["params"] + 100
    state = agent.update(state, batch, KEY)[0]
    for name, weight in state["params"].items():
        if first["params", name].unique().numel() == 1:  # the temperature, and LayerNorm's
            assert weight.numel() == 1 or torch.equal(weight, first["params", name]), name
        else:
            assert 0 < (weight - first["params", name]).abs().min() < weight.abs().max() + 1 < 2
    twins = state["params", "qvalue_network.module.head.weight"]
    assert (twins[0] != twins[1]).all()
    torch.testing.assert_close(state["targets", "target_qvalue_network.module.head.weight"], twins)
    torch.testing.assert_close(state["params", "log_alpha"].exp(), torch.tensor(0.5))
    assert (state["optimizers"] == 0).all()


def test_muon_steps_as_torchs_does():
    network = nn.ModuleDict({"trunk": nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 5))})
    weights = copy.deepcopy(dict(network.state_dict()))
    first = dict(weights)
    matrices, biases = ([x for x in network.parameters() if x.ndim == n] for n in (2, 1))
    stock = torch.optim.Muon(matrices, lr=0.02, weight_decay=0), torch.optim.Adam(biases, 1e-3)
    optimizer = muon.Muon(0.02, ta.optim.adam(1e-3))
    state, hyper = optimizer.init(weights), {n: torch.tensor(x) for n, x in optimizer.hyper.items()}
    for _ in range(4):
        gradients = {name: torch.randn_like(weight) for name, weight in weights.items()}
        weights, state = optimizer.update(weights, gradients, state, hyper)
        for name, weight in network.named_parameters():
            weight.grad = gradients[name].clone()
        for each in stock:
            each.step()
    for name, expected in network.state_dict().items():  # torch orthogonalises in bfloat16
        assert (weights[name] - expected).norm() < 0.03 * (expected - first[name]).norm()


@pytest.mark.slow
@pytest.mark.parametrize("backend", TRACED_OR_LONG)
def test_the_worst_members_become_the_best_with_another_rate(backend):
    agent, rates = ta.a2c(CARTPOLE, hidden=(8,)), [1e-4, 1e-3, 1e-2, 1e-1]
    assert "vmap" in ta.check(agent, CARTPOLE)
    seen = []

    def watched(state, scores, key):
        seen.append(
            (state.clone(), population_based.exploit_and_explore(state, scores, key), scores)
        )
        return seen[-1][1]

    settings = {"steps": 240, "eval_every": 80, "eval_episodes": 2, "backend": backend}
    run = ta.train(agent, CARTPOLE, vary={"lr": rates}, revise=watched, **settings)
    assert (run.backend, len(seen)) == (backend, 2)
    for before, after, scores in seen:
        worst, *others = scores.argsort(stable=True).tolist()
        assert_same(after[others], before[others])
        assert_same(after[worst].exclude("hyper"), before[others[-1]].exclude("hyper"))
        ratio = after["hyper", "loss.lr"][worst] / before["hyper", "loss.lr"][others[-1]]
        assert round(ratio.item(), 4) in (0.8, 1.25)


def test_the_meta_gradient_equals_a_finite_difference():
    agent = meta_gradient.meta_a2c(CARTPOLE, lr=0.01, meta_lr=0.1)
    plain, state, batch = (
        ta.a2c(CARTPOLE, preset=False),
        agent.init(KEY),
        transitions("CartPole-v1", 8, 5),
    )
    batch.update({"advantage": torch.randn(8, 5, 1), "value_target": torch.randn(8, 5, 1)})

    def loss(rate):
        return meta_gradient.held_out_loss(rate, plain, state, batch, KEY)

    log_rate = torch.tensor(0.01).log()
    expected = (loss(log_rate + 0.05) - loss(log_rate - 0.05)) / 0.1
    assert expected.abs() > 0.01
    torch.testing.assert_close(torch.func.grad(loss)(log_rate), expected, rtol=0.01, atol=0)

    after = ta.jit(agent.update, "traced")(state, batch, KEY)[0]
    torch.testing.assert_close(after["stages", "tune"], 0.01 * expected**2, rtol=0.02, atol=0)
    torch.testing.assert_close(after[meta_gradient.RATE].log(), log_rate - 0.3 * expected.sign())


@pytest.mark.slow(but=["eager"])
@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_the_planner_plays_the_start_of_the_best_plan(backend):
    agent = planning.mpc(PENDULUM, hidden=(8,), plans=6, moves=2, hold=2)
    state, seen = agent.init(KEY), 3 * transitions("Pendulum-v1", 16).select("observation")
    state["params"] = 4 * state["params"]  # so that the best plan depends on the observation
    played = ta.jit(agent.act, backend)(state, seen, KEY)[1]["action"]

    with KeyedRandomness(KEY):
        plans = (4 * torch.rand(2, 6, 1) - 2).unbind(1)
    model = agent.policy(state).module.module.model

    def imagined_return(now, plan):
        total = 0
        for action in plan[[0, 0, 1, 1]]:
            change, reward = model(torch.cat([now, action])).split([3, 1])
            now, total = now + change, total + reward.item()
        return total

    best = [max(plans, key=lambda x: imagined_return(now, x))[0] for now in seen["observation"]]
    torch.testing.assert_close(played, torch.stack(best))
    assert played.unique().numel() > 1


def test_the_model_learns_the_change_and_the_reward():
    agent, batch = planning.mpc(PENDULUM, hidden=(8,), lr=0.01), transitions("Pendulum-v1", 16)
    state, after = agent.init(KEY), batch["next"]
    model = agent.policy(state).module.module.model.requires_grad_()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    target = torch.cat([after["observation"] - batch["observation"], after["reward"]], -1)
    for _ in range(3):
        state = agent.update(state, batch, KEY)[0]
        errors = (model(torch.cat([batch["observation"], batch["action"]], -1)) - target).square()
        descend(optimizer, errors[:, :3].mean() + errors[:, 3].mean())
    assert_close(state["params"], {f"planner.model.{n}": x for n, x in model.named_parameters()})


@pytest.mark.parametrize(("envs", "rollout"), [(1, 1), (2, 12)])
def test_q_lambda_follows_its_formula(envs, rollout):
    network, steps = ta.networks.mlp(4, 2, (8,), layer_norm=True), transitions("CartPole-v1", 24)
    stock = copy.deepcopy(network)
    agent = ta.compose(
        env=CARTPOLE,
        policy=QValueActor(network, action_space="categorical"),
        phases=[streaming.q_lambda(network, {"gamma": 0.9, "decay": 0.7, "scale": 2, "kappa": 3})],
        on_policy=True,
        weights="keep",
    )
    state, update = agent.init(KEY), ta.jit(agent.update, "traced")
    for batch in steps.reshape(-1, envs, rollout):
        state = update(state, batch, KEY)[0]
    agent.write_back(state)

    trace = 0
    for count, step in enumerate(steps, 1):
        after, values = step["next"], stock(step["observation"])
        future = 0 if after["terminated"] else 0.9 * stock(after["observation"]).max()
        error = (2 * after["reward"] + future - values[step["action"]]).item()
        slope = parameters_to_vector(
            torch.autograd.grad(values[step["action"]], stock.parameters())
        )
        trace = slope + (0.9 * 0.7 * trace if step["action"] == values.argmax() else 0)
        rate = min(1, 1 / (3 * max(1, abs(error)) * trace.abs().sum()))
        moved = parameters_to_vector(stock.parameters()) + rate * error * trace
        vector_to_parameters(moved, stock.parameters())
        if after["done"] or (envs > 1 and count % rollout == 0):
            trace = 0
    assert_close(network.state_dict(), stock.state_dict())


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "env", "steps", "score"),
    [(planning.mpc, PENDULUM, 2_000, -400), (streaming.stream_q, "pure/Acrobot-v1", 100_000, -200)],
    ids=["planning", "streaming"],
)
def test_it_learns(recipe, env, steps, score):
    """Random play scores about -1,200 on Pendulum, and -500 on Acrobot."""
    run = ta.train(recipe(env), env, steps=steps, seeds=3, backend="compiled")
    assert run.backend == "compiled"
    assert np.median(ta.evaluate(run.agent, run.state, env).mean(1)) > score
