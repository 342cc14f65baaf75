"""Plain `nn.Module`s, and the actors and critics that the shipped recipes make of them."""

from trl_agents.networks._layers import ACTIVATIONS, Bounds, Dueling, hidden_layers, mlp, orthogonal
from trl_agents.networks._off_policy import (
    categorical_critic,
    deterministic_actor,
    q_actor,
    q_critic,
    q_values,
    squashed_gaussian_actor,
)
from trl_agents.networks._on_policy import stochastic_actor, value_critic
from trl_agents.networks._teams import Independent, team_actor, team_critic
from trl_agents.networks._trunk import OwnNetwork, Recurrent, Trunk

__all__ = [
    "ACTIVATIONS",
    "Bounds",
    "Dueling",
    "Independent",
    "OwnNetwork",
    "Recurrent",
    "Trunk",
    "categorical_critic",
    "deterministic_actor",
    "hidden_layers",
    "mlp",
    "orthogonal",
    "q_actor",
    "q_critic",
    "q_values",
    "squashed_gaussian_actor",
    "stochastic_actor",
    "team_actor",
    "team_critic",
    "value_critic",
]
