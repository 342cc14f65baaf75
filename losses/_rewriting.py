"""A bandit's losses, for an actor that rewrites batches of training data."""

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import LossModule


class RewriteLoss(LossModule):  # type: ignore[misc]
    """Gives "loss_critic", the L1 distance of a batch's mean score from its reward, and
    "loss_actor", minus the mean score of what the actor makes of a fresh batch.

    Args:
        actor: From "observation", a batch of images, to "action", the rewritten ones.
        critic: From "action" to "score", which has one number for each image, last.
    """

    in_keys = ("action", ("next", "observation"), ("next", "reward"))
    out_keys = ("loss_actor", "loss_critic")

    def __init__(self, actor: TensorDictModuleBase, critic: TensorDictModuleBase) -> None:
        super().__init__()
        self.actor, self.critic = actor, critic

    def forward(self, batch: TensorDictBase) -> TensorDict:
        predicted = self.critic(batch.select("action"))["score"].mean(-1, keepdim=True)
        fresh = self.actor(batch["next"].reshape(-1)[:1].select("observation"))
        return TensorDict(
            loss_critic=(predicted - batch["next", "reward"]).abs().mean(),
            loss_actor=-self.critic(fresh)["score"].mean(),
        )
