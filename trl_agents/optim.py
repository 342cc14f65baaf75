"""Optimizers as pure functions. Each takes the same steps as its namesake in `torch.optim`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from trl_agents import schedules
from trl_agents._base.errors import InputError
from trl_agents._settings.fields import checked
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents.schedules import Hyper, Scalar

__all__ = ["Optimizer", "adam", "adamw", "rmsprop", "sgd"]

Tensors = dict[str, Tensor]
# (weight, gradient, its moments) -> weight, moments
Step = Callable[[Tensor, Tensor, Tensors], tuple[Tensor, Tensors]]
# (hyperparameters, the step's number from 1) -> that step. What all weights share is computed once.
Rule = Callable[[Hyper, Tensor], Step]

_NEARLY_ONE = 0.99999997  # in float32, anything above is 1


class Optimizer(Protocol):
    """Two pure functions. Weights and gradients are dicts of tensors, by name.

    It may also have `hyper`, a dict of numbers and schedules. `update` gets their present values.
    """

    def init(self, weights: Tensors, /) -> Any:
        """Its first state: any nest of tensors."""

    def update(
        self, weights: Tensors, gradients: Tensors, state: Any, hyper: Hyper, /
    ) -> tuple[Tensors, Any]:
        """The weights and the state after one step."""


@dataclass(frozen=True)
class BuiltinOptimizer:
    """A rule for one weight, the moments that it keeps, and the numbers that it reads."""

    may_draw: ClassVar[bool] = False

    name: str  # of its twin in torch.optim
    rule: Rule
    moments: tuple[str, ...]
    hyper: dict[str, Scalar]

    @property
    def switches(self) -> dict[str, bool]:
        """Its twin's options that aren't numbers, where they are on."""
        return {x: True for x in getattr(self.rule, "keywords", ()) if x != "decoupled"}

    def init(self, weights: Tensors) -> Nest:
        zeros = {
            moment: {name: torch.zeros_like(weight) for name, weight in weights.items()}
            for moment in self.moments
        }
        return {"count": torch.zeros((), dtype=torch.int64), **zeros}

    def update(
        self,
        weights: Tensors,
        gradients: Tensors,
        state: Nest,
        hyper: Hyper,
        norm: Tensor | None = None,
    ) -> tuple[Tensors, Nest]:
        """One step. A weight that has no gradient is left alone, moments and all.

        `norm` is that of the gradients, if the caller has it.
        """
        if "max_grad_norm" in hyper and gradients:
            norm = norm_of(gradients) if norm is None else norm
            scale = (hyper["max_grad_norm"] / (norm + 1e-6)).clamp(max=1)
            gradients = {name: gradient * scale for name, gradient in gradients.items()}
        count = state["count"] + 1
        step = self.rule(hyper, count)
        weights, by_moment = dict(weights), {name: dict(state[name]) for name in self.moments}
        for name, gradient in gradients.items():
            moments = {moment: values[name] for moment, values in by_moment.items()}
            weights[name], moments = step(weights[name], gradient, moments)
            for moment, value in moments.items():
                by_moment[moment][name] = value
        return weights, {"count": count, **by_moment}


def adam(
    lr: Scalar = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    max_grad_norm: float | None = None,
    amsgrad: bool = False,
    maximize: bool = False,
) -> BuiltinOptimizer:
    """Adam (Kingma and Ba, 2015): `w -= lr * m / (sqrt(v) + eps)`.

    `m` and `v` are the bias-corrected running means of the gradient and of its square. With
    `amsgrad`, `v` is the largest so far. In every optimizer here, `max_grad_norm` first clips the
    gradient of all its weights together, and `maximize` negates it.

    Example:
        >>> optimizer = ta.optim.adam(ta.schedules.linear(3e-4, 0, "100%"), max_grad_norm=0.5)
    """
    hyper = _hyper(lr, weight_decay, max_grad_norm) | {
        "beta1": checked("betas", betas[0], low=0, below=_NEARLY_ONE),
        "beta2": checked("betas", betas[1], low=0, below=_NEARLY_ONE),
        "eps": checked("eps", eps, low=0),
    }
    moments = ("mean", "square", "largest") if amsgrad else ("mean", "square")
    return BuiltinOptimizer(
        "Adam", _with(_adam, amsgrad=amsgrad, maximize=maximize), moments, hyper
    )


def adamw(
    lr: Scalar = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    *,
    max_grad_norm: float | None = None,
    amsgrad: bool = False,
    maximize: bool = False,
) -> BuiltinOptimizer:
    """AdamW (Loshchilov and Hutter, 2019): `w *= 1 - lr * weight_decay`, then Adam's step."""
    plain = adam(lr, betas, eps, weight_decay, max_grad_norm=max_grad_norm, amsgrad=amsgrad)
    rule = _with(_adam, decoupled=True, amsgrad=amsgrad, maximize=maximize)
    return BuiltinOptimizer("AdamW", rule, plain.moments, plain.hyper)


