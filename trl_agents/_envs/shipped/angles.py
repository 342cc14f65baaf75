"""Angles that stay small, so that float32 keeps them precise however often a joint turns."""

import math

from torch import Tensor


def wrapped(angle: Tensor) -> Tensor:
    """The same direction, from -pi to pi. Unlike `%`, this doesn't round an angle in that range."""
    return angle - math.tau * (angle / math.tau).round()
