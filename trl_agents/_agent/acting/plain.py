"""A greedy policy from tensors to tensors, with no TensorDict in its interface."""

from tensordict import TensorDict
from torch import Tensor, nn

from trl_agents._agent.recurrent.recurrence import Recurrence
from trl_agents._agent.recurrent.unrolling import IS_INIT, is_blank
from trl_agents._envs.actions import Actions
from trl_agents._envs.spaces import Field, rounded_for
from trl_agents._torch import tree


class PlainPolicy(nn.Module):
    """Takes a batch for each of `fields`, and gives the entries `outputs`.

    With `actions` there is one output, and it is as Gymnasium takes it. Recurrent `states` follow
    the inputs, and their next values follow the outputs.
    """

    def __init__(
        self,
        policy: nn.Module,
        fields: list[Field],
        outputs: list[tree.Path],
        actions: Actions | None = None,
        recurrence: Recurrence | None = None,
    ) -> None:
        super().__init__()
        self.policy = policy.requires_grad_(False)
        self.fields, self.outputs, self.actions = fields, outputs, actions
        self._recurrence = recurrence or Recurrence({}, {})
        self.states = self._recurrence.blanks

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        keys, rows = [*(field.key for field in self.fields), *self.states], inputs[0].shape[:1]
        seen = TensorDict(tree.from_paths(zip(keys, inputs, strict=True)), rows)
        if self.states:
            seen[IS_INIT] = is_blank([seen[key] for key in self.states], rows)
        with self._recurrence.reading_time():  # a stock module would fix the batch's size
            step = self.policy(seen)
        if self.actions is None:
            return tuple(step[key] for key in self.outputs)
        action = rounded_for(self.actions.spaces.action, self.actions.playable(step["action"]))
        return (action, *(step["next", *key] for key in self.states)) if self.states else action
