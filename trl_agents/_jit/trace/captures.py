"""Lets the body of a loop close over the rows of a `torch.vmap` that is under way around it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor, peek_interpreter_stack
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_map_only

from trl_agents._torch.context import layers
from trl_agents._torch.patches import Function, FunctionMode


class Captures(FunctionMode):
    """While a body is traced, puts a stand-in in the place of each such row."""

    def __init__(self) -> None:
        super().__init__()
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        args, kwargs = tree_map_only(Tensor, self.stand_in, (args, kwargs))
        return func(*args, **kwargs)

    def stand_in(self, tensor: Tensor) -> Tensor:
        if not is_functorch_wrapped_tensor(tensor):
            return tensor
        if peek_interpreter_stack() is not None:  # the body has a vmap of its own
            mode = proxy_tensor.get_proxy_mode()
            if mode and not proxy_tensor.has_proxy_slot(layers(tensor)[-1], mode.tracer):
                raise ValueError("a vmap inside a loop uses a tensor from outside the loop")
            return tensor
        if id(tensor) not in self._pairs:
            with torch._C.DisableTorchFunction(), proxy_tensor.disable_proxy_modes_tracing():
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            self._pairs[id(tensor)] = fake, tensor
        return self._pairs[id(tensor)][0]

    def original(self, tensor: Tensor) -> Tensor:
        return next((row for fake, row in self._pairs.values() if fake is tensor), tensor)
