import functools
from dataclasses import dataclass
from typing import Literal

from gymnasium.spaces import Discrete
from torch import nn
from torchrl.objectives import HardUpdate, SoftUpdate

import trl_agents as ta

fraction = functools.partial(ta.setting, low=0, high=1, vary=True)


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.Remembering):
    lr: float = ta.setting(1e-3, "The learning rate.", low=0, vary=True)
    double: bool = ta.setting(True, "Choose the next action with the online network.")
    dueling: bool = ta.setting(False, "Use separate value and advantage heads.")
    init: Literal["default", "orthogonal"] = ta.setting(
        "default", "Torch's weights, or orthogonal ones with linear layers times 0.01."
    )
    loss: Literal["l2", "smooth_l1", "l1"] = ta.setting(
        "l2", "The distance between Q and its target."
    )
    target_every: int = ta.setting(100, "Updates between target copies.", low=1, vary=True)
    tau: float = fraction(0.0, "Move the target by this share at each update (0: hard copies).")
    epsilon_start: float = fraction(1.0, "The first chance of a random action.")
    epsilon_end: float = fraction(0.05, "The last chance of a random action.")
    epsilon_steps: int = ta.setting(10_000, "How long epsilon takes to fall.", low=1, vary=True)
    epsilon_per: Literal["step", "update"] = ta.setting("step", "What epsilon_steps counts.")


@ta.recipe(actions=[Discrete], learns_from="replay")
def dqn(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Deep Q-learning (plain, double or dueling) on TorchRL's `DQNLoss`."""
    policy = ta.networks.q_actor(env, s.make_body(env), s.dueling)
    loss = ta.losses.dqn_loss(policy, gamma=s.gamma, double=s.double, distance=s.loss)
    if s.tau:
        updater = SoftUpdate(loss, tau=s.tau)
    else:
        updater = HardUpdate(loss, value_network_update_interval=s.target_every)
    epsilon = ta.schedules.linear(s.epsilon_start, s.epsilon_end, s.epsilon_steps, s.epsilon_per)
    return ta.compose(
        env=env,
        policy=policy,
        loss=loss,
        updater=updater,
        optimizer=s.make_optimizer(s.lr),
        explore=ta.explore.epsilon_greedy(epsilon),
        normalize=s.normalize,
        weights=small_orthogonal if s.init == "orthogonal" else "fresh",
    )


def small_orthogonal(module: nn.Module) -> None:
    ta.networks.orthogonal(module, gain=0.01 if isinstance(module, nn.Linear) else 1.0)
