"""Optimizers as pure functions. Each takes the same steps as its namesake in `torch.optim`."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trl_agents import schedules
from trl_agents._settings.fields import checked
from trl_agents.schedules import Scalar

__all__ = ["adam", "adamw", "rmsprop", "sgd"]

Tensors = dict[str, Tensor]
Hyper = Mapping[str, Tensor]
# (weight, gradient, its moments, hyperparameters, the step's number from 1) -> weight, moments
Rule = Callable[[Tensor, Tensor, Tensors, Hyper, Tensor], tuple[Tensor, Tensors]]


@dataclass(frozen=True)
class Optimizer:
    """A rule for one weight, the moments that it keeps, and the numbers that it reads."""

    name: str  # of its twin in torch.optim
    rule: Rule
    moments: tuple[str, ...]
    hyper: dict[str, Scalar]

    def init(self, weights: Tensors) -> dict[str, Any]:
        zeros = {
            moment: {name: torch.zeros_like(weight) for name, weight in weights.items()}
            for moment in self.moments
        }
        return {"count": torch.zeros((), dtype=torch.int64), **zeros}

    def update(
        self, weights: Tensors, gradients: Tensors, state: dict[str, Any], hyper: Hyper
    ) -> tuple[Tensors, dict[str, Any]]:
        """One step. A weight that has no gradient is left alone, moments and all."""
        if "max_grad_norm" in hyper:
            gradients = _clipped(gradients, hyper["max_grad_norm"])
        count = state["count"] + 1
        weights, moments = dict(weights), {name: dict(state[name]) for name in self.moments}
        for name, gradient in gradients.items():
            own = {moment: values[name] for moment, values in moments.items()}
            weights[name], own = self.rule(weights[name], gradient, own, hyper, count)
            for moment, value in own.items():
                moments[moment][name] = value
        return weights, {"count": count, **moments}


def adam(
    lr: Scalar = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    max_grad_norm: float | None = None,
) -> Optimizer:
    """Adam. `max_grad_norm` clips the gradient of all its weights together, before each step."""
    hyper = _hyper(lr, weight_decay, max_grad_norm) | {
        "beta1": checked("betas", betas[0], low=0, below=1),
        "beta2": checked("betas", betas[1], low=0, below=1),
        "eps": checked("eps", eps, low=0),
    }
    return Optimizer("Adam", _adam, ("mean", "square"), hyper)


def adamw(
    lr: Scalar = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    *,
    max_grad_norm: float | None = None,
) -> Optimizer:
    """Adam, with weight decay that doesn't pass through the moments."""
    plain = adam(lr, betas, eps, weight_decay, max_grad_norm=max_grad_norm)
    return Optimizer("AdamW", functools.partial(_adam, decoupled=True), plain.moments, plain.hyper)


def rmsprop(
    lr: Scalar = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    *,
    max_grad_norm: float | None = None,
) -> Optimizer:
    """RMSprop."""
    hyper = _hyper(lr, weight_decay, max_grad_norm, momentum) | {
        "alpha": checked("alpha", alpha, low=0, high=1),
        "eps": checked("eps", eps, low=0),
    }
    return Optimizer(
        "RMSprop", _rmsprop, ("square", "velocity") if momentum else ("square",), hyper
    )


def sgd(
    lr: Scalar = 1e-3,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    *,
    max_grad_norm: float | None = None,
) -> Optimizer:
    """Stochastic gradient descent."""
    hyper = _hyper(lr, weight_decay, max_grad_norm, momentum)
    return Optimizer("SGD", _sgd, ("velocity",) if momentum else (), hyper)


def _hyper(
    lr: Scalar, weight_decay: float, max_grad_norm: float | None, momentum: float = 0.0
) -> dict[str, Scalar]:
    """What is switched off is left out, and so costs nothing."""
    optional = {"weight_decay": weight_decay, "max_grad_norm": max_grad_norm, "momentum": momentum}
    used = {name: checked(name, value, above=0) for name, value in optional.items() if value}
    return {"lr": schedules.check("lr", lr, low=0), **used}


def _adam(
    weight: Tensor, gradient: Tensor, own: Tensors, h: Hyper, count: Tensor, decoupled: bool = False
) -> tuple[Tensor, Tensors]:
    if not decoupled:
        gradient = _with_decay(weight, gradient, h)
    elif "weight_decay" in h:
        weight = weight * (1 - h["lr"] * h["weight_decay"])
    mean = own["mean"] * h["beta1"] + gradient * (1 - h["beta1"])
    square = own["square"] * h["beta2"] + gradient * gradient * (1 - h["beta2"])
    # Both bias corrections are folded into scalars, which saves two passes over the weight.
    correction = (1 - h["beta2"] ** count).sqrt()
    rate = h["lr"] * correction / (1 - h["beta1"] ** count)
    step = mean * rate / (square.sqrt() + h["eps"] * correction)
    return weight - step, {"mean": mean, "square": square}


def _rmsprop(
    weight: Tensor, gradient: Tensor, own: Tensors, h: Hyper, count: Tensor
) -> tuple[Tensor, Tensors]:
    gradient = _with_decay(weight, gradient, h)
    square = own["square"] * h["alpha"] + gradient * gradient * (1 - h["alpha"])
    weight, moments = _descend(weight, gradient / (square.sqrt() + h["eps"]), own, h)
    return weight, {"square": square, **moments}


def _sgd(
    weight: Tensor, gradient: Tensor, own: Tensors, h: Hyper, count: Tensor
) -> tuple[Tensor, Tensors]:
    return _descend(weight, _with_decay(weight, gradient, h), own, h)


def _descend(weight: Tensor, direction: Tensor, own: Tensors, h: Hyper) -> tuple[Tensor, Tensors]:
    if "velocity" not in own:
        return weight - direction * h["lr"], {}
    velocity = own["velocity"] * h["momentum"] + direction
    return weight - velocity * h["lr"], {"velocity": velocity}


def _with_decay(weight: Tensor, gradient: Tensor, h: Hyper) -> Tensor:
    return gradient + weight * h["weight_decay"] if "weight_decay" in h else gradient


def _clipped(gradients: Tensors, max_norm: Tensor) -> Tensors:
    if not gradients:
        return gradients
    norm = functools.reduce(torch.add, ((g * g).sum() for g in gradients.values())).sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    return {name: gradient * scale for name, gradient in gradients.items()}
