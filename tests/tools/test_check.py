import pytest
import torch
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, QValueActor
from torchrl.objectives import A2CLoss, DDPGLoss, DQNLoss, HardUpdate, SoftUpdate

import trl_agents as ta

from helpers import TASKS, small

ENV = "CartPole-v1"


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_shipped_agents_pass(name):
    passed = ta.check(small(name), TASKS[name])
    assert passed == ["purity", "backends", "vmap", "gradients", "targets", "actions"]


def dqn(network, updater=lambda loss: SoftUpdate(loss, tau=0.1)):
    q = QValueActor(network, action_space="categorical")
    loss = DQNLoss(q, action_space="categorical")
    return ta.compose(
        env=ENV,
        policy=q,
        loss=loss,
        updater=updater(loss),
        optimizer=ta.optim.adam(),
        weights="fresh",
    )


@pytest.mark.slow
def test_a_detached_value_head():
    class Detached(nn.Linear):
        def forward(self, x):
            return super().forward(x).detach()

    trunk = nn.Linear(4, 8)
    logits = Module(nn.Sequential(trunk, nn.Linear(8, 2)), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical
    )
    critic = Module(nn.Sequential(trunk, Detached(8, 1)), ["observation"], ["state_value"])
    agent = ta.compose(
        env=ENV,
        policy=actor,
        loss=A2CLoss(actor, critic),
        optimizer=ta.optim.adam(),
        weights="fresh",
    )
    with pytest.raises(ta.InputError, match=r"no gradient reaches 'critic_network.module.1.bias'"):
        ta.check(agent, ENV)


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize(
    "updater",
    [
        lambda loss: None,
        lambda loss: SoftUpdate(loss, tau=0.0),
        lambda loss: HardUpdate(loss, value_network_update_interval=10**9),
    ],
)
def test_a_target_that_never_moves(updater):
    with pytest.raises(ta.InputError, match=r"targets: .*never move"):
        ta.check(dqn(nn.Linear(4, 2), updater), ENV)


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.memory = torch.zeros(4)

    def forward(self, x):
        self.memory = self.memory + x.detach().mean(0)
        return super().forward(x + self.memory)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def test_a_module_that_keeps_hidden_state():
    with pytest.raises(ta.InputError, match=r"Remembering\.memory' is hidden state"):
        ta.check(dqn(Remembering()), ENV)


def test_a_python_value_that_tracing_would_freeze():
    with pytest.raises(ta.InputError, match=r"purity: 'Counting\.calls' is hidden state"):
        ta.check(dqn(Counting(4, 2)), ENV)


def test_unbounded_actions_and_an_untrained_network():
    actor = Module(nn.Linear(3, 1), ["observation"], ["action"])
    critic = Module(MLP(4, 1, num_cells=[8]), ["observation", "action"], ["state_action_value"])
    loss = DDPGLoss(actor, critic)
    agent = ta.compose(
        env="Pendulum-v1",
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=0.1),
        phases=[ta.Phase("loss_value", critic, ta.optim.adam())],
        weights="fresh",
    )
    with pytest.raises(ta.InputError, match=r"(?s)no phase trains 'actor.*policy can leave Box"):
        ta.check(agent, "Pendulum-v1")
