"""What a run asks of its memory."""

import abc

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from trl_agents._torch.tree import Nest
from trl_agents.random import Key
from trl_agents.schedules import Hyper


class Memory(abc.ABC):
    """Pure functions over a state: nested dicts of tensors, whose shapes never change.

    They are traced with the rest of a step. Write rows with `index_put`, which is then done in
    place. They needn't name a device: a run moves the state, and the tensors that they make.

    Attributes:
        warmup: The first steps, in which the actions are random.
        period: The steps of each environment in one `training.step`.
        burn_in: The first steps of each sequence that `sample` gives, which only bring an agent's
            recurrent state up to date.
    """

    warmup: int = 0
    period: int = 1
    burn_in: int = 0

    def __repr__(self) -> str:
        """A resume must be given a memory that reads the same."""
        return f"{type(self).__name__}()"

    @property
    def corrects(self) -> bool:
        """Whether any "priority_weight" in its batches matters."""
        return True

    @abc.abstractmethod
    def init(self, example: TensorDictBase) -> Nest:
        """An empty state, for transitions like `example`: one for each environment."""

    @abc.abstractmethod
    def add(self, state: Nest, transitions: TensorDictBase) -> Nest:
        """Remember one step of each environment, under TorchRL's keys.

        Where ("collector", "mask") is there and false, a vector environment only reset.
        """

    @abc.abstractmethod
    def sample(self, state: Nest, key: Key, hyper: Hyper) -> TensorDictBase:
        """The batch for an update. `hyper` has the agent's numbers, such as "gamma"."""

    @abc.abstractmethod
    def updates_due(self, state: Nest, before: Tensor, after: Tensor) -> Tensor:
        """How many updates to run, now that the step count has gone from `before` to `after`."""

    def revised(self, state: Nest, batch: TensorDictBase, metrics: TensorDictBase) -> Nest:
        """The state after an update on `batch`."""
        return state

    def cut(self, state: Nest, envs: Tensor) -> Nest:
        """The next transitions of the environments that `envs` marks won't follow from their last.

        That happens when a resume can't restore them.
        """
        return state

    def as_buffer(self, state: Nest, seed: int = 0) -> TensorDictReplayBuffer | None:
        """What it holds, as a TorchRL replay buffer, if it has such a form."""
        return None
