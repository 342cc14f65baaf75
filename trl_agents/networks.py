"""Networks to compose agents from."""

from trl_agents._parts.networks import Bounds, Dueling, Trunk, mlp

__all__ = ["Bounds", "Dueling", "Trunk", "mlp"]
