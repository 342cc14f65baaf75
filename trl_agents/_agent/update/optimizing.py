"""Any `init` and `update` pair as the optimizer of a phase."""

import torch

from trl_agents import schedules
from trl_agents._base.errors import InputError
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents.optim import Hyper, Optimizer, Rulewise, Tensors


class Foreign:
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
        self, weights: Tensors, gradients: Tensors, state: Nest, hyper: Hyper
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


def usable(optimizer: Optimizer) -> Rulewise | Foreign:
    if type(optimizer) is Rulewise:
        return optimizer
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise InputError(
            "An optimizer comes from ta.optim, such as ta.optim.adam(1e-3), or has `init` and "
            f"`update` of its own. This is a {type(optimizer).__name__}."
        )
    return Foreign(optimizer)


def _names(structure: tree.Structure) -> list[str]:
    return ["/".join(path) or "0" for path in structure.paths()]
