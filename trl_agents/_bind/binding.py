"""Runs stateful modules as pure functions, by swapping other tensors in for one call."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from trl_agents._bind import attributes
from trl_agents._bind.inventory import ROLES, Inventory
from trl_agents._bind.torchrl_patches import branch_free, own_modes
from trl_agents._torch import context, private, tree
from trl_agents._torch.locks import LOCK
from trl_agents._torch.patches import SET_DATA, Function, FunctionMode
from trl_agents._torch.private import DisableTorchFunction
from trl_agents._torch.tree import Nest


def module_tensors(state: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Every tensor of a state that a module may use, by name."""
    groups = (state.get(role, {}) for role in ROLES)
    return {name: value for group in groups for name, value in group.items()}


def with_values(state: Nest, values: Mapping[str, Tensor]) -> Nest:
    """`state` with the values that modules left in their tensors."""
    roles = [role for role in ("params", "buffers", "hyper") if role in state]
    return state | {r: {name: values.get(name, x) for name, x in state[r].items()} for r in roles}


@contextlib.contextmanager
def bound(
    inventory: Inventory, values: Mapping[str, Tensor], copy_buffers: bool = True
) -> Iterator[Callable[[], dict[str, Tensor]]]:
    """Put `values` in place of the modules' own tensors, and the modules back as they were after.

    Modules may change their buffers, so they get copies, unless `values` are copies already.
    Yields a function that reads those back.
    """
    used = dict(values) | {name: values[name].clone() for name in inventory.mutable if copy_buffers}

    def read_buffers() -> dict[str, Tensor]:
        current = {name: used[name] for name in inventory.mutable}
        for slot in inventory.slots:
            # Besides changing a buffer in place, a module may assign a new tensor to it.
            if slot.name in current and not slot.detached:
                now = getattr(slot.owner, slot.attribute)
                current[slot.name] = current[slot.name] if now is used[slot.name] else now
        return {name: value.detach() for name, value in current.items()}

    stateful = inventory.stateful
    if context.in_trace():  # it can leak into what was made since the inventory, too
        stateful = attributes.stateful_objects(inventory.modules)
    with LOCK, branch_free(), inventory.adapted(), attributes.restored(stateful):
        for slot in inventory.slots:
            owner = slot.owner
            table: Any = (
                owner._parameters if slot.attribute in owner._parameters else owner._buffers
            )
            table[slot.attribute] = slot.read(used)
        for group in inventory.groups:
            leaves = tree.from_paths((path, slot.read(used)) for path, slot in group.slots.items())
            # An instance attribute hides the registered module without unregistering it.
            vars(group.owner)[group.attribute] = tree.as_tensordict(
                leaves, group.batch_size
            ).lock_()
        yield read_buffers


@contextlib.contextmanager
def written_in(
    inventory: Inventory, values: Mapping[str, Tensor]
) -> Iterator[Callable[[], dict[str, Tensor]]]:
    """Copy `values` into the modules' own tensors for a while, and leave TorchRL as it is.

    It shares as little with `bound` as it can, so that each can be checked against the other.
    """
    originals = inventory.originals

    def write(tensors: Mapping[str, Tensor]) -> None:
        for name, original in originals.items():
            original.data.copy_(tensors[name])

    def read_buffers() -> dict[str, Tensor]:
        current = {name: originals[name] for name in inventory.mutable}
        for slot in inventory.slots:
            now = getattr(slot.owner, slot.attribute)
            if slot.name in current and inventory.name_of(now) != slot.name:
                current[slot.name] = now
        return {name: value.detach().clone() for name, value in current.items()}

    with LOCK, own_modes(), attributes.restored(attributes.stateful_objects(inventory.modules)):
        before = {name: original.detach().clone() for name, original in originals.items()}
        memory = {name: original.data for name, original in originals.items()}
        try:
            write(values)
            yield read_buffers
        finally:
            for name, original in originals.items():
                original.data = memory[name]  # a module may have assigned to `.data`
            write(before)


class DataAsCopy(FunctionMode):
    """Makes `weight.data = value` a copy into the weight. A trace wouldn't see it otherwise."""

    def call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        return Tensor.copy_(*args) if func == SET_DATA else func(*args, **kwargs)


def bind_first_members(inventory: Inventory, values: Mapping[str, Tensor]) -> None:
    """Inside `bound`, give each module that a loss made an ensemble of its first member."""
    stacks = {id(template): slot.name for template, slot in inventory.ensemble_templates()}
    for module in inventory.modules:
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if id(tensor) in stacks:
                    table[name] = values[stacks[id(tensor)]][0]  # type: ignore[assignment]


class Changes:
    """Tells which of some tensors are later written to or replaced, without reading them."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = dict(tensors)  # kept, so that their memory isn't used again
        self._marks = {name: self._mark(tensor) for name, tensor in tensors.items()}

    def among(self, now: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: x for name, x in now.items() if self._mark(x) != self._marks[name]}

    @staticmethod
    def _mark(tensor: Tensor) -> tuple[int, int]:
        with DisableTorchFunction():
            return private.identity(tensor.untyped_storage()), tensor._version


@contextlib.contextmanager
def in_place_of_forward(module: nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    before = {name: x for name, x in vars(module).items() if name == "forward"}
    vars(module)["forward"] = function
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update(before)


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while: no dropout, and BatchNorm reads its running statistics."""
    modes = [(part, part.training) for part in module.modules()]
    for part, _ in modes:
        part.training = False
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
