from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import QValueActor
from torchrl.objectives import HardUpdate, SoftUpdate

from trl_agents import explore, losses, networks, schedules
from trl_agents._agent.agent import Agent
from trl_agents._agent.compose import compose
from trl_agents._envs.spaces import MASK, Spaces
from trl_agents._recipes.modules import Network
from trl_agents._recipes.recipe import optimizer, recipe
from trl_agents._settings.agents import DQNSettings


@recipe
def dqn(spaces: Spaces, s: DQNSettings) -> Agent:
    """Deep Q-learning (plain, double or dueling) on TorchRL's `DQNLoss`."""
    trunk = networks.Trunk(spaces, s.hidden, s.activation)
    head = (networks.Dueling if s.dueling else nn.Linear)(trunk.features, int(spaces.action.n))  # type: ignore[union-attr]
    policy = QValueActor(
        TensorDictModule(Network(trunk, head), spaces.keys, ["action_value"]),
        action_space="one_hot" if spaces.one_hot else "categorical",
        action_mask_key=MASK if spaces.masked else None,
    )
    loss = losses.dqn_loss(policy, gamma=s.gamma, double=s.double, distance=s.loss)
    if s.tau:
        updater = SoftUpdate(loss, tau=s.tau)
    else:
        updater = HardUpdate(loss, value_network_update_interval=s.target_every)
    epsilon = schedules.linear(s.epsilon_start, s.epsilon_end, s.epsilon_steps, s.epsilon_per)
    return compose(
        env=spaces,
        policy=policy,
        loss=loss,
        updater=updater,
        optimizer=optimizer(s, s.lr),
        explore=explore.epsilon_greedy(epsilon),
        normalize=s.normalize,
        weights=_small_orthogonal if s.init == "orthogonal" else "fresh",
    )


def _small_orthogonal(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(module.weight, 0.01 if isinstance(module, nn.Linear) else 1.0)
        nn.init.zeros_(module.bias)  # type: ignore[arg-type]
