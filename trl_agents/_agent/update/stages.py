"""Stages: a user's own code, anywhere among the phases of an update."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field

import torch
from tensordict import TensorDict, TensorDictBase

from trl_agents import random
from trl_agents._agent.batches import explain_missing_keys, tensors_of
from trl_agents._agent.update import reporting
from trl_agents._agent.update.skipping import when_due
from trl_agents._base import streams
from trl_agents._base.errors import InputError
from trl_agents._bind.binding import DataAsCopy, bind_first_members, bound, module_tensors
from trl_agents._bind.inventory import Inventory
from trl_agents._envs.batch import REWARD
from trl_agents._jit import part
from trl_agents._settings.fields import checked
from trl_agents._torch import tree
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.tree import Nest
from trl_agents.optim import Tensors
from trl_agents.random import Key


@dataclass(frozen=True, eq=False)
class Stage:
    """A pure function among the phases: `state, batch = function(state, batch, key)`.

    It may also return a dict of metrics, of which any that isn't a scalar is summarised. Inside it
    the composed modules hold the state's weights, so it can call them. It gets copies, which it
    may change in place.

    Stages before the first phase get the batch as it was stored: a rollout is in time order, and
    has no advantages yet. Later ones get it as the loss does.

    Args:
        every: Take effect only on each `every`-th update.
        init: Makes a state of its own from a key: a tensor, or a dict of them. That is kept in
            `state["stages", name]`.
        hyper: Numbers that members may differ in, kept in `state["hyper", "name.number"]`.
        prepared: Get the batch as the loss does, even before the first phase: with its
            observations normalised, and with advantages if the loss needs them.
        name: By default the function's.

    Example:
        >>> def halve_rewards(state, batch, key):
        ...     return state, batch.set(("next", "reward"), batch["next", "reward"] / 2)
        >>> phases = [ta.Stage(halve_rewards), ta.Phase(None, None, ta.optim.adam())]
    """

    function: Callable[[TensorDict, TensorDictBase, Key], tuple[object, ...]]
    _: KW_ONLY
    every: int = 1
    init: Callable[[Key], object] | None = None
    hyper: Mapping[str, float] = field(default_factory=dict)
    prepared: bool = False
    name: str = ""

    def __post_init__(self) -> None:
        if not callable(self.function) or not (self.init is None or callable(self.init)):
            raise InputError("A Stage takes a function of state, batch and key, and one as `init`.")
        default = getattr(self.function, "__name__", type(self.function).__name__)
        object.__setattr__(self, "name", self.name or default)
        object.__setattr__(self, "every", checked("every", self.every, int, low=1))
        object.__setattr__(self, "hyper", {n: checked(n, x) for n, x in self.hyper.items()})


class StageRunner:
    """A stage, tied to the tensors of one loss. `number` counts the stages before it."""

    def __init__(self, stage: Stage, number: int, inventory: Inventory) -> None:
        self.stage, self._number, self._inventory = stage, number, inventory
        self._noun = f"the stage '{stage.name}'"

    @property
    def hyper(self) -> dict[str, float]:
        return {f"{self.stage.name}.{name}": x for name, x in self.stage.hyper.items()}

    def init(self, key: Key) -> Nest:
        """Its entry of the state's "stages", if it has one."""
        if self.stage.init is None:
            return {}
        key = self._key(key)
        with KeyedRandomness(random.fold_in(key, streams.IMPLICIT)):
            leaves, structure = tree.flatten({self.stage.name: self.stage.init(key)}, numbers=True)
        if not leaves or structure.constants():
            raise InputError(f"The init of {self._noun} must give a tensor, or a dict of them.")
        return tree.from_paths(zip(structure.paths(), leaves, strict=True))

    def __call__(
        self, state: Nest, batch: TensorDictBase, key: Key
    ) -> tuple[Nest, TensorDictBase, Tensors]:
        key, every = self._key(key), self.stage.every
        if every == 1:
            return self._run(state, batch, key)

        def work(before: Nest) -> tuple[Nest, Tensors]:
            rows = TensorDict(before["rows"], batch.batch_size)
            after, changed, metrics = self._run(before["state"], rows, key)
            noun = f"With `every`, the batch of {self._noun}"
            return {"state": after, "rows": self._like(before["rows"], changed, noun)}, metrics

        both = {"state": state, "rows": tree.as_nest(batch)}
        both, metrics = when_due(self, every, state["counters"]["updates"], work, both)
        return both["state"], TensorDict(both["rows"], batch.batch_size), metrics

    def _run(
        self, state: Nest, batch: TensorDictBase, key: Key
    ) -> tuple[Nest, TensorDictBase, Tensors]:
        inventory, given = self._inventory, tree.map_leaves(torch.clone, state)
        values = module_tensors(given)
        with (
            bound(inventory, values, copy_buffers=False) as read_buffers,
            KeyedRandomness(random.fold_in(key, streams.IMPLICIT)),
            explain_missing_keys(f"the input of {self._noun}"),
            DataAsCopy(),
            part(self._noun),
        ):
            bind_first_members(inventory, values)
            result = self.stage.function(TensorDict(given, []), batch.clone(), key)
            buffers = read_buffers()
        if not (
            isinstance(result, tuple)
            and len(result) in (2, 3)
            and all(isinstance(x, TensorDictBase) for x in result[:2])
        ):
            raise InputError(
                f"The stage '{self.stage.name}' must return (state, batch), or (state, batch, "
                "metrics). The first two are TensorDicts."
            )
        after = self._like(state, result[0], f"The state that {self._noun} returns")
        for role in {"buffers", "hyper"} & after.keys():  # a module may have replaced its buffer
            untouched = [n for n, x in after[role].items() if n in buffers and x is values[n]]
            after[role] |= {name: buffers[name] for name in untouched}
        changed = tensors_of(result[1], "batch")
        self._check_rewards(batch, changed)
        return after, changed, self._metrics(*result[2:])

    def _check_rewards(self, before: TensorDictBase, after: TensorDictBase) -> None:
        """A bonus that lacks the reward's last axis broadcasts to a square."""
        if REWARD in before and REWARD in after:
            old, new = (x[REWARD].shape[x.ndim :] for x in (before, after))
            if old != new and new == after.batch_size[-1:] != (1,):
                raise InputError(
                    f"The rewards that {self._noun} returns have the shape "
                    f"{list(after[REWARD].shape)}, and it got {list(before[REWARD].shape)}."
                )

    def _like(self, model: Nest, nest: TensorDictBase, noun: str) -> Nest:
        leaves, structure = tree.flatten(model)
        found: Nest = tree.unflatten(
            tree.Template(leaves, structure, noun).leaves_of(nest), structure
        )
        return found

    def _metrics(self, metrics: object = None) -> Tensors:
        leaves, structure = tree.flatten({} if metrics is None else metrics, numbers=True)
        named = isinstance(metrics, dict | TensorDictBase | None) and not structure.constants()
        if not named:
            raise InputError(f"The metrics of {self._noun} must be a dict of tensors or numbers.")
        return reporting.as_numbers(zip(structure.paths(), leaves, strict=True))

    def _key(self, key: Key) -> Key:
        return random.fold_in(random.fold_in(key, streams.STAGES), self._number)
