"""Drawing one module's weights anew."""

import contextlib
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.utils import parametrize

_POWER_ITERATIONS = 15  # as many as a new spectral norm takes to find its weight's scale


def reset(module: nn.Module) -> None:
    """By its own `reset_parameters`. Frozen weights stay, and a frozen layer's statistics."""
    if reset_parameters := getattr(module, "reset_parameters", None):
        frozen = {x: x.clone() for part in module.modules() for x in _frozen(part)}
        _through_parametrizations(module, reset_parameters)
        for weight, value in frozen.items():
            weight.copy_(value)
    elif isinstance(module, nn.MultiheadAttention):
        nn.init.xavier_uniform_(module.in_proj_weight)


def _through_parametrizations(module: nn.Module, reset_parameters: Callable[[], object]) -> None:
    """`reset_parameters` draws the weight that a parametrization gives, not the one it keeps."""
    names = list(getattr(module, "parametrizations", ()))
    with parametrize.cached() if names else contextlib.nullcontext():
        reset_parameters()
        drawn = {name: getattr(module, name) for name in names}
    for name, weight in drawn.items():
        setattr(module, name, weight)
        for _ in range(_POWER_ITERATIONS):
            getattr(module, name)


def _frozen(layer: nn.Module) -> list[Tensor]:
    weights = list(layer.parameters(recurse=False))
    frozen: list[Tensor] = [weight for weight in weights if not weight.requires_grad]
    return [*frozen, *layer.buffers(recurse=False)] if len(frozen) == len(weights) > 0 else frozen


def reset_even_if_frozen(module: nn.Module) -> None:
    """For a copy: it is left unfrozen."""
    for weight in module.parameters():
        weight.requires_grad_(weight.is_floating_point())
    reset(module)
