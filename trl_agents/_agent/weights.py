"""Where a state's weights come from, and how they go back into modules."""

import copy
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.objectives import RNDLoss

from trl_agents._base.errors import InputError
from trl_agents._bind.inventory import Inventory
from trl_agents._bind.resetting import reset, reset_even_if_frozen
from trl_agents._torch import devices, generators
from trl_agents._torch.locks import LOCK
from trl_agents._torch.randomness import seed_of
from trl_agents._torch.tree import Path, by_path
from trl_agents.optim import Tensors
from trl_agents.random import Key

Initialization = Literal["fresh", "keep"] | Callable[[nn.Module], object]


class ModuleCopy:
    """A private copy of a module, which knows the name in the state of each of its tensors."""

    def __init__(self, module: nn.Module, inventory: Inventory) -> None:
        with LOCK:
            found = {path: inventory.name_of(tensor) for path, tensor in _tensors(module).items()}
            self._module = copy.deepcopy(module).cpu()
        self.names = {path: name for path, name in found.items() if name}

    def filled(self, values: Tensors) -> nn.Module:
        """A new copy with these values, on their device."""
        module = copy.deepcopy(self._module).to(devices.of(values))
        own = _tensors(module)
        for path, name in self.names.items():
            own[path].detach().copy_(values[name])
        return module

    def redrawn(self, initialize: Callable[[nn.Module], object]) -> dict[Path, Tensor]:
        done: set[nn.Module] = set()

        def once(part: nn.Module) -> None:
            if part not in done:  # networks may share layers
                done.add(part)
                initialize(part)

        module = copy.deepcopy(self._module).apply(once)
        return {path: tensor.detach().clone() for path, tensor in _tensors(module).items()}


class Initializer:
    """Makes the modules' tensors for a new state, from the modules as they were composed."""

    def __init__(
        self,
        inventory: Inventory,
        policy: nn.Module,
        how: Initialization,
        redraw: Sequence[nn.Module],
    ) -> None:
        if how not in ("fresh", "keep") and not callable(how):
            raise InputError(f"weights is 'fresh', 'keep' or a function of a module, not {how!r}.")
        self.inventory = inventory
        self.kept = {name: x.detach().cpu().clone() for name, x in inventory.originals.items()}
        self._initialize = how if callable(how) else reset if how == "fresh" else None
        self._networks = ModuleCopy(nn.ModuleList([*inventory.networks, policy]), inventory)
        self._ensembles = [(g, ModuleCopy(g.network, inventory)) for g in inventory.ensembles]
        targets = [x.target_network for x in inventory.modules if isinstance(x, RNDLoss)]
        frozen = [*_modules_in(redraw), *targets * (how == "fresh")]
        self._redrawn = [self._copy_of(module) for module in dict.fromkeys(frozen)]
        if how == "fresh":
            self._check_all_are_redrawn()

    def __call__(self, key: Key) -> Tensors:
        values = {name: value.clone() for name, value in self.kept.items()}
        if self._initialize is None and not self._redrawn:
            return values
        with torch.no_grad(), generators.private(seed_of(key)):
            if self._initialize is not None:
                values |= self._drawn(self._initialize)
            for copied in self._redrawn:
                drawn = copied.redrawn(reset_even_if_frozen)
                values |= {name: drawn[path] for path, name in copied.names.items()}
        sources = self.inventory.sources
        return values | {name: source.read(values).clone() for name, source in sources.items()}

    def _drawn(self, initialize: Callable[[nn.Module], object]) -> Tensors:
        drawn = self._networks.redrawn(initialize)
        values = {name: drawn[path] for path, name in self._networks.names.items()}
        for group, copied in self._ensembles:
            members = [copied.redrawn(initialize) for _ in range(*group.batch_size)]
            for path, slot in group.slots.items():
                if not slot.detached:
                    values[slot.name] = torch.stack([member[path] for member in members])
        return values

    def _copy_of(self, module: nn.Module) -> ModuleCopy:
        copied, name = ModuleCopy(module, self.inventory), type(module).__name__
        if not copied.names:
            raise InputError(f"redraw has a {name} whose weights neither loss nor policy holds.")
        if not any(hasattr(part, "reset_parameters") for part in module.modules()):
            raise InputError(f"redraw has a {name} with no reset_parameters. Give it one.")
        return copied

    def _check_all_are_redrawn(self) -> None:
        first, second = (self(torch.tensor(seed)) for seed in (0, 1))
        for name in self.inventory.names("params"):
            value = self.kept[name]
            constant = value.unique().numel() <= 1
            if (
                not constant
                and torch.equal(first[name], value)
                and torch.equal(second[name], value)
            ):
                raise InputError(
                    f"No reset_parameters redraws '{name}', so every seed would start from its "
                    "present value. Give its module one, or pass a function as `weights`."
                )


def write_back(inventory: Inventory, values: Tensors) -> None:
    with LOCK, torch.no_grad():
        for name, original in inventory.originals.items():
            original.copy_(values[name])
        for template, slot in inventory.ensemble_templates():
            template.copy_(values[slot.name][0])


def _modules_in(redraw: Sequence[nn.Module]) -> Sequence[nn.Module]:
    if not isinstance(redraw, list | tuple) or not all(isinstance(x, nn.Module) for x in redraw):
        raise InputError("redraw is a list of modules, such as [target_network].")
    return redraw


def _tensors(module: nn.Module) -> dict[Path, Tensor]:
    return by_path(TensorDict.from_module(module))
