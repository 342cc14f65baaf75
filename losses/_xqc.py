"""SAC with categorical critics that use batch statistics."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.objectives import SACLoss, ValueEstimators
from torchrl.objectives.sac import compute_rsample_log_prob

from trl_agents._base.errors import InputError


class XQCLoss(SACLoss):  # type: ignore[misc]
    """`SACLoss` for a `categorical_critic` (Palenicek et al., 2026).

    The target is the distribution of the target critic with the lower mean. Each of its atoms z
    moves to r + gamma (z - alpha log pi), and is shared between its neighbours in `support`. The
    critics minimise the cross-entropy to that.

    Present and next pairs pass through a critic as one batch, so that a `BatchNorm` treats them
    alike. The actor's objective uses the critics' running statistics.

    Args:
        support: The critic's own: evenly spaced, and rising.
        options: Those of `SACLoss`, but for the ones that shape its critics' loss.
    """

    SUPPORTED_VALUE_ESTIMATORS = (ValueEstimators.TD0,)

    def __init__(
        self,
        actor: TensorDictModuleBase,
        critic: TensorDictModuleBase,
        support: Tensor,
        **options: Any,
    ) -> None:
        for name in sorted(options.keys() & {"loss_function", "skip_done_states", "value_network"}):
            raise InputError(f"XQCLoss has no use for {name}. Leave it out.")
        super().__init__(actor, critic, **options)
        self.register_buffer("support", support.clone())

    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        after, actor = tensordict["next"].copy(), self.actor_network
        with (
            torch.no_grad(),
            set_exploration_type(ExplorationType.RANDOM),
            self.actor_network_params.to_module(actor, preserve_module_state=False),
        ):
            training = actor.training
            action, log_prob = compute_rsample_log_prob(actor.eval().get_dist(after))
            actor.train(training)
        after[self.tensor_keys.action] = action
        pairs = torch.stack([x.select(*self.qvalue_network.in_keys) for x in (tensordict, after)])

        with torch.no_grad():
            later = self._vmap_qnetworkN0(pairs, self.target_qvalue_network_params)[:, 1]
            lowest = later[self.tensor_keys.state_action_value].argmin(0, keepdim=True)
            chances = later["atom_log_probs"].take_along_dim(lowest, 0)[0].exp()
            target = self._projected(tensordict, chances, -self._alpha * log_prob.unsqueeze(-1))
        now = self._vmap_qnetworkN0(pairs, self.qvalue_network_params)[:, 0]
        losses = -(target * now["atom_log_probs"]).sum((0, -1))
        mean = (target * self.support).sum(-1, keepdim=True)
        error = (now[self.tensor_keys.state_action_value].detach() - mean).abs().amax((0, -1))
        weights = self._maybe_get_priority_weight(tensordict)
        return self._reduce_loss(losses, tensordict, weights=weights), {"td_error": error}

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        training = self.qvalue_network.training
        self.qvalue_network.eval()
        found: tuple[Tensor, dict[str, Tensor]] = super().actor_loss(tensordict)
        self.qvalue_network.train(training)
        return found

    def _projected(self, tensordict: TensorDictBase, chances: Tensor, bonus: Tensor) -> Tensor:
        estimator, support = self.value_estimator, self.support
        keys = estimator.tensor_keys
        steps = tensordict.get(keys.steps_to_next_obs, None)
        discount = estimator.gamma if steps is None else estimator.gamma ** steps.view_as(bonus)
        discount = torch.where(tensordict["next", keys.terminated], 0.0, discount)
        moved = tensordict["next", keys.reward] + discount * (support + bonus)
        spacing = (support[-1] - support[0]) / (len(support) - 1)
        distances = (moved.clamp(support[0], support[-1]).unsqueeze(-1) - support).abs()
        return (chances.unsqueeze(-1) * (1 - distances / spacing).clamp(min=0)).sum(-2)
