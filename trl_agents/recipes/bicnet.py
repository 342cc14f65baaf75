import functools

import torch
from torch import Tensor, nn
from torchrl.modules import LSTM
from torchrl.objectives import SoftUpdate

import trl_agents as ta


@ta.recipe(for_groups=True, learns_from="replay", run={"batch_size": 128})
def bicnet(group: ta.Group, s: ta.settings.Team) -> ta.Agent:
    """A bidirectionally coordinated network: actor and critic run an LSTM across the agents."""
    body = functools.partial(Bidirectional, s=s)
    actor = ta.networks.team_actor(group, body, s.network)
    critic = ta.networks.team_critic(group, body, s.network)
    loss = ta.losses.TeamDDPGLoss(
        actor, critic, gamma=s.gamma, distance=s.loss, action_penalty=s.action_penalty
    )
    return ta.compose(
        env=group,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        phases=[
            ta.Phase("loss_value", critic, s.make_optimizer(s.critic_lr)),
            ta.Phase("loss_actor", actor, s.make_optimizer(s.actor_lr)),
        ],
        explore=s.make_noise(),
        normalize=s.normalize,
        weights="fresh",
    )


class Bidirectional(nn.Module):
    """An LSTM in each direction across the agents, between layers that all of them share.

    It steps over absent agents, and no weight depends on how many there are.
    """

    def __init__(self, features: int, outputs: int, s: ta.settings.Team) -> None:
        super().__init__()
        *before, width = s.hidden or (features,)
        self.encoder = ta.networks.hidden_layers(
            features, before, s.activation, layer_norm=s.layer_norm
        )
        # Two of TorchRL's, since `nn.LSTM` can't be vmapped.
        self.ahead, self.back = (LSTM([features, *before][-1], width) for _ in range(2))
        self.decoder = ta.networks.mlp(
            2 * width, outputs, (width,), s.activation, layer_norm=s.layer_norm
        )

    def forward(self, features: Tensor, present: Tensor) -> Tensor:
        encoded = self.encoder(features.reshape(-1, *features.shape[-2:]))
        mask = present.reshape(encoded.shape[:2])
        ahead = self.ahead(encoded, mask=mask)[0]
        back = self.back(encoded.flip(1), mask=mask.flip(1))[0].flip(1)
        return self.decoder(torch.cat([ahead, back], -1)).reshape(*features.shape[:-1], -1)
