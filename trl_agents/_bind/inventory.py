"""Finds every tensor of a loss and its policy, names each once, and notes where it is used."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from trl_agents._base.errors import InputError
from trl_agents._bind import attributes
from trl_agents._torch.tree import Path, by_path

Role = Literal["params", "targets", "buffers", "hyper"]
ROLES: tuple[Role, ...] = get_args(Role)

_NOT_NETWORKS = (TensorDictParams, ValueEstimatorBase)


@dataclass(frozen=True)
class Slot:
    """One place where a named tensor is used. Shared weights have several."""

    owner: nn.Module
    attribute: str
    name: str
    shape: torch.Size
    detached: bool

    def read(self, values: Mapping[str, Tensor]) -> Tensor:
        value = values[self.name]
        return value.detach().expand(self.shape) if self.detached else value


@dataclass(frozen=True)
class ParamsGroup:
    """A loss's `*_params`: the weights of one network, or of an ensemble of its copies."""

    owner: nn.Module
    attribute: str
    batch_size: torch.Size
    slots: dict[Path, Slot]

    @property
    def network(self) -> Any:
        """The module that runs with these weights. None for a target."""
        return vars(self.owner).get(self.attribute.removesuffix("_params"))


class Inventory:
    """The tensors of `loss` and `policy`. Two that share memory are one, and stay tied.

    Attributes:
        adapted: What else is changed about the modules while they are bound.
    """

    adapted: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def __init__(self, loss: nn.Module, policy: nn.Module) -> None:
        if isinstance(loss, LossModule) and loss.default_value_estimator is not None:
            with contextlib.suppress(NotImplementedError):
                _ = loss.value_estimator  # made on first use, and it holds gamma
        self.originals: dict[str, Tensor] = {}
        self.roles: dict[str, Role] = {}
        self.slots: list[Slot] = []
        self.groups: list[ParamsGroup] = []
        self.sources: dict[str, Slot] = {}  # for each tensor of a target network, what it follows
        self._names: dict[Hashable, str] = {}

        of_loss = dict(_modules(loss, ""))
        # The loss may have a child of that name, which is no reason to lose either.
        prefix = "policy." if of_loss.get("policy.", policy) is policy else "acting_policy."
        owners = of_loss | dict(_modules(policy, prefix))
        groups = {name: m for name, m in owners.items() if isinstance(m, TensorDictParams)}
        plain = {name: m for name, m in owners.items() if name not in groups}
        # Trained weights are named first, so that their detached views are recognised.
        for trained in (True, False):
            for label, tensor in _labelled(groups, plain):
                if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
                    raise InputError(
                        f"The weight '{label}' has a hook, which its copies in a state wouldn't. "
                        "Change its gradient in an optimizer of your own, or in `forward`."
                    )
                if tensor.requires_grad == trained:
                    self._add(label, tensor)
        for prefix, params in groups.items():
            parent, _, attribute = prefix.removesuffix(".").rpartition(".")
            owner = owners[f"{parent}." if parent else ""]
            slots = {path: self._slot(owner, attribute, x) for path, x in by_path(params).items()}
            self.groups.append(ParamsGroup(owner, attribute, params.batch_size, slots))
        self._link_targets()
        held = {name: m for name, m in plain.items() if name in of_loss}
        self.of_loss = {self.name_of(tensor) for _, tensor in _labelled(groups, held)}

        # A loss keeps its networks unregistered, and calls them with its `*_params`.
        hidden = [x for m in plain.values() for x in vars(m).values() if isinstance(x, nn.Module)]
        everything = [*plain.values(), *(part for x in hidden for _, part in _modules(x, ""))]
        children = [x for x in loss.children() if not isinstance(x, _NOT_NETWORKS)]
        self.networks = [g.network for g in self.groups if g.network is not None] + children
        self.ensembles = [g for g in self.groups if g.batch_size and g.network is not None]
        self.modules = [m for m in dict.fromkeys(everything) if not isinstance(m, TensorDictParams)]
        for module in self.modules:
            for attribute, tensor in _own_tensors(module):
                if self.name_of(tensor) is not None:
                    self.slots.append(self._slot(module, attribute, tensor))
        self._find_hyperparameters()
        self.mutable = self.names("buffers") + self.names("hyper")
        self.stateful = attributes.stateful_objects(self.modules)

    def __getstate__(self) -> dict[str, Any]:
        """Without what depends on addresses, or on what a module leaves out of its own pickle."""
        return {name: x for name, x in vars(self).items() if name not in ("_names", "stateful")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._names = {_identity(tensor): name for name, tensor in self.originals.items()}
        self.stateful = attributes.stateful_objects(self.modules)

    def names(self, role: Role) -> list[str]:
        return sorted(name for name, its_role in self.roles.items() if its_role == role)

    def name_of(self, tensor: Tensor) -> str | None:
        expanded = tensor.ndim > 0 and len(tensor) > 0 and tensor.stride(0) == 0
        return self._names.get(_identity(tensor)) or (self.name_of(tensor[0]) if expanded else None)

    def holding_modules(self) -> dict[str, object]:
        """The children that have tensors, as they are now. One may have been replaced."""
        return {
            f"{type(parent).__name__}.{name}@{k}": child
            for k, parent in enumerate(self.modules)
            for name, child in parent.named_children()
            if any(True for _, part in _modules(child, "") for _ in _own_tensors(part))
        }

    def ensemble_templates(self) -> Iterator[tuple[Tensor, Slot]]:
        """The tensors of the modules that a loss made ensembles of, each with its stack."""
        for group in self.ensembles:
            for path, tensor in by_path(TensorDict.from_module(group.network)).items():
                if not group.slots[path].detached:
                    yield tensor, group.slots[path]

    def _add(self, label: str, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"'{label}' is still lazy. Run one batch through its module first.")
        if not tensor.is_meta and self.name_of(tensor) is None:
            while label in self.originals:
                label += "_"
            self._names[_identity(tensor)] = label
            self.originals[label] = tensor
            self.roles[label] = "params" if tensor.requires_grad else "buffers"

    def _slot(self, owner: nn.Module, attribute: str, tensor: Tensor) -> Slot:
        name = self.name_of(tensor)
        assert name is not None
        original = self.originals[name]
        is_view = tensor.requires_grad != original.requires_grad or tensor.shape != original.shape
        return Slot(owner, attribute, name, tensor.shape, is_view)

    def _link_targets(self) -> None:
        by_place = {(group.owner, group.attribute): group for group in self.groups}
        for group in self.groups:
            online = by_place.get((group.owner, group.attribute.removeprefix("target_")), group)
            for path, slot in group.slots.items():
                source = online.slots[path]
                if source.name != slot.name:
                    self.sources[slot.name] = source
                    # TorchRL's updaters move trained weights only, and leave buffers alone.
                    if self.roles[source.name] == "params" and not source.detached:
                        self.roles[slot.name] = "targets"

    def _find_hyperparameters(self) -> None:
        for slot in self.slots:
            tensor = self.originals[slot.name]
            of_objective = isinstance(slot.owner, LossModule | ValueEstimatorBase)
            if of_objective and not tensor.ndim and self.roles[slot.name] == "buffers":
                self.roles[slot.name] = "hyper"


def _modules(root: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    yield prefix, root
    if not isinstance(root, TensorDictParams):
        for name, child in root.named_children():
            yield from _modules(child, f"{prefix}{name}.")


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None:
            yield name, tensor


def _labelled(
    groups: Mapping[str, TensorDictParams], plain: Mapping[str, nn.Module]
) -> Iterator[tuple[str, Tensor]]:
    for prefix, params in groups.items():
        for path, tensor in by_path(params).items():
            yield ".".join((prefix.removesuffix("_params.").removesuffix("."), *path)), tensor
    for prefix, module in plain.items():
        for name, tensor in _own_tensors(module):
            yield prefix.removeprefix("_value_estimator.") + name, tensor


def _identity(tensor: Tensor) -> Hashable:
    if tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.device
