"""A greedy policy from tensors to tensors, with no TensorDict in its interface."""

import numpy as np
from tensordict import TensorDict
from torch import Tensor, nn

from trl_agents._envs.spaces import Field
from trl_agents._parts.actions import Actions
from trl_agents._transforms import tree


class PlainPolicy(nn.Module):
    """Takes a batch for each of `fields`, and gives the entries `outputs`.

    With `actions` there is one output, and it is as Gymnasium takes it.
    """

    def __init__(
        self,
        policy: nn.Module,
        fields: list[Field],
        outputs: list[tree.Path],
        actions: Actions | None = None,
    ) -> None:
        super().__init__()
        self.policy = policy.requires_grad_(False)
        self.fields, self.outputs, self.actions = fields, outputs, actions

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        seen = tree.from_paths(zip((field.key for field in self.fields), inputs, strict=True))
        step = self.policy(TensorDict(seen, inputs[0].shape[:1]))
        if self.actions is None:
            return tuple(step[key] for key in self.outputs)
        action = self.actions.playable(step["action"])
        whole = np.issubdtype(self.actions.spaces.action.dtype, np.integer)
        return action.round().long() if whole and self.actions.continuous else action