def rmsprop(
    lr: Scalar = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    *,
    max_grad_norm: float | None = None,
    centered: bool = False,
    maximize: bool = False,
) -> BuiltinOptimizer:
    """RMSprop (Tieleman and Hinton, 2012): `w -= lr * g / (sqrt(v) + eps)`.

    `v` is the running mean of the gradient's square, of which each step keeps the share `alpha`.
    With `centered`, the square of the gradient's running mean is taken from it.
    """
    hyper = _hyper(lr, weight_decay, max_grad_norm, momentum) | {
        "alpha": checked("alpha", alpha, low=0, high=1),
        "eps": checked("eps", eps, low=0),
    }
    moments = ("square", *["velocity"] * bool(momentum), *["mean"] * bool(centered))
    rule = _with(_rmsprop, centered=centered, maximize=maximize)
    return BuiltinOptimizer("RMSprop", rule, moments, hyper)


def sgd(
    lr: Scalar = 1e-3,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    *,
    max_grad_norm: float | None = None,
    dampening: float = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
) -> BuiltinOptimizer:
    """Stochastic gradient descent: `v = momentum * v + g`, then `w -= lr * v`.

    After the first step, `v` gets only `(1 - dampening) * g`. With `nesterov`, the step is
    `lr * (momentum * v + g)`.
    """
    if nesterov and (dampening or not momentum):
        raise InputError("nesterov needs a momentum, and no dampening.")
    hyper = _hyper(lr, weight_decay, max_grad_norm, momentum)
    hyper |= {"dampening": checked("dampening", dampening)} if dampening and momentum else {}
    rule = _with(_sgd, nesterov=nesterov, maximize=maximize)
    return BuiltinOptimizer("SGD", rule, ("velocity",) if momentum else (), hyper)


def _with(rule: Callable[..., Step], **switches: bool) -> Rule:
    on = {name: True for name, value in switches.items() if checked(name, value, bool)}
    return functools.partial(rule, **on) if on else rule


def _hyper(
    lr: Scalar, weight_decay: float, max_grad_norm: float | None, momentum: float = 0.0
) -> dict[str, Scalar]:
    """What is switched off is left out, and so costs nothing."""
    optional = {"weight_decay": weight_decay, "max_grad_norm": max_grad_norm, "momentum": momentum}
    used = {name: checked(name, value, above=0) for name, value in optional.items() if value}
    return {"lr": schedules.check("lr", lr, low=0), **used}


def _adam(
    hyper: Hyper,
    count: Tensor,
    decoupled: bool = False,
    amsgrad: bool = False,
    maximize: bool = False,
) -> Step:
    beta1, beta2 = hyper["beta1"], hyper["beta2"]
    share1, share2 = 1 - beta1, 1 - beta2
    # Both bias corrections are folded into scalars, which saves two passes over the weight.
    correction = (1 - beta2**count).sqrt()
    rate, eps = hyper["lr"] * correction / (1 - beta1**count), hyper["eps"] * correction
    shrinks = decoupled and "weight_decay" in hyper
    kept = 1 - hyper["lr"] * hyper["weight_decay"] if shrinks else None

    def step(weight: Tensor, gradient: Tensor, moments: Tensors) -> tuple[Tensor, Tensors]:
        gradient = -gradient if maximize else gradient
        if kept is None:
            gradient = _with_decay(weight, gradient, hyper)
        else:
            weight = weight * kept
        mean = moments["mean"] * beta1 + gradient * share1
        square = moments["square"] * beta2 + gradient * gradient * share2
        moved = {"mean": mean, "square": square}
        if amsgrad:
            square = moved["largest"] = torch.maximum(moments["largest"], square)
        return weight - mean * rate / (square.sqrt() + eps), moved

    return step


