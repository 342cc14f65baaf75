"""Dataclasses of the settings that recipes share, and the parts that those settings choose.

A recipe's own settings may extend one. A field that is given only a new default keeps its help
and its limits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tensordict.nn import TensorDictModuleBase
from torch import nn

from trl_agents import explore, networks, optim, schedules
from trl_agents._envs.spaces import Spaces
from trl_agents._settings.fields import Word, setting
from trl_agents._settings.limits import WIDTH
from trl_agents._settings.reading import read_so_far

__all__ = [
    "ActorCritic",
    "Common",
    "Grouped",
    "NoisyActor",
    "PolicyGradient",
    "Reinforcement",
    "Remembering",
    "Team",
]


def _fraction(default: float, help: str) -> float:
    return setting(default, help, low=0, high=1, vary=True)


def _amount(default: float, help: str, shorthand: str | None = None) -> float:
    return setting(default, help, low=0, vary=True, shorthand=shorthand)


@dataclass(frozen=True, kw_only=True)
class Common:
    """The networks and the optimizer."""

    hidden: tuple[int, ...] = setting((64, 64), "Widths of the hidden layers.", low=1, high=WIDTH)
    activation: Literal["relu", "tanh", "elu", "silu"] = setting(
        "relu", "The hidden layers' activation."
    )
    layer_norm: bool = setting(False, "Normalise each hidden layer before its activation.")
    network: Callable[[tuple[int, ...]], nn.Module] | None = setting(
        None, "Makes your own module from the shape of its input."
    )
    optimizer: Literal["adam", "adamw", "rmsprop", "sgd"] = setting("adam", "The optimizer.")
    betas: tuple[float, float] = setting((0.9, 0.999), "Adam's decay rates.", low=0, below=1)
    optimizer_eps: float = setting(1e-8, "Adam's or RMSprop's epsilon.", above=0, vary=True)
    weight_decay: float = _amount(0.0, "Weight decay (0: none).")
    max_grad_norm: float = _amount(0.0, "Clip each optimizer's gradient to this norm (0: never).")
    lr_decay_updates: int = setting(
        0,
        "Gradient steps, or a share such as 100%, over which learning rates fall (0: constant).",
        low=0,
        vary=True,
    )
    lr_end_fraction: float = _fraction(0.0, "The share of each learning rate that is left then.")

    def make_optimizer(self, lr: float) -> optim.Optimizer:
        """The optimizer that these settings describe, starting at the rate `lr`."""
        updates = self.lr_decay_updates
        rate = schedules.linear(lr, lr * self.lr_end_fraction, updates) if updates else lr
        options: dict[str, object] = {
            "weight_decay": self.weight_decay,
            "max_grad_norm": self.max_grad_norm,
        }
        if self.optimizer != "sgd":
            options["eps"] = self.optimizer_eps
        if self.optimizer in ("adam", "adamw"):
            options["betas"] = self.betas
        make: Callable[..., optim.Optimizer] = getattr(optim, self.optimizer)
        return make(rate, **options)


@dataclass(frozen=True, kw_only=True)
class Reinforcement(Common):
    """What every agent in an environment has."""

    normalize: bool = setting(False, "Standardise observations by their running statistics.")
    gamma: float = _fraction(0.99, "The discount.")

    def make_trunk(
        self, env: Spaces, with_action: bool = False, widths: str = "hidden"
    ) -> networks.Trunk:
        """The trunk with the setting named `widths`. A critic's also reads the action."""
        extra = networks.Bounds(env).features if with_action else 0
        unread = {widths, "activation", "layer_norm"} - read_so_far()
        trunk = networks.Trunk(
            env,
            getattr(self, widths),
            self.activation,
            extra,
            layer_norm=self.layer_norm,
            network=self.network,
        )
        if self.network and not trunk.has_hidden_layers:  # it takes their place
            read_so_far().difference_update(unread)
        return trunk


