"""Checks what is handed to `act` and `update`, so that nothing is ever broadcast silently."""

import contextlib
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase, is_non_tensor
from tensordict.utils import expand_as_right
from torch import Tensor, nn

from trl_agents._agent.normalization import COUNTED
from trl_agents._base.errors import InputError
from trl_agents._datasets.transitions import PADDING, STEPS
from trl_agents._envs.actions import Actions
from trl_agents._envs.batch import REAL
from trl_agents._envs.spaces import Spaces
from trl_agents._envs.teams import PRESENT, Group
from trl_agents._torch.tree import Path, as_tensordict, path_of
from trl_agents.losses._stock_facts import (
    advantage_key,
    estimators,
    takes_one_hot,
    takes_single_steps,
)

UNCLIPPED = "unclipped_action"
IGNORES_STEPS = (
    f"n_step needs a loss that raises gamma to the batch's '{STEPS}', and this one doesn't. So "
    "does data, or a replay, that has that entry."
)
_FLAGS = ("done", "terminated", "truncated")


def checked_observation(observation: TensorDictBase, spaces: Spaces) -> TensorDictBase:
    """A shallow copy whose fields have the shapes of `spaces`, and our number types."""
    result = tensors_of(observation, "observation")
    for field in spaces.fields:
        result[field.key] = entry(result, field.key, field.shape).to(field.dtype)
    return result


class BatchFormat:
    """What a loss needs of a batch of transitions."""

    def __init__(self, loss: nn.Module, actions: Actions | None) -> None:
        self.actions = actions
        self.entries: dict[Path, tuple[tuple[int, ...], torch.dtype]] = {}
        self.required: set[Path] = set()
        names = getattr(loss, "tensor_keys", None)
        readers = [names, *(estimator.tensor_keys for estimator in estimators(loss))]
        ends = next((keys for keys in readers if hasattr(keys, "terminated")), names)
        self.flags = {flag: ("next", *path_of(getattr(ends, flag, flag))) for flag in _FLAGS}
        self.bootstraps = hasattr(ends, "terminated")
        self._one_hot_at = (
            path_of(getattr(names, "action", "action")) if takes_one_hot(loss) else None
        )
        fields = actions.spaces.fields if actions else ()
        read = [*getattr(loss, "in_keys", ()), *(field.key for field in fields)]
        self._mask_is_padding = PADDING not in map(path_of, read)
        self._takes_single_steps = takes_single_steps(loss)
        if actions is None:
            return
        for field in actions.spaces.fields:
            self.entries[field.key] = self.entries[("next", *field.key)] = field.shape, field.dtype
        for key, form in actions.parts.items():
            self.entries[key] = self.entries[UNCLIPPED, *key[1:]] = form.shape, form.dtype
        shape = actions.spaces.outcome_shape
        self.entries[("next", *path_of(getattr(names, "reward", "reward")))] = shape, torch.float32
        self.entries |= dict.fromkeys(self.flags.values(), (shape, torch.bool))
        self.required = {path_of(key) for key in getattr(loss, "in_keys", ())} & set(self.entries)
        # Without `terminated`, TorchRL would take every time limit for the end of the world.
        if self.flags["done"] in self.required or self.bootstraps:
            self.required |= {self.flags["terminated"], self.flags["done"]}
        for name in ("advantage", "value_target"):
            if hasattr(names, name):
                self.entries[path_of(getattr(names, name))] = shape, torch.float32
        log_probs = _keys_of(names, "sample_log_prob")
        self.entries |= dict.fromkeys(log_probs, (shape[:-1], torch.float32))
        self.entries |= dict.fromkeys(_keys_of(names, "priority_weight"), ((), torch.float32))
        if advantage_key(loss) is not None:  # one that learns from replay computes its own
            self.required |= {*log_probs} & {*map(path_of, getattr(loss, "in_keys", ()))}

    def checked(self, batch: TensorDictBase, needs_outcome: bool) -> TensorDictBase:
        """A shallow copy with our number types, and with actions as the policy had them."""
        batch = tensors_of(batch, "batch")
        if not batch.ndim or not batch.numel():
            raise InputError(
                f"A batch needs a batch_size with at least one row, not {list(batch.batch_size)}."
            )
        if STEPS in batch and self._takes_single_steps:
            raise InputError(IGNORES_STEPS)
        real = batch.get(PADDING, None) if self._mask_is_padding else None
        if isinstance(real, Tensor) and (real.dtype, real.shape) == (torch.bool, batch.shape):
            batch[REAL] = real & batch.get(REAL, real)
        done, terminated, truncated = self.flags.values()
        if done not in batch and terminated in batch and truncated in batch:
            batch[done] = batch[terminated].bool() | batch[truncated].bool()
        if self.actions is None:
            self._check_without_spaces(batch, needs_outcome)
            return batch
        for key, (shape, dtype) in self.entries.items():
            is_read = (key in self.required and (needs_outcome or key[0] != "next")) or key in batch
            if is_read and (value := entry(batch, key, shape)).dtype != dtype:
                batch[key] = value.to(dtype)
        for key, form in self.actions.parts.items():
            # A sampled action's log-probability belongs to it as it was before clipping.
            if (given := batch.get(key, None)) is not None:
                action = form.for_loss(batch.get((UNCLIPPED, *key[1:]), given))
                batch = batch if action is given else batch.set(key, action)
        return without_absent(batch) if isinstance(self.actions.spaces, Group) else batch

    def _check_without_spaces(self, batch: TensorDictBase, needs_outcome: bool) -> None:
        done, terminated = self.flags["done"], self.flags["terminated"]
        if self.bootstraps and needs_outcome and done in batch and terminated not in batch:
            raise InputError(
                f"The key {_label(terminated)} is missing, so every end of an episode would count "
                f"as final, time limits too. Add it: a copy of {_label(done)}, if there are none."
            )
        action = batch.get(self._one_hot_at, None) if self._one_hot_at else None
        if action is not None and action.numel() == batch.numel():
            raise InputError(
                "The loss expects one_hot actions, and the batch has indices. Make the policy and "
                "the loss with action_space='categorical'."
            )


