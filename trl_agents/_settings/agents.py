"""The settings of each shipped agent: its keyword arguments, and its flags."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from trl_agents._base.errors import InputError, suggestion
from trl_agents._settings.experience import DATA, REPLAY, ROLLOUTS, Experience
from trl_agents._settings.fields import Settings, setting

Activation = Literal["relu", "tanh", "elu", "silu"]
Distance = Literal["l2", "smooth_l1", "l1"]
OptimizerName = Literal["adam", "adamw", "rmsprop", "sgd"]


def _hidden(*widths: int) -> tuple[int, ...]:
    return setting(widths, "Widths of the hidden layers.", low=1)


def _rate(default: float, whose: str = "The") -> float:
    return setting(default, f"{whose} learning rate.", low=0, sweep=True)


def _fraction(default: float, help: str) -> float:
    return setting(default, help, low=0, high=1, sweep=True)


def _weight(default: float, help: str) -> float:
    return setting(default, help, low=0, sweep=True)


def _max_grad_norm(default: float) -> float:
    return _weight(default, "Clip each optimizer's gradient to this norm (0: never).")


@dataclass(frozen=True, kw_only=True)
class AgentSettings(Settings):
    experience: ClassVar[Experience] = REPLAY
    run_defaults: ClassVar[dict[str, int]] = {}

    hidden: tuple[int, ...] = _hidden(64, 64)
    activation: Activation = setting("relu", "The hidden layers' activation.")
    optimizer: OptimizerName = setting("adam", "The optimizer.")
    betas: tuple[float, float] = setting((0.9, 0.999), "Adam's decay rates.", low=0, below=1)
    optimizer_eps: float = setting(1e-8, "Adam's or RMSprop's epsilon.", above=0, sweep=True)
    weight_decay: float = _weight(0.0, "Weight decay (0: none).")
    max_grad_norm: float = _max_grad_norm(0.0)
    lr_decay_updates: int = setting(
        0, "Gradient steps over which learning rates fall (0: constant).", low=0, sweep=True
    )
    lr_end_fraction: float = _fraction(0.0, "The share of each learning rate that is left then.")


@dataclass(frozen=True, kw_only=True)
class WGANSettings(AgentSettings):
    """A Wasserstein GAN with a gradient penalty, which learns from data alone."""

    experience: ClassVar[Experience] = DATA
    shorthands: ClassVar[dict[str, tuple[str, ...]]] = {"lr": ("generator_lr", "critic_lr")}

    hidden: tuple[int, ...] = _hidden(128, 128)
    betas: tuple[float, float] = setting((0.0, 0.9), "Adam's decay rates.", low=0, below=1)
    generator_lr: float = _rate(1e-4, "The generator's")
    critic_lr: float = _rate(1e-4, "The critic's")
    latent: int = setting(512, "Random numbers that a sample is made from.", low=1)
    critic_steps: int = setting(5, "Critic steps for each of the generator.", low=1)
    penalty: float = _weight(10.0, "The weight of the gradient penalty.")
    channels: int = setting(32, "The first convolution's width, for large pictures.", low=1)


@dataclass(frozen=True, kw_only=True)
class ReinforcementSettings(AgentSettings):
    normalize: bool = setting(False, "Standardise observations by their running statistics.")
    gamma: float = _fraction(0.99, "The discount.")


@dataclass(frozen=True, kw_only=True)
class DQNSettings(ReinforcementSettings):
    """Deep Q-learning, for discrete actions."""

    lr: float = _rate(1e-3)
    double: bool = setting(True, "Choose the next action with the online network.")
    dueling: bool = setting(False, "Use separate value and advantage heads.")
    init: Literal["default", "orthogonal"] = setting(
        "default", "Torch's weights, or orthogonal ones with linear layers times 0.01."
    )
    loss: Distance = setting("l2", "The distance between Q and its target.")
    target_every: int = setting(100, "Updates between target copies.", low=1, sweep=True)
    tau: float = _fraction(0.0, "Move the target by this share at each update (0: hard copies).")
    epsilon_start: float = _fraction(1.0, "The first chance of a random action.")
    epsilon_end: float = _fraction(0.05, "The last chance of a random action.")
    epsilon_steps: int = setting(10_000, "How long epsilon takes to fall.", low=1, sweep=True)
    epsilon_per: Literal["step", "update"] = setting("step", "What epsilon_steps counts.")


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(ReinforcementSettings):
    shorthands: ClassVar[dict[str, tuple[str, ...]]] = {"lr": ("actor_lr", "critic_lr")}
    run_defaults: ClassVar[dict[str, int]] = {"batch_size": 128}

    hidden: tuple[int, ...] = _hidden(256, 128)
    actor_lr: float = _rate(1e-3, "The actor's")
    critic_lr: float = _rate(1e-3, "The critic's")
    tau: float = _fraction(0.005, "The share by which targets move at each of their updates.")
    loss: Distance = setting("l2", "The distance between Q and its target.")


@dataclass(frozen=True, kw_only=True)
class NoisyActorSettings(ActorCriticSettings):
    noise: Literal["gaussian", "ou"] = setting("gaussian", "The kind of exploration noise.")
    sigma: float = _weight(0.1, "The noise's deviation, in half action ranges.")
    theta: float = _weight(0.15, "How fast OU noise returns to zero.")
    dt: float = setting(1.0, "OU noise's time step.", above=0, sweep=True)
    noise_steps: int = setting(
        0, "Environment steps over which noise fades (0: constant).", low=0, sweep=True
    )
    noise_end: float = _fraction(0.001, "The share of the noise that is left then.")


@dataclass(frozen=True, kw_only=True)
class DDPGSettings(NoisyActorSettings):
    """Deep deterministic policy gradient, for continuous actions."""

    actor_reduction: Literal["mean", "sum"] = setting("mean", "How the actor's loss is reduced.")
    exploit: Literal["online", "target"] = setting("online", "The actor that plays greedily.")


@dataclass(frozen=True, kw_only=True)
class TD3Settings(NoisyActorSettings):
    """Twin delayed DDPG, for continuous actions."""

    policy_delay: int = setting(2, "Critic updates for each of the actor and targets.", low=1)
    target_noise: float = _weight(0.2, "The target action's noise, in half action ranges.")
    target_noise_clip: float = _weight(0.5, "The limit of that noise, in half action ranges.")


@dataclass(frozen=True, kw_only=True)
class SACSettings(ActorCriticSettings):
    """Soft actor-critic, for continuous actions."""

    shorthands: ClassVar[dict[str, tuple[str, ...]]] = {"lr": ("actor_lr", "critic_lr", "alpha_lr")}

    alpha: float = setting(1.0, "The first temperature.", above=0, sweep=True)
    alpha_lr: float = _rate(1e-3, "The temperature's")


@dataclass(frozen=True, kw_only=True)
class TeamSettings(NoisyActorSettings):
    hidden: tuple[int, ...] = _hidden(64, 64)
    gamma: float = _fraction(0.95, "The discount.")
    max_grad_norm: float = _max_grad_norm(0.5)
    tau: float = _fraction(0.001, "The share by which targets move at each of their updates.")
    noise: Literal["gaussian", "ou"] = setting("ou", "The kind of exploration noise.")
    sigma: float = _weight(0.2, "The noise's deviation, in half action ranges.")
    action_penalty: float = _weight(1e-3, "The weight of the actions' mean square.")
    random_groups: tuple[str, ...] = setting((), "Groups that act at random, and don't learn.")


@dataclass(frozen=True, kw_only=True)
class BiCNetSettings(TeamSettings):
    """A bidirectionally coordinated network, for teams."""


@dataclass(frozen=True, kw_only=True)
class IDDPGSettings(TeamSettings):
    """Independent DDPG learners, for teams."""


@dataclass(frozen=True, kw_only=True)
class MADDPGSettings(TeamSettings):
    """DDPG with centralised critics, for teams."""


@dataclass(frozen=True, kw_only=True)
class PolicyGradientSettings(ReinforcementSettings):
    experience: ClassVar[Experience] = ROLLOUTS

    activation: Activation = setting("tanh", "The hidden layers' activation.")
    max_grad_norm: float = _max_grad_norm(0.5)
    lr: float = _rate(7e-4)
    shared: bool = setting(False, "Give the policy and the value one trunk.")
    gae_lambda: float = _fraction(1.0, "GAE's lambda (1: n-step returns over the rollout).")
    value_coeff: float = _weight(0.5, "The weight of the value's squared error.")
    entropy_coeff: float = _weight(0.001, "The weight of the entropy bonus.")
    normalize_advantage: bool = setting(False, "Standardise each rollout's advantages.")


@dataclass(frozen=True, kw_only=True)
class A2CSettings(PolicyGradientSettings):
    """Advantage actor-critic, for discrete or continuous actions."""


@dataclass(frozen=True, kw_only=True)
class PPOSettings(PolicyGradientSettings):
    """Proximal policy optimisation, for discrete or continuous actions."""

    run_defaults: ClassVar[dict[str, int]] = {"rollout": 64}

    gae_lambda: float = _fraction(0.95, "GAE's lambda (1: n-step returns over the rollout).")
    normalize_advantage: bool = setting(True, "Standardise each rollout's advantages.")
    clip: float = setting(
        0.2, "How far the probability ratio may move.", above=0, below=1, sweep=True
    )
    epochs: int = setting(10, "Passes over each rollout.", low=1)
    minibatches: int = setting(4, "Gradient steps in each pass.", low=1)


AGENTS: dict[str, type[AgentSettings]] = {
    "dqn": DQNSettings,
    "ddpg": DDPGSettings,
    "a2c": A2CSettings,
    "td3": TD3Settings,
    "sac": SACSettings,
    "ppo": PPOSettings,
    "bicnet": BiCNetSettings,
    "iddpg": IDDPGSettings,
    "maddpg": MADDPGSettings,
    "wgan": WGANSettings,
}


def agent_name(given: object) -> str:
    name = str(given).strip().lower()
    if name not in AGENTS:
        raise InputError(f"Unknown agent '{given}'. {suggestion(name, AGENTS)}")
    return name