@dataclass(frozen=True, kw_only=True)
class Remembering(Reinforcement):
    """For an agent that can be given a memory."""

    recurrent: Literal["none", "gru", "lstm"] = setting(
        "none", "A recurrent layer after the hidden ones."
    )
    recurrent_size: int = setting(64, "Its width.", low=1, high=WIDTH)

    def make_body(
        self, env: Spaces, name: str = "recurrent", with_action: bool = False
    ) -> networks.Trunk | networks.Recurrent:
        """The trunk, with the recurrent layer if there is one. Each needs a `name` of its own."""
        if self.recurrent == "none":
            return self.make_trunk(env, with_action)
        return networks.Recurrent(self.make_trunk(env), self.recurrent, self.recurrent_size, name)


@dataclass(frozen=True, kw_only=True)
class PolicyGradient(Remembering):
    """For a stochastic actor and a state-value critic that learn from rollouts."""

    activation: Literal["relu", "tanh", "elu", "silu"] = "tanh"
    max_grad_norm: float = 0.5
    lr: float = _amount(7e-4, "The learning rate.")
    shared: bool = setting(False, "Give the policy and the value one trunk.")
    gae_lambda: float = _fraction(1.0, "GAE's lambda (1: n-step returns over the rollout).")
    value_coeff: float = _amount(0.5, "The weight of the value's squared error.")
    entropy_coeff: float = _amount(0.001, "The weight of the entropy bonus.")
    normalize_advantage: bool = setting(False, "Standardise each rollout's advantages.")
    normalize_returns: bool = setting(False, "Divide rewards by the deviation of the returns.")
    first_sigma: float = setting(
        1.0, "The first deviation of actions in a Box, in half ranges.", above=0, vary=True
    )

    def make_networks(self, env: Spaces) -> tuple[TensorDictModuleBase, TensorDictModuleBase]:
        """The actor and the critic that these settings describe."""
        body = self.make_body(env)
        sigma = self.first_sigma if env.any_continuous else 1.0
        actor = networks.stochastic_actor(env, body, first_sigma=sigma)
        critics = body if self.shared else self.make_body(env, "critic")
        return actor, networks.value_critic(env, critics)


@dataclass(frozen=True, kw_only=True)
class ActorCritic(Reinforcement):
    """For an actor and a Q critic that learn from replay."""

    hidden: tuple[int, ...] = (256, 128)
    actor_lr: float = _amount(1e-3, "The actor's learning rate.", shorthand="lr")
    critic_lr: float = _amount(1e-3, "The critic's learning rate.", shorthand="lr")
    tau: float = _fraction(0.005, "The share by which targets move at each of their updates.")
    loss: Literal["l2", "smooth_l1", "l1"] = setting("l2", "The distance between Q and its target.")


@dataclass(frozen=True, kw_only=True)
class NoisyActor(ActorCritic):
    """For a deterministic actor, which explores by noise."""

    noise: Literal["gaussian", "ou"] = setting("gaussian", "The kind of exploration noise.")
    sigma: float = _amount(0.1, "The noise's deviation, in half action ranges.")
    theta: float = _amount(0.15, "How fast OU noise returns to zero.")
    dt: float = setting(1.0, "OU noise's time step.", above=0, vary=True)
    noise_steps: int = setting(
        0,
        "Environment steps over which noise fades (0: constant).",
        low=0,
        vary=True,
        only_if=lambda s: s.sigma,
    )
    noise_end: float = _fraction(0.001, "The share of the noise that is left then.")

    def make_noise(self) -> explore.Exploration:
        """The exploration that these settings describe."""
        steps = self.noise_steps
        scale = schedules.linear(1.0, self.noise_end, steps) if steps else 1.0
        if self.noise == "ou":
            return explore.ou(self.sigma, self.theta, self.dt, scale=scale)
        return explore.gaussian(self.sigma, scale=scale)


@dataclass(frozen=True, kw_only=True)
class Grouped:
    """What every recipe for the groups of a team has."""

    random_groups: tuple[Word, ...] = setting((), "Groups that act at random, and don't learn.")


@dataclass(frozen=True, kw_only=True)
class Team(Grouped, NoisyActor):
    """For groups with deterministic actors."""

    hidden: tuple[int, ...] = (64, 64)
    gamma: float = 0.95
    max_grad_norm: float = 0.5
    tau: float = 0.001
    noise: Literal["gaussian", "ou"] = "ou"
    sigma: float = 0.2
    action_penalty: float = _amount(1e-3, "The weight of the actions' mean square.")