def without_absent(batch: TensorDictBase) -> TensorDictBase:
    """A group's transitions, with zeros for absent agents, and a mask that tells the loss."""
    present, batch = batch[PRESENT].bool().squeeze(-1), batch.copy()
    visible = batch["next", PRESENT].bool().squeeze(-1)
    masks = {"observation": present, ("next", "observation"): visible}
    # A sampled action stays with its log-probability, or their ratio would skew the metrics.
    masks |= {} if "action_log_prob" in batch else {"action": present}
    masks |= {("next", name): present for name in ("reward", "done", "terminated")}
    for key, mask in masks.items():
        value = batch[key]
        batch[key] = torch.where(expand_as_right(mask, value), value, torch.zeros_like(value))
    batch[COUNTED] = present
    if "priority_weight" in batch:  # a stock loss that has both weights and a mask can't be traced
        batch["priority_weight"] = (batch["priority_weight"][..., None] * present).clamp(min=1e-30)
    else:
        batch[REAL] = present
    return batch


@contextlib.contextmanager
def explain_missing_keys(place: str = "the input") -> Iterator[None]:
    """A module that asks for a key which isn't there has been given bad input."""
    try:
        yield
    except KeyError as error:
        cause = str(error.args[0] if error.args else "").rstrip(".")
        raise InputError(f"A key is missing from {place}: {cause}.") from error


def _keys_of(names: object, name: str) -> list[Path]:
    """A loss has a list of them for a composite action."""
    found = getattr(names, name, None) or []
    return list(map(path_of, found if isinstance(found, list) else [found]))


def tensors_of(data: TensorDictBase, noun: str) -> TensorDictBase:
    if not isinstance(data, TensorDictBase):
        raise InputError(
            f"The {noun} must be a TensorDict, such as TensorDict(observation=...), not "
            f"{type(data).__name__}."
        )
    entries = {
        name: value if isinstance(value, Tensor) else tensors_of(value, noun)
        for name, value in data.items()
        if isinstance(value, Tensor) or not is_non_tensor(value)
    }
    return as_tensordict(entries, data.batch_size)


def entry(data: TensorDictBase, key: Path, shape: tuple[int, ...]) -> Tensor:
    value = data.get(key, None)
    if not isinstance(value, Tensor):
        raise InputError(f"The key {_label(key)} is missing.")
    expected = [*data.batch_size, *shape]
    if list(value.shape) != expected:
        raise InputError(
            f"The key {_label(key)} has shape {list(value.shape)}, but with batch_size "
            f"{list(data.batch_size)} it must be {expected}."
        )
    return value


def _label(key: Path) -> str:
    return repr(key[0] if len(key) == 1 else key)
