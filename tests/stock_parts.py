"""Small agents that once learnt something else than stock TorchRL would. Public names only."""

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torch.distributions import Categorical
from torchrl import objectives as o
from torchrl.data import Bounded
from torchrl.modules import (
    MLP,
    BatchRenorm1d,
    NoisyLinear,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
)

import trl_agents as ta

from helpers import transitions

DISCRETE, CONTINUOUS = "CartPole-v1", "Pendulum-v1"


def joined(env, policy, loss, *phases, **options):
    """With the modules' own weights, and with steps that equal the gradient."""
    has_targets = any(
        name.endswith("_params") and name.startswith("target") for name in loss._modules
    )
    parts = {"weights": "keep", "phases": phases or [ta.Phase(None, None, ta.optim.sgd(0.01))]}
    parts |= {"updater": o.SoftUpdate(loss, tau=0.1)} if has_targets else {}
    return ta.compose(env=env, policy=policy, loss=loss, **parts | options)


def still(**options):
    """A phase that leaves the weights alone, so that every minibatch sees the same ones."""
    return ta.Phase(None, None, ta.optim.sgd(0.0), **options)


def softmax():
    logits = Module(nn.Linear(4, 2), ["observation"], ["logits"])
    return ProbabilisticActor(
        logits, ["logits"], distribution_class=Categorical, return_log_prob=True
    )


def value():
    return Module(nn.Linear(4, 1), ["observation"], ["state_value"])


def gaussian(spec=None):
    body = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    return ProbabilisticActor(
        Module(body, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
    )


def critic(*layers):
    """The layers stand in the middle, on 8 features."""
    network = MLP(4, 8, num_cells=[])
    network.extend([*layers, nn.Tanh(), nn.Linear(8, 1)])
    return Module(network, ["observation", "action"], ["state_action_value"])


def rollout(envs=4, steps=6):
    batch = transitions(DISCRETE, envs, steps)
    return batch.set("action_log_prob", torch.full((envs, steps), -0.7))


def dqn(network=None, form="categorical", expects=None, **options):
    policy = QValueActor(network or nn.Linear(4, 2), action_space=form)
    return policy, o.DQNLoss(policy, action_space=expects or form, **options)


def noisy_dqn(**options):
    return dqn(nn.Sequential(NoisyLinear(4, 8, **options), nn.Tanh(), NoisyLinear(8, 2, **options)))


def lambda_dqn():
    policy, loss = dqn()
    loss.make_value_estimator(o.ValueEstimators.TDLambda, gamma=0.9, lmbda=0.9)
    return policy, loss


def sac_with_spec():
    spec, actor = Bounded(-2.0, 2.0, (1,)), gaussian()
    return spec, actor, o.SACLoss(actor, critic(), action_spec=spec)


def crossq(lr=0.01):
    actor, q = gaussian(), critic(BatchRenorm1d(8, momentum=0.5, warmup_steps=0))
    loss = o.CrossQLoss(actor, q, target_entropy=-1.0)
    parts = {"loss_qvalue": q, "loss_actor": actor, "loss_alpha": loss.log_alpha}
    return actor, loss, [ta.Phase(name, x, ta.optim.sgd(lr)) for name, x in parts.items()]


class Bonus(o.ClipPPOLoss):
    def forward(self, batch):
        batch = batch.clone()
        batch["next", "reward"] += 100
        return super().forward(batch)


class Returns(o.LossModule):
    """Fits a value to the sum of the rewards ahead, so it reads the last dimension as time."""

    def __init__(self):
        super().__init__()
        self.q = QValueActor(nn.Linear(4, 2), action_space="categorical")

    def forward(self, batch):
        ahead = batch["next", "reward"].flip(-2).cumsum(-2).flip(-2)
        guess = self.q(batch.copy())["action_value"]
        return TensorDict(loss=(guess - ahead).square().mean())
