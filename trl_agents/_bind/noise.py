"""Layers that keep noise in buffers until `reset_noise` is called, as `NoisyLinear` does."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrl.modules import NoisyLinear

from trl_agents import random
from trl_agents._base import streams
from trl_agents._base.errors import InputError
from trl_agents._bind.binding import bound
from trl_agents._bind.inventory import Inventory, Slot
from trl_agents._torch.randomness import KeyedRandomness


class _Use(NamedTuple):
    """A layer with one set of its tensors: its own, a target's, or an ensemble's."""

    layer: nn.Module
    slots: dict[str, Slot]
    members: tuple[int, ...]


class KeptNoise:
    """The noisy layers of a loss and its policy."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.layers = [module for module in inventory.modules if is_noisy(module)]
        uses = [
            _Use(layer, {s.attribute: s for s in inventory.slots if s.owner is layer}, ())
            for layer in self.layers
        ]
        for group in inventory.groups:
            online = group.attribute.removeprefix("target_").removesuffix("_params")
            for name, layer in vars(group.owner).get(online, nn.Module()).named_modules():
                if layer in self.layers:
                    own = {p[-1]: s for p, s in group.slots.items() if ".".join(p[:-1]) == name}
                    uses.append(_Use(layer, own, tuple(group.batch_size)))
        self._uses: list[_Use] = []
        self.names: set[str] = set()  # of the buffers that hold noise
        for use in uses:
            names = {slot.name for name, slot in use.slots.items() if name in use.layer._buffers}
            if names - self.names:
                self._uses.append(use)
                self.names |= names
        for module in inventory.modules:
            if hasattr(module, "reset_noise") and not any(map(is_noisy, module.modules())):
                raise InputError(
                    f"Nothing would call {type(module).__name__}.reset_noise, as it has no "
                    "buffers. Keep its noise in buffers, or draw it in `forward`."
                )

    def redrawn(self, values: Mapping[str, Tensor], key: random.Key) -> dict[str, Tensor]:
        """`values` with new noise: targets and an ensemble's members each get their own."""
        if not self._uses:
            return dict(values)
        drawn: dict[str, Tensor] = {}
        draws = KeyedRandomness(random.fold_in(key, streams.LAYER_NOISE))
        with bound(self._inventory, values), torch.no_grad(), draws:
            for use in self._uses:
                members = [_reset(use, values, k) for k in range(math.prod(use.members))]
                for name in members[0]:
                    stack = torch.stack([member[name] for member in members])
                    drawn[name] = stack.reshape(values[name].shape)
        return {**values, **drawn}

    def switched_on(self) -> contextlib.AbstractContextManager[None]:
        """Inside `bound`, which undoes it. A loss's greedy mode would hide the noise otherwise."""
        return self._switched_on() if self.layers else contextlib.nullcontext()

    @contextlib.contextmanager
    def _switched_on(self) -> Iterator[None]:
        for layer in self.layers:
            layer.training = True
        stock = {x: x._use_exploration_type for x in self.layers if isinstance(x, NoisyLinear)}
        try:
            for layer in stock:
                layer._use_exploration_type = False
            yield
        finally:
            for layer, before in stock.items():
                layer._use_exploration_type = before


def is_noisy(module: nn.Module) -> bool:
    return hasattr(module, "reset_noise") and any(True for _ in module.buffers(recurse=False))


def _reset(use: _Use, values: Mapping[str, Tensor], member: int) -> dict[str, Tensor]:
    layer = use.layer
    for name, slot in use.slots.items():
        table = layer._buffers if name in layer._buffers else layer._parameters
        value = slot.read(values)
        table[name] = (value[member] if use.members else value).clone()  # type: ignore[assignment]
    layer.reset_noise()  # type: ignore[operator]
    buffers = dict(layer.named_buffers(recurse=False))
    return {slot.name: buffers[name] for name, slot in use.slots.items() if name in buffers}
