"""Optimizers for `compose`. A learning rate is a number or a schedule."""

from trl_agents._parts.optim import adam, adamw, rmsprop, sgd

__all__ = ["adam", "adamw", "rmsprop", "sgd"]
