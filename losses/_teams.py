"""DDPG for a group of agents, each with an action, a reward and a Q of its own."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import DDPGLoss


class TeamDDPGLoss(DDPGLoss):  # type: ignore[misc]
    """`DDPGLoss` with a target actor, and with a penalty on the mean square of the actions.

    The actor must also write "unit_action": each agent's action, flat, and scaled to [-1, 1].
    The output "action_spread" is the mean deviation across the dimensions of those.
    """

    def __init__(
        self,
        actor: TensorDictModuleBase,
        critic: TensorDictModuleBase,
        *,
        gamma: float = 0.95,
        distance: str = "l2",
        action_penalty: float = 1e-3,
    ) -> None:
        super().__init__(actor, critic, delay_actor=True, loss_function=distance)
        self.make_value_estimator(gamma=gamma)
        self.register_buffer("action_penalty", torch.tensor(float(action_penalty)))

    def loss_actor(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        loss, metadata = super().loss_actor(tensordict)
        with self.actor_network_params.to_module(self.actor_network, preserve_module_state=False):
            unit = self.actor_network(tensordict.select(*self.actor_in_keys))["unit_action"]
        present = tensordict["present"].squeeze(-1)

        def mean(values: Tensor) -> Tensor:
            return (values * present).sum() / present.sum().clamp(min=1)

        spread = mean(unit.detach().std(-1, correction=0))
        penalty = self.action_penalty * mean(unit.square().mean(-1))
        return loss + penalty, metadata | {"action_spread": spread}
