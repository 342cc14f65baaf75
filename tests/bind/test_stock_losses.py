"""Stock losses: gradients as in TorchRL, pure, compiled and vmapped."""

import re

import pytest
import torch
from tensordict.nn import NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torch.distributions import Categorical
from torchrl import objectives as o
from torchrl.data import Bounded
from torchrl.data import Categorical as CategoricalSpec
from torchrl.modules import (
    MLP,
    DiffusionActor,
    DistributionalQValueActor,
    FlowMatchingPolicy,
    OneStepPolicy,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
)

import trl_agents as ta
from trl_agents._torch.randomness import KeyedRandomness

from helpers import KEY, assert_close, assert_same, long_but, transitions

BOX, TWO = Bounded(-2.0, 2.0, (1,)), CategoricalSpec(2)
DISCRETE, CONTINUOUS = "CartPole-v1", "Pendulum-v1"


def net(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[8])


def actor():
    return Module(nn.Sequential(net(3, 1), nn.Tanh()), ["observation"], ["action"])


def gaussian():
    module = Module(
        nn.Sequential(net(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    bounds = {"low": -2.0, "high": 2.0}
    return ProbabilisticActor(
        module,
        ["loc", "scale"],
        spec=BOX,
        distribution_class=TanhNormal,
        distribution_kwargs=bounds,
    )


def softmax():
    module = Module(net(4, 2), ["observation"], ["logits"])
    return ProbabilisticActor(
        module, ["logits"], distribution_class=Categorical, return_log_prob=True
    )


def discriminator():
    return Module(net(4, 1).append(nn.Sigmoid()), ["observation", "action"], ["d_logits"])


def q(quantiles=1):
    return Module(net(4, quantiles), ["observation", "action"], ["state_action_value"])


def v(inputs):
    return Module(net(inputs, 1), ["observation"], ["state_value"])


def distributional():
    return DistributionalQValueActor(net(4, (5, 2)), torch.linspace(-2, 2, 5), spec=TWO)


LOSSES = {
    "DQNLoss": (
        DISCRETE,
        lambda: QValueActor(net(4, 2), spec=TWO),
        lambda p: o.DQNLoss(p, action_space=TWO),
    ),
    "DistributionalDQNLoss": (
        DISCRETE,
        distributional,
        lambda p: o.DistributionalDQNLoss(p, gamma=0.9),
    ),
    "DDPGLoss": (CONTINUOUS, actor, lambda p: o.DDPGLoss(p, q())),
    "TD3Loss": (CONTINUOUS, actor, lambda p: o.TD3Loss(p, q(), action_spec=BOX)),
    "TD3BCLoss": (CONTINUOUS, actor, lambda p: o.TD3BCLoss(p, q(), action_spec=BOX)),
    "SACLoss": (CONTINUOUS, gaussian, lambda p: o.SACLoss(p, q())),
    "DiscreteSACLoss": (
        DISCRETE,
        softmax,
        lambda p: o.DiscreteSACLoss(
            p,
            Module(net(4, 2), ["observation"], ["action_value"]),
            action_space="categorical",
            num_actions=2,
        ),
    ),
    "A2CLoss": (DISCRETE, softmax, lambda p: o.A2CLoss(p, v(4))),
    "ClipPPOLoss": (DISCRETE, softmax, lambda p: o.ClipPPOLoss(p, v(4))),
    "ReinforceLoss": (DISCRETE, softmax, lambda p: o.ReinforceLoss(p, v(4))),
    "IQLLoss": (CONTINUOUS, gaussian, lambda p: o.IQLLoss(p, q(), v(3))),
    "CQLLoss": (CONTINUOUS, gaussian, lambda p: o.CQLLoss(p, q(), action_spec=BOX, num_random=2)),
    "PPOLoss": (DISCRETE, softmax, lambda p: o.PPOLoss(p, v(4))),
    "KLPENPPOLoss": (DISCRETE, softmax, lambda p: o.KLPENPPOLoss(p, v(4))),
    "REDQLoss": (CONTINUOUS, gaussian, lambda p: o.REDQLoss(p, q(), num_qvalue_nets=3)),
    "CrossQLoss": (CONTINUOUS, gaussian, lambda p: o.CrossQLoss(p, q())),
    "TQCLoss": (CONTINUOUS, gaussian, lambda p: o.TQCLoss(p, q(5), num_qvalue_nets=2)),
    "DiscreteIQLLoss": (
        DISCRETE,
        softmax,
        lambda p: o.DiscreteIQLLoss(
            p,
            Module(net(4, 2), ["observation"], ["state_action_value"]),
            v(4),
            action_space="categorical",
        ),
    ),
    "DiscreteCQLLoss": (
        DISCRETE,
        lambda: QValueActor(net(4, 2), spec=TWO),
        lambda p: o.DiscreteCQLLoss(p, action_space=TWO),
    ),
    "BCLoss": (CONTINUOUS, gaussian, o.BCLoss),
    "DiffusionBCLoss": (
        CONTINUOUS,
        lambda: DiffusionActor(1, score_network=net(5, 1), num_steps=3),
        o.DiffusionBCLoss,
    ),
    "FQLLoss": (
        CONTINUOUS,
        lambda: OneStepPolicy(net(4, 1), 1),
        lambda p: o.FQLLoss(FlowMatchingPolicy(net(5, 1), 1, num_steps=2), p, q()),
    ),
    # These two train no policy that plays, so their network stands for one, and they take data.
    "GAILLoss": (None, discriminator, lambda p: o.GAILLoss(p, use_grad_penalty=True)),
    "RNDLoss": (
        None,
        lambda: Module(net(3, 2), ["observation"], ["features"]),
        lambda p: o.RNDLoss(p.module, net(3, 2), update_fraction=0.5),
    ),
}


@pytest.fixture(params=LOSSES)
def case(request):
    env, make_policy, make_loss = LOSSES[request.param]
    policy = make_policy()
    loss = make_loss(policy)
    has_targets = any(re.fullmatch("target_.*_params", name) for name, _ in loss.named_children())
    agent = ta.compose(
        env=env,
        policy=policy,
        loss=loss,
        updater=o.SoftUpdate(loss, tau=0.1) if has_targets else None,
        optimizer=ta.optim.sgd(1.0),  # so that a step is the gradient
        weights="fresh",
        redraw=[loss.target_network] if isinstance(loss, o.RNDLoss) else [],
    )
    batch = transitions(env or CONTINUOUS, *((4, 4) if agent.learning.on_policy else (16,)))
    if isinstance(loss, o.PPOLoss):
        batch.update({"action_log_prob": torch.full((4, 4), -0.7), "logits": torch.zeros(4, 4, 2)})
    if isinstance(loss, o.GAILLoss):
        batch.update({f"collector_{name}": batch[name] + 0.5 for name in ("observation", "action")})
    return agent, loss, batch


def test_gradients_match_stock_given_the_same_noise(case):
    agent, loss, batch = case
    state = agent.init(KEY)
    state["params"] = state["params"].apply(
        lambda x: x + 0.1 * torch.randn_like(x)
    )  # unlike targets
    after, _ = agent.update(state, batch, KEY)
    agent.write_back(state)
    with KeyedRandomness(KEY):
        outputs = loss(batch.clone())
    sum(value.mean() for name, value in outputs.items() if name.startswith("loss")).backward()
    originals = agent.learning.inventory.originals
    assert len(state["params"].keys()) == sum(x.requires_grad for x in loss.parameters())
    for name, before in state["params"].items():
        assert originals[name].grad.any(), name
        torch.testing.assert_close(
            before - after["params", name], originals[name].grad, atol=1e-5, rtol=1e-4
        )


def is_untraceable(agent, loss, batch):
    """This one loss branches on its KL divergence, so it has only the eager backend."""
    if not isinstance(loss, o.KLPENPPOLoss):
        return False
    with pytest.raises(ta.InputError, match=r"kl.mean\(\).* can't be traced"):
        ta.jit(agent.update, "traced")(agent.init(KEY), batch, KEY)
    return True


@pytest.mark.slow(but=["RNDLoss"])
def test_is_pure_and_vmaps(case):
    agent, _, batch = case
    keys = ta.random.split(KEY)
    states = torch.vmap(agent.init)(keys)
    copies, generator = (states.clone(), batch.clone()), torch.get_rng_state()
    alone = [agent.update(states[k], batch, keys[k])[0] for k in (0, 1, 0)]
    if not is_untraceable(*case):
        together, _ = torch.vmap(agent.update, (0, None, 0))(states, batch, keys)
        assert_close(together, torch.stack(alone[:2]))
    assert torch.equal(generator, torch.get_rng_state())
    for pair in ((alone[0], alone[2]), (states, copies[0]), (batch, copies[1])):
        assert_same(*pair)


class Guarded(nn.Module):
    """It does what the lines of `DistributionalDQNLoss` do, which a trace treats in its own way."""

    def forward(self, x):
        return torch.where(torch.isfinite(x), x, 0.0)


def test_a_distributional_network_is_traced_as_it_is_written():
    network = nn.Sequential(Guarded(), net(4, (5, 2)))
    policy = DistributionalQValueActor(
        network, torch.linspace(-2, 2, 5), in_keys=["observation"], spec=TWO
    )
    loss = o.DistributionalDQNLoss(policy, gamma=0.9)
    updater, optimizer = o.SoftUpdate(loss, tau=0.1), ta.optim.sgd(1.0)
    agent = ta.compose(
        env=DISCRETE,
        policy=policy,
        loss=loss,
        updater=updater,
        optimizer=optimizer,
        weights="fresh",
    )
    state, batch = agent.init(KEY), transitions(DISCRETE, 16)
    batch["observation"][0, 0] = torch.inf
    traced = ta.jit(agent.update, "traced")(state, batch, KEY)
    assert_close(traced[0], agent.update(state, batch, KEY)[0])


ALWAYS_COMPILED = ("DQNLoss", "SACLoss", "ClipPPOLoss", "KLPENPPOLoss")


@pytest.mark.slow(but=["KLPENPPOLoss"])
@pytest.mark.parametrize("case", long_but(LOSSES, *ALWAYS_COMPILED), indirect=True)
def test_compiles(case):
    agent, _, batch = case
    if is_untraceable(*case):
        run = ta.train(agent, DISCRETE, steps=16, envs=2, rollout=2, seeds=2, backend="eager")
        assert run.state["counters", "updates"].tolist() == [4, 4]
        return
    state = agent.init(KEY)
    for pair in zip(
        ta.jit(agent.update, "compiled")(state, batch, KEY),
        agent.update(state, batch, KEY),
        strict=True,
    ):
        assert_close(*pair)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Skipped the check of (backends|vmap).*kl.mean")
def test_passes_check_and_trains(case):
    agent, _, batch = case
    env = next(x[0] for name, x in LOSSES.items() if name == agent.traits.name) or batch
    assert "gradients" in ta.check(agent, env)
    settings = {"envs": 1, "rollout": 3} if agent.learning.on_policy else {"batch_size": 4}
    settings |= {"warmup": 4} if agent.traits.experience.noun == "replay" else {}
    run = ta.train(agent, env, steps=6, backend="eager", **settings)
    assert run.state["counters", "updates"] >= 2
