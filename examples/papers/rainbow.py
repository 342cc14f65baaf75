"""Rainbow (Hessel et al., 2018): DQN that is distributional, noisy, dueling and double, and learns
from prioritized n-step replay."""

from dataclasses import dataclass

import torch
import tyro
from gymnasium.spaces import Discrete
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import ExplorationType, exploration_type
from torchrl.modules import DistributionalQValueActor
from torchrl.objectives import DistributionalDQNLoss, HardUpdate

import trl_agents as ta


class Noisy(nn.Linear):
    """Factorised Gaussian noise on the weights, drawn anew in each call but a greedy one."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.sigma = nn.Parameter(torch.full((outputs, inputs + 1), 0.5 / inputs**0.5))

    def forward(self, x):
        if not (self.training or exploration_type() == ExplorationType.RANDOM):
            return super().forward(x)
        rows, columns = (torch.randn(size, device=x.device) for size in self.sigma.shape)
        rows, columns = (noise.sign() * noise.abs().sqrt() for noise in (rows, columns))
        weight = self.weight + self.sigma[:, 1:] * rows.outer(columns[1:])
        return nn.functional.linear(x, weight, self.bias + self.sigma[:, 0] * rows)


class DuelingAtoms(nn.Module):
    """Logits as [..., atoms, actions]."""

    def __init__(self, trunk, atoms, actions):
        super().__init__()
        self.trunk, self.shape = trunk, (atoms, 1 + actions)
        self.head = Noisy(trunk.features, atoms * (1 + actions))

    def forward(self, *observation):
        both = self.head(self.trunk(*observation)).unflatten(-1, self.shape)
        value, advantage = both[..., :1], both[..., 1:]
        return value + advantage - advantage.mean(-1, keepdim=True)


@dataclass(frozen=True)
class Settings(ta.settings.Reinforcement):
    lr: float = 1e-3
    atoms: int = 51
    values: tuple[float, float] = (-100.0, 100.0)
    target_every: int = 250


@ta.recipe(actions=[Discrete], run={"n_step": 3, "prioritized": True, "priority_alpha": 0.5})
def rainbow(env: ta.Spaces, s: Settings) -> ta.Agent:
    if env.masked:
        raise ta.InputError("TorchRL's distributional actor can't follow an action mask.")
    network = DuelingAtoms(s.make_trunk(env), s.atoms, int(env.action_space.n))
    policy = DistributionalQValueActor(
        TensorDictModule(network, env.keys, ["action_value"]),
        support=torch.linspace(*s.values, s.atoms),
        action_space="categorical",
    )
    loss = DistributionalDQNLoss(policy, gamma=s.gamma)
    return ta.compose(
        env=env,
        policy=policy,
        loss=loss,
        updater=HardUpdate(loss, value_network_update_interval=s.target_every),
        optimizer=s.make_optimizer(s.lr),
        normalize=s.normalize,
        weights="fresh",
    )


def main(env: str = "pure/CartPole-v1", steps: int = 50_000, seeds: int = 5, backend: str = "auto"):
    from comparing import report  # here, so that the recipe can be copied alone

    for name, agent in (
        ("Rainbow", rainbow(env)),
        ("DQN", ta.dqn(env, preset=False, target_every=250)),
    ):
        report(name, agent, env, steps=steps, seeds=seeds, backend=backend)


if __name__ == "__main__":
    tyro.cli(main)
