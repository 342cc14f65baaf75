from dataclasses import dataclass

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import SoftUpdate

import trl_agents as ta


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.Reinforcement):
    hidden: tuple[int, ...] = (256, 256)
    actor_hidden: tuple[int, ...] = ta.setting(
        (128, 128), "Widths of the actor's layers. The critics have `hidden`.", low=1, high=10**6
    )
    lr: float = ta.setting(3e-4, "The learning rate.", low=0, vary=True)
    tau: float = ta.setting(0.005, "The share by which targets move.", low=0, high=1, vary=True)
    alpha: float = ta.setting(0.01, "The first temperature.", above=0, vary=True)
    policy_delay: int = ta.setting(3, "Critic updates for each of the actor.", low=1)
    atoms: int = ta.setting(101, "The values that a critic gives chances to.", low=2, high=1_000)
    input_eps: float = ta.setting(1e-5, "Added to each input's variance in batch norm.", above=0)


@ta.recipe(actions=[Box], learns_from="replay", run={"batch_size": 256, "updates": 2})
def xqc(env: ta.Spaces, s: Settings) -> ta.Agent:
    """XQC (Palenicek et al., 2026): SAC with batch norm, unit weights and categorical critics."""
    support = torch.linspace(-5, 5, s.atoms)  # which holds every normalised return
    body = batch_normalised(s.make_trunk(env, widths="actor_hidden"), s.input_eps)
    actor = ta.networks.squashed_gaussian_actor(env, body)
    body = batch_normalised(s.make_trunk(env, with_action=True), s.input_eps)
    critic = ta.networks.categorical_critic(env, body, support)
    entropy = ta.losses.target_entropy(env.bounds(), each=-0.5)
    loss = ta.losses.XQCLoss(actor, critic, support, alpha_init=s.alpha, target_entropy=entropy)
    loss.make_value_estimator(gamma=s.gamma)
    networks = nn.ModuleDict({"actor_network": actor, "qvalue_network": critic})
    linear = [f"{name}.weight" for name, x in networks.named_modules() if isinstance(x, nn.Linear)]

    def project(state: TensorDict, batch: TensorDictBase, key: Tensor) -> tuple[object, object]:
        for name in linear:
            state["params", name] = nn.functional.normalize(state["params", name], dim=-1)
        return state, batch

    return ta.compose(
        env=env,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        phases=[
            ta.Phase("loss_qvalue", critic, s.make_optimizer(s.lr)),
            ta.Phase("loss_alpha", loss.log_alpha, s.make_optimizer(s.lr), every=s.policy_delay),
            ta.Phase("loss_actor", actor, s.make_optimizer(s.lr), every=s.policy_delay),
            ta.Stage(project),
        ],
        normalize=s.normalize,
        normalize_returns=True,
        weights=unit_rows,
    )


def batch_normalised(trunk: ta.networks.Trunk, input_eps: float) -> ta.networks.Trunk:
    """With a `BatchNorm` of its input, and one in place of each linear layer's bias."""
    layers = nn.Sequential(BatchNorm(trunk.inputs, eps=input_eps, momentum=0.01))
    for layer in trunk.layers.children() if trunk.has_hidden_layers else [trunk.layers]:
        layers.append(layer)
        if isinstance(layer, nn.Linear):
            layer.register_parameter("bias", None)
            layers.append(BatchNorm(layer.out_features, momentum=0.01))
    trunk.layers = layers
    return trunk


class BatchNorm(nn.BatchNorm1d):
    """Over the last axis, of any number of them."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.num_features)
        if self.training and len(rows) == 1:
            raise ta.InputError("Batch normalisation needs a batch_size of at least 2.")
        return super().forward(rows).reshape(input.shape)


def unit_rows(module: nn.Module) -> None:
    ta.networks.orthogonal(module)
    if isinstance(module, nn.Linear):
        module.weight.data = nn.functional.normalize(module.weight, dim=-1)
