"""Where a state's weights come from, and how they go back into modules."""

import copy
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from trl_agents._base.errors import InputError, notify
from trl_agents._base.keys import Key
from trl_agents._parts.optim import Tensors
from trl_agents._transforms.binding import LOCK
from trl_agents._transforms.inventory import Inventory
from trl_agents._transforms.randomness import seeded_generator
from trl_agents._transforms.tree import by_path

Initialization = Literal["fresh", "keep"] | Callable[[nn.Module], object]


class Initializer:
    """Makes the modules' tensors for a new state. The user's modules are only read."""

    def __init__(self, inventory: Inventory, policy: nn.Module, how: Initialization) -> None:
        if how not in ("fresh", "keep") and not callable(how):
            raise InputError(f"weights is 'fresh', 'keep' or a function of a module, not {how!r}.")
        self.inventory, self.how = inventory, how
        self.kept = {name: x.detach().cpu().clone() for name, x in inventory.originals.items()}
        self.networks = nn.ModuleList(dict.fromkeys([*inventory.networks, policy]))
        if how == "fresh":
            self._warn_of_weights_without_reset()

    def __call__(self, key: Key) -> Tensors:
        values = {name: value.clone() for name, value in self.kept.items()}
        if self.how == "keep":
            return values
        with LOCK, torch.no_grad(), seeded_generator(key.cpu()):
            for original, drawn in twins(self.networks, self._redrawn(self.networks)):
                if name := self.inventory.name_of(original):
                    values[name] = drawn.detach().clone()
            for group in self.inventory.ensembles:
                members = [_tensors(self._redrawn(group.network)) for _ in range(*group.batch_size)]
                for path, slot in group.slots.items():
                    if not slot.detached:
                        values[slot.name] = torch.stack([member[path] for member in members])
        sources = self.inventory.sources
        return values | {name: source.read(values).clone() for name, source in sources.items()}

    def _redrawn(self, module: nn.Module) -> nn.Module:
        result = copy.deepcopy(module).cpu()
        initialize = _reset if self.how == "fresh" else self.how
        done: set[nn.Module] = set()

        def once(part: nn.Module) -> None:
            if part not in done:  # networks may share layers
                done.add(part)
                initialize(part)  # type: ignore[operator]

        return result.apply(once)

    def _warn_of_weights_without_reset(self) -> None:
        first, second = (self(torch.tensor(seed)) for seed in (0, 1))
        for name in self.inventory.names("params"):
            value = self.kept[name]
            constant = value.unique().numel() <= 1
            if not constant and torch.equal(first[name], value) and torch.equal(second[name], value):
                notify(
                    f"No reset_parameters redraws '{name}', so every seed starts from its present "
                    "value. Give its module one, or pass a function as `weights`."
                )


def copy_with(module: nn.Module, inventory: Inventory, values: Tensors) -> nn.Module:
    """A copy of `module` that holds `values`, on their device."""
    with LOCK, torch.no_grad():
        result = copy.deepcopy(module).to(next(iter(values.values())).device)
        for original, twin in twins(module, result):
            if name := inventory.name_of(original):
                twin.copy_(values[name])
    return result


def write_back(inventory: Inventory, values: Tensors) -> None:
    with LOCK, torch.no_grad():
        for name, original in inventory.originals.items():
            original.copy_(values[name])
        for template, slot in inventory.ensemble_templates():
            template.copy_(values[slot.name][0])


def twins(module: nn.Module, its_copy: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    copies = _tensors(its_copy)
    return ((tensor, copies[path]) for path, tensor in _tensors(module).items())


def _tensors(module: nn.Module) -> dict[tuple[str, ...], Tensor]:
    return by_path(TensorDict.from_module(module))


def _reset(module: nn.Module) -> None:
    if reset := getattr(module, "reset_parameters", None):
        reset()
    elif isinstance(module, nn.MultiheadAttention):
        nn.init.xavier_uniform_(module.in_proj_weight)
