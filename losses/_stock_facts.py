"""Ways in which stock losses differ from one another, and which they don't declare."""

from torch import nn
from torchrl import objectives

_ABSOLUTE = (
    objectives.SACLoss,
    objectives.DiscreteSACLoss,
    objectives.CrossQLoss,
    objectives.TQCLoss,
    objectives.DistributionalDQNLoss,  # a cross-entropy, which is the priority as it stands
)


def reports_absolute_error(loss: nn.Module) -> bool:
    """Whether its "td_error" is absolute. That of most losses is squared."""
    return isinstance(loss, _ABSOLUTE)
