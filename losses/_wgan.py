"""The Wasserstein GAN's two losses, with a gradient penalty."""

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from trl_agents._base.errors import InputError


class WGANLoss(LossModule):  # type: ignore[misc]
    """The Wasserstein GAN with a gradient penalty (Gulrajani et al., 2017).

    loss_critic = score_generated - score_real + penalty (|gradient| - 1)^2
    loss_generator = -score_generated

    It gives those four entries, each a mean, and reads real samples under "sample".

    Args:
        generator: Writes a new "sample" to each row of an empty TensorDict.
        critic: From a batch of samples to a score for each.
        penalty: The weight of the last term. The critic's gradient is taken at a random point
            between each real sample and a generated one.
        critic_steps: How many of the critic's minibatches make a batch. The generator's loss
            uses as many samples as one of them has.
    """

    in_keys = ("sample",)
    out_keys = ("loss_critic", "loss_generator", "score_real", "score_generated")

    def __init__(
        self,
        generator: TensorDictModuleBase,
        critic: nn.Module,
        *,
        penalty: float = 10.0,
        critic_steps: int = 1,
    ) -> None:
        super().__init__()
        self.generator, self.critic, self.critic_steps = generator, critic, critic_steps
        self.register_buffer("penalty", torch.tensor(float(penalty)))

    def forward(self, batch: TensorDictBase) -> TensorDict:
        real = batch.reshape(-1)["sample"]
        fake = self._generated(len(real)).detach()
        if fake.shape != real.shape:
            raise InputError(
                f"The key 'sample' has shape {list(real.shape)}, but the generator makes "
                f"{list(fake.shape)}."
            )
        of_real, of_fake = self.critic(real).mean(), self.critic(fake).mean()
        fresh = self._generated(max(1, len(real) // self.critic_steps))
        return TensorDict(
            loss_critic=of_fake - of_real + self.penalty * self.gradient_penalty(real, fake),
            loss_generator=-self.critic(fresh).mean(),
            score_real=of_real.detach(),
            score_generated=of_fake.detach(),
        )

    def gradient_penalty(self, real: Tensor, fake: Tensor) -> Tensor:
        """The penalty before it is weighted."""
        share = torch.rand(len(real), *[1] * (real.ndim - 1), device=real.device)
        with torch.enable_grad():
            between = torch.lerp(fake, real, share).detach().requires_grad_()
            (grad,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        return (torch.linalg.vector_norm(grad.reshape(len(real), -1), dim=1) - 1).square().mean()

    def _generated(self, count: int) -> Tensor:
        return self.generator(TensorDict({}, [count]))["sample"]
