"""Drawing one module's weights anew."""

from torch import nn


def reset(module: nn.Module) -> None:
    """By its own `reset_parameters`. Frozen weights stay."""
    if reset_parameters := getattr(module, "reset_parameters", None):
        frozen = {x: x.clone() for x in module.parameters() if not x.requires_grad}
        reset_parameters()
        for weight, value in frozen.items():
            weight.copy_(value)
    elif isinstance(module, nn.MultiheadAttention):
        nn.init.xavier_uniform_(module.in_proj_weight)


def reset_even_if_frozen(module: nn.Module) -> None:
    """For a copy: it is left unfrozen."""
    for weight in module.parameters():
        weight.requires_grad_(weight.is_floating_point())
    reset(module)