def _rmsprop(hyper: Hyper, count: Tensor, centered: bool = False, maximize: bool = False) -> Step:
    alpha, share = hyper["alpha"], 1 - hyper["alpha"]

    def step(weight: Tensor, gradient: Tensor, moments: Tensors) -> tuple[Tensor, Tensors]:
        gradient = _with_decay(weight, -gradient if maximize else gradient, hyper)
        square = moments["square"] * alpha + gradient * gradient * share
        moved = {"square": square}
        if centered:
            mean = moved["mean"] = moments["mean"] * alpha + gradient * share
            square = square - mean * mean
        direction = gradient / (square.sqrt() + hyper["eps"])
        if "velocity" in moments:
            direction = moved["velocity"] = moments["velocity"] * hyper["momentum"] + direction
        return weight - direction * hyper["lr"], moved

    return step


def _sgd(hyper: Hyper, count: Tensor, nesterov: bool = False, maximize: bool = False) -> Step:
    share = 1 - hyper["dampening"] * (count > 1) if "dampening" in hyper else None

    def step(weight: Tensor, gradient: Tensor, moments: Tensors) -> tuple[Tensor, Tensors]:
        gradient = _with_decay(weight, -gradient if maximize else gradient, hyper)
        if "velocity" not in moments:
            return weight - gradient * hyper["lr"], {}
        added = gradient if share is None else gradient * share
        velocity = moments["velocity"] * hyper["momentum"] + added
        direction = velocity * hyper["momentum"] + gradient if nesterov else velocity
        return weight - direction * hyper["lr"], {"velocity": velocity}

    return step


def _with_decay(weight: Tensor, gradient: Tensor, hyper: Hyper) -> Tensor:
    return gradient + weight * hyper["weight_decay"] if "weight_decay" in hyper else gradient


def norm_of(gradients: Tensors) -> Tensor:
    """The Euclidean norm of one or more, taken together."""
    return functools.reduce(torch.add, ((g * g).sum() for g in gradients.values())).sqrt()


class UserOptimizer:
    """A user's optimizer, with the count of steps that schedules read, and its results checked."""

    may_draw = True

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._name = optimizer, type(optimizer).__name__
        given = getattr(optimizer, "hyper", {})
        self.hyper = {name: schedules.check(name, scalar) for name, scalar in given.items()}

    def init(self, weights: Tensors) -> Nest:
        leaves, structure = self._first(tree.map_leaves(torch.clone, weights))
        kept = dict(zip(_names(structure), leaves, strict=True))
        return {"count": torch.zeros((), dtype=torch.int64)} | ({"state": kept} if kept else {})

    def update(
        self, weights: Tensors, gradients: Tensors, state: Nest, hyper: Hyper, _norm: Tensor
    ) -> tuple[Tensors, Nest]:
        """It gets copies, and zeros as the gradient of a weight that has none."""
        first, structure = self._first(weights)  # for the form of its state
        names, copies = _names(structure), tree.map_leaves(torch.clone, weights)
        gradients = {n: gradients.get(n, torch.zeros_like(x)).clone() for n, x in weights.items()}
        before = tree.unflatten((state["state"][name].clone() for name in names), structure)
        result = self._optimizer.update(copies, gradients, before, hyper)
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"{self._name}.update must return (weights, state).")
        moved = tree.Template(*tree.flatten(weights), f"The dict of weights of {self._name}.update")
        after = tree.Template(first, structure, f"The state of {self._name}").leaves_of(result[1])
        kept = {"state": dict(zip(names, after, strict=True))} if after else {}
        new = dict(zip(weights, moved.leaves_of(result[0]), strict=True))
        return new, {"count": state["count"] + 1} | kept

    def _first(self, weights: Tensors) -> tuple[list[torch.Tensor], tree.Structure]:
        leaves, structure = tree.flatten(self._optimizer.init(weights), numbers=True)
        device = next(iter(weights.values())).device
        return [leaf.to(device) for leaf in leaves], structure


def as_optimizer(optimizer: Any) -> BuiltinOptimizer | UserOptimizer:
    if type(optimizer) is BuiltinOptimizer:
        return optimizer
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise InputError(
            "An optimizer comes from ta.optim, such as ta.optim.adam(1e-3), or from torch.optim, "
            f"or has `init` and `update` of its own. This is a {type(optimizer).__name__}."
        )
    return UserOptimizer(optimizer)


def _names(structure: tree.Structure) -> list[str]:
    return ["/".join(path) or "0" for path in structure.paths()]
