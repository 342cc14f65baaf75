"""Whether experience is kept on the device, or is too large and stays on the host."""

import torch

from trl_agents._base.errors import notify
from trl_agents._torch import devices, tree
from trl_agents._torch.context import outside_transforms
from trl_agents._torch.tree import Nest


class Placed:
    """Tensors that were made on the CPU, as a run on each device gets them.

    Args:
        noun: Says what they are, in a notice.
        copies: How many of them the run will make.
    """

    def __init__(self, tensors: Nest, noun: str, copies: int = 1) -> None:
        self._on, self._noun = {devices.CPU: tensors}, noun
        self._size = copies * tree.size_in_bytes(tensors)

    def on(self, device: torch.device) -> Nest:
        home = devices.home(device)
        if home not in self._on:
            tensors = self._on[devices.CPU]
            with outside_transforms():
                self._on[home] = devices.moved(tensors, home) if self._fits(home) else tensors
        return tree.as_nest(self._on[home])

    def _fits(self, device: torch.device) -> bool:
        if self._size <= devices.bytes_for_data(device):
            return True
        notify(
            f"{self._noun} would take {self._size / 1e9:,.1f} GB, which is too much for {device}. "
            "It stays in the host's memory, and each batch is copied."
        )
        return False
