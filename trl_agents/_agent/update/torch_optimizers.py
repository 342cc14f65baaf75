"""Reads an optimizer of `torch.optim` as a specification, since its own step isn't pure."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from trl_agents import optim
from trl_agents._base.errors import InputError
from trl_agents._torch.tree import Nest
from trl_agents.optim import BuiltinOptimizer, Tensors
from trl_agents.schedules import Hyper

Options = dict[str, Any]

_TWINS: dict[type, Callable[..., BuiltinOptimizer]] = {
    torch.optim.Adam: optim.adam,
    torch.optim.AdamW: optim.adam,  # which is Adam with decoupled_weight_decay
    torch.optim.RMSprop: optim.rmsprop,
    torch.optim.SGD: optim.sgd,
}
_HONOURED = (
    *("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize"),
    *("alpha", "momentum", "centered", "dampening", "nesterov"),
)
_ONLY_FOR_SPEED = ("foreach", "fused", "capturable")


def is_torchs(optimizer: object) -> bool:
    """A subclass that has our two functions is a user's optimizer like any other."""
    return isinstance(optimizer, torch.optim.Optimizer) and not hasattr(optimizer, "update")


class TorchOptimizer:
    """What one said when it was composed.

    Args:
        names_of: The names in a state of some of its parameters.

    Attributes:
        trained: The names of its weights.
        pure: Takes the same steps.
    """

    def __init__(
        self, stock: torch.optim.Optimizer, names_of: Callable[[list[Tensor]], list[str]]
    ) -> None:
        self._stock, self._noun = stock, f"The torch.optim.{type(stock).__name__}"
        if type(stock) not in _TWINS:  # a subclass may have a step of its own
            raise InputError(
                "Of torch.optim, only Adam, AdamW, RMSprop and SGD themselves are accepted, not "
                f"{type(stock).__name__}. Write it as an object with pure `init` and `update`."
            )
        if any(stock.state.values()):
            raise InputError(
                f"{self._noun} has state from earlier steps, which an agent wouldn't start from. "
                "Make a new one, or empty it with optimizer.state.clear()."
            )
        self._options, groups = self._read(), []
        for group, options in zip(stock.param_groups, self._options, strict=True):
            weights = [x for x in group["params"] if x.requires_grad]  # torch skips the others
            if any(x.is_complex() for x in weights):
                raise InputError(f"{self._noun} has complex parameters, which ours can't train.")
            groups.append((names_of(weights), self._twin(options)))
        self.trained = [name for names, _ in groups for name in names]
        for name in (name for name in self.trained if self.trained.count(name) > 1):
            raise InputError(f"{self._noun} has the weight '{name}' twice.")
        alike = all(options == self._options[0] for options in self._options)
        self.pure = groups[0][1] if alike else Groups(groups)

    def check_unchanged(self) -> None:
        if self._read() != self._options:
            raise InputError(
                f"{self._noun} has other options than when it was composed, and they aren't read "
                "again. Compose anew, or change the number in state['hyper']."
            )

    def _read(self) -> list[Options]:
        stock = self._stock
        if any("initial_lr" in group for group in stock.param_groups):
            raise InputError(
                f"{self._noun} has a learning rate scheduler, which nothing would step. Use one "
                "from ta.optim with a schedule, as in ta.optim.adam(ta.schedules.linear(...))."
            )
        hooks = (vars(stock).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post"))
        if any(hooks) or "step" in vars(stock):
            raise InputError(
                f"{self._noun} has step hooks or a `step` of its own, which nothing would call. "
                "Put that code in a ta.Stage."
            )
        # A group's other entries are the user's notes, which torch doesn't read either.
        names = [name for name in stock.defaults if name not in _ONLY_FOR_SPEED]
        return [{n: self._plain(n, group[n]) for n in names} for group in stock.param_groups]

    def _plain(self, name: str, value: object) -> object:
        if isinstance(value, tuple | list):
            return tuple(self._plain(name, x) for x in value)
        if isinstance(value, Tensor) and value.requires_grad:
            raise InputError(
                f"{self._noun} has a {name} that requires a gradient. Give a number, and use "
                "torch.func.grad on its entry of state['hyper']."
            )
        return value.item() if isinstance(value, Tensor) else value

    def _twin(self, options: Options) -> BuiltinOptimizer:
        for name in (name for name, x in options.items() if x and name not in _HONOURED):
            raise InputError(f"{self._noun} has {name}={options[name]}, which isn't supported.")
        given = {name: x for name, x in options.items() if name in _HONOURED}
        decoupled = given.pop("decoupled_weight_decay", False)
        return (optim.adamw if decoupled else _TWINS[type(self._stock)])(**given)


class Groups:
    """Parameter groups, each with options of its own. They share one count of steps."""

    may_draw = False

    def __init__(self, groups: Iterable[tuple[list[str], BuiltinOptimizer]]) -> None:
        self._groups = {f"group{k}": group for k, group in enumerate(groups) if group[0]}
        self.hyper = {
            f"{label}.{name}": x
            for label, (_, optimizer) in self._groups.items()
            for name, x in optimizer.hyper.items()
        }

    def init(self, weights: Tensors) -> Nest:
        state: Nest = {}
        for names, optimizer in self._groups.values():
            first = optimizer.init({name: weights[name] for name in names})
            state |= first | {x: state.get(x, {}) | first[x] for x in optimizer.moments}
        return state

    def update(
        self, weights: Tensors, gradients: Tensors, state: Nest, hyper: Hyper, _norm: Tensor
    ) -> tuple[Tensors, Nest]:
        before = {"count": state["count"]}
        for label, (names, optimizer) in self._groups.items():
            own = {name: gradients[name] for name in names if name in gradients}
            numbers = {name: hyper[f"{label}.{name}"] for name in optimizer.hyper}
            weights, after = optimizer.update(weights, own, state | before, numbers)
            state = state | after
        return weights, state
