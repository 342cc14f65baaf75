"""The states that an agent's networks carry: in acting, and through a batch's sequences."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torchrl.modules import recurrent_mode

from trl_agents._agent.batches import entry
from trl_agents._agent.recurrent import unrolling
from trl_agents._agent.recurrent.unrolling import IS_INIT
from trl_agents._base.errors import InputError
from trl_agents._bind.binding import in_place_of_forward
from trl_agents._datasets.transitions import STEPS
from trl_agents._torch import devices, tree
from trl_agents._torch.tree import Nest, Path

RECURRENT = "recurrent"  # their entry in an agent's state


@dataclass(frozen=True)
class Recurrence:
    """Each state is zero at the start of an episode.

    Attributes:
        blanks: One environment's first states, by key. Acting keeps these up to date.
        others: Those of networks that can't be run in acting, such as a critic of actions. They
            start from zero in each sequence.
        modules: Those that carry any of them.
    """

    blanks: dict[Path, Tensor]
    others: dict[Path, Tensor]
    modules: Sequence[TensorDictModuleBase] = ()

    @property
    def stored(self) -> list[Path]:
        """What an update needs of each step."""
        return [(IS_INIT,), *self.blanks, *(("next", *key) for key in self.blanks)]

    @contextlib.contextmanager
    def reading_time(self, as_written: bool = False) -> Iterator[None]:
        """The modules take the last batch dimension for time, unless recurrent mode is False.

        `as_written` calls even a stock one for each step, in place of a faster equal.
        """
        with contextlib.ExitStack() as stack:
            for module in self.modules:
                over_time = unrolling.over_time(module, as_written)
                forward = functools.partial(_forward, module, over_time, self.blanks | self.others)
                stack.enter_context(in_place_of_forward(module, forward))
            yield

    def recalled(self, state: Nest, step: TensorDictBase) -> TensorDictBase:
        """`step` with "is_init" and the states: its own if it has them, or else the agent's."""
        step, kept = step.copy(), tree.by_path(state.get(RECURRENT, {}))
        device = devices.of(tree.as_nest(step))
        for key, blank in self.blanks.items():
            shape = (*step.batch_size, *blank.shape)
            if key in step:
                step[key] = entry(step, key, tuple(blank.shape)).to(blank.dtype)
            elif key in kept and kept[key].shape == shape:
                step[key] = kept[key]
            else:  # these are other environments
                step[key] = torch.zeros(shape, dtype=blank.dtype, device=device)
        if IS_INIT not in step:
            states = [step[key] for key in self.blanks]
            return step.set(IS_INIT, unrolling.is_blank(states, step.batch_size))
        starts = _flags(step, IS_INIT)
        for key in self.blanks:
            ended = expand_as_right(starts[..., 0], step[key])
            step[key] = torch.where(ended, torch.zeros_like(step[key]), step[key])
        return step.set(IS_INIT, starts)

    def after(self, step: TensorDictBase) -> Nest:
        """The changes to the agent's state."""
        leaves = [(key, step["next", *key]) for key in self.blanks if ("next", *key) in step]
        return {RECURRENT: tree.from_paths(leaves)}

    def marked(self, batch: TensorDictBase) -> TensorDictBase:
        """With "is_init" wherever a row, or its "next", doesn't follow from the one before."""
        if batch.ndim < 2:
            raise InputError(
                "A recurrent agent learns from sequences, as [sequences, time], and these are "
                "single rows. For one episode, use batch[None]."
            )
        batch = batch.copy()
        if IS_INIT in batch:
            starts = _flags(batch, IS_INIT)
        elif ("next", "done") in batch:
            starts = _later(_flags(batch, ("next", "done")))
        else:
            raise InputError("A recurrent agent's batch needs 'is_init' or ('next', 'done').")
        batch[IS_INIT] = starts
        if STEPS in batch:  # near an episode's end, several rows have one "next"
            steps = batch[STEPS].reshape(starts.shape)
            starts = starts | (steps != _later(steps))
        batch["next", IS_INIT] = starts
        return self._with_zeros(batch, self.others)

    def lacks_states(self, batch: TensorDictBase) -> bool:
        return any(key not in batch for key in self.stored)

    def refreshed(self, batch: TensorDictBase, networks: Sequence[nn.Module]) -> TensorDictBase:
        """A `marked` batch with the states that the networks reach from each sequence's start."""
        batch = self._with_zeros(batch.copy(), self.blanks)
        outputs = batch.exclude("next")
        for network in networks:
            outputs = network(outputs)
        restarts = batch[IS_INIT][..., 0].clone()
        restarts[..., 0] = True
        for key in self.blanks:
            after = outputs["next", *key].detach()
            before = after.roll(1, batch.ndim - 1)
            batch[key] = torch.where(expand_as_right(restarts, before), batch[key], before)
            batch["next", *key] = after
        return batch

    @staticmethod
    def _with_zeros(batch: TensorDictBase, blanks: dict[Path, Tensor]) -> TensorDictBase:
        device = batch[IS_INIT].device
        for key, blank in blanks.items():
            for place in (key, ("next", *key)):
                if place in batch:
                    batch[place] = entry(batch, place, tuple(blank.shape)).to(blank.dtype)
                else:
                    shape = (*batch.batch_size, *blank.shape)
                    batch[place] = torch.zeros(shape, dtype=blank.dtype, device=device)
        return batch


def _forward(
    module: TensorDictModuleBase,
    over_time: Callable[[TensorDictBase], Nest],
    blanks: dict[Path, Tensor],
    data: TensorDictBase,
) -> TensorDictBase:
    single = recurrent_mode() is False or not data.ndim
    length = 1 if single else data.shape[-1]
    given = data.select(*module.in_keys, IS_INIT, strict=False)
    device = devices.of(tree.as_nest(given))
    missing = {key: blanks[key] for key in unrolling.state_keys(module) if key not in given}
    missing |= {} if IS_INIT in given else {(IS_INIT,): torch.tensor([False])}
    for key, blank in missing.items():
        given[key] = torch.zeros(*data.shape, *blank.shape, dtype=blank.dtype, device=device)

    def in_sequences(leaf: Tensor) -> Tensor:
        return leaf.reshape(-1, length, *leaf.shape[data.ndim :])

    leaves = tree.map_leaves(in_sequences, tree.as_nest(given))
    rows = TensorDict(leaves, leaves[IS_INIT].shape[:2])
    for key, leaf in tree.by_path(over_time(rows)).items():
        value = leaf.reshape((*data.shape, *leaf.shape[2:]))
        if key[0] != "next" or single:
            data.set(key, value)
        elif not (STEPS in data and key in data):  # that one is several steps on
            data.set(key, value.detach())  # a target starts from it, and must give no gradient
    return data


def _flags(data: TensorDictBase, key: str | Path) -> Tensor:
    return data[key].reshape(*data.shape, 1).bool()


def _later(column: Tensor) -> Tensor:
    """[..., time, 1], moved on by a step."""
    return torch.cat([torch.zeros_like(column[..., :1, :]), column[..., :-1, :]], -2)
