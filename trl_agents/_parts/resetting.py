"""Drawing one module's weights anew."""

from torch import Tensor, nn


def reset(module: nn.Module) -> None:
    """By its own `reset_parameters`. Frozen weights stay, and a frozen layer's statistics."""
    if reset_parameters := getattr(module, "reset_parameters", None):
        frozen = {x: x.clone() for part in module.modules() for x in _frozen(part)}
        reset_parameters()
        for weight, value in frozen.items():
            weight.copy_(value)
    elif isinstance(module, nn.MultiheadAttention):
        nn.init.xavier_uniform_(module.in_proj_weight)


def _frozen(layer: nn.Module) -> list[Tensor]:
    weights = list(layer.parameters(recurse=False))
    frozen: list[Tensor] = [weight for weight in weights if not weight.requires_grad]
    return [*frozen, *layer.buffers(recurse=False)] if len(frozen) == len(weights) > 0 else frozen


def reset_even_if_frozen(module: nn.Module) -> None:
    """For a copy: it is left unfrozen."""
    for weight in module.parameters():
        weight.requires_grad_(weight.is_floating_point())
    reset(module)
