"""Planning in a learned model (Nagabandi et al., 2018): `act` imagines random plans, and plays the
first action of the best. The policy is the planner, and the only loss is the model's error."""

from dataclasses import dataclass

import torch
import tyro
from gymnasium.spaces import Box
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import LossModule

import trl_agents as ta


class Planner(nn.Module):
    def __init__(self, env, s):
        super().__init__()
        (size,), (actions,) = env.observation_space.shape, env.action_space.shape
        self.model = ta.networks.mlp(size + actions, size + 1, s.hidden, "silu")
        self.bounds = ta.networks.Bounds(env)
        self.shape, self.hold = (s.moves, s.plans, actions), s.hold

    def imagine(self, seen, action):
        """The next observation, and the reward."""
        guess = self.model(torch.cat([seen, action], -1))
        return seen + guess[..., :-1], guess[..., -1:]

    def forward(self, seen):
        plans = self.bounds(2 * torch.rand(self.shape, device=seen.device) - 1)  # from act's key
        plans = plans.repeat_interleave(self.hold, 0)

        def step(now, actions):
            return self.imagine(now, actions.expand(*now.shape[:-1], -1))

        start = seen.unsqueeze(-2).expand(*seen.shape[:-1], plans.shape[1], -1)
        _, rewards = ta.scan(step, start, plans)
        return plans[0][rewards.sum((0, -1)).argmax(-1)]


class ModelLoss(LossModule):
    def __init__(self, planner):
        super().__init__()
        self.planner = planner

    def forward(self, batch):
        after, reward = self.planner.imagine(batch["observation"], batch["action"])
        return TensorDict(
            loss_observation=(after - batch["next", "observation"]).square().mean(),
            loss_reward=(reward - batch["next", "reward"]).square().mean(),
        )


@dataclass(frozen=True)
class Settings:
    hidden: tuple[int, ...] = ta.setting((32, 32), "The model's hidden layers.")
    lr: float = ta.setting(3e-3, "The model's learning rate.", low=0, vary=True)
    plans: int = ta.setting(64, "Plans to compare at each step.", low=1)
    moves: int = ta.setting(5, "Actions in a plan.", low=1)
    hold: int = ta.setting(3, "Steps for which a plan holds each action.", low=1)


@ta.recipe(actions=[Box], run={"warmup": 200, "batch_size": 64, "updates": 4})
def mpc(env: ta.Spaces, s: Settings) -> ta.Agent:
    if env.keys != ["observation"] or len(env.observation_space.shape or ()) != 1:
        raise ta.InputError("The model reads one vector. Wrap this in FlattenObservation.")
    planner = Planner(env, s)
    return ta.compose(
        env=env,
        policy=TensorDictModule(planner, ["observation"], ["action"]),
        loss=ModelLoss(planner),
        optimizer=ta.optim.adam(s.lr),
        weights="fresh",
    )


def main(env: str = "pure/Pendulum-v1", steps: int = 2_000, seeds: int = 5, backend: str = "auto"):
    from comparing import report  # here, so that the recipe can be copied alone

    for name, agent in (("planning", mpc(env)), ("SAC", ta.sac(env))):
        report(name, agent, env, steps=steps, seeds=seeds, backend=backend)


if __name__ == "__main__":
    tyro.cli(main)
