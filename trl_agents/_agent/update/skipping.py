"""Phases and stages that take effect only on every n-th update."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from trl_agents._jit import repeat
from trl_agents._torch import context, tree
from trl_agents._torch.tree import Nest
from trl_agents.optim import Tensors

Work = Callable[[Nest], tuple[Nest, Tensors]]

_SKIPPING: ContextVar["Skipping | None"] = ContextVar("skipping", default=None)


class Skipping:
    """Lets a run leave out what isn't due. `agent.update` can't: it reports every metric.

    The first update shows which metrics each part has. In later ones, the metric of a part that
    may be left out is a pair: its value or 0, and whether it was computed.
    """

    def __init__(self) -> None:
        self.metrics_of: dict[object, list[str]] = {}
        self.has_seen = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        # Gradients pass through the graph of `agent.update` itself.
        with context.assigned(_SKIPPING, None if context.in_transform() else self):
            yield
        self.has_seen = True


def when_due(
    part: object, every: int, updates: Tensor, work: Work, before: Nest
) -> tuple[Nest, Tensors]:
    """`work(before)` if the update after so many `updates` is an `every`-th, and else `before`."""
    if every == 1:
        return work(before)
    due, skipping = (updates + 1) % every == 0, _SKIPPING.get()
    if skipping and skipping.has_seen and part in skipping.metrics_of:
        blanks = {n: torch.zeros((), device=due.device) for n in skipping.metrics_of[part]}

        def step(carry: tuple[Nest, Tensors]) -> tuple[Nest, Tensors]:
            after, metrics = work(carry[0])
            return after, {name: metrics[name].float() for name in blanks}

        after, metrics = repeat(step, (before, blanks), due.long())
        return after, {name: torch.stack([x, due.float()]) for name, x in metrics.items()}

    after, metrics = work(before)
    # A replay may need each row's error from every update.
    if skipping and not skipping.has_seen and not any(x.ndim for x in metrics.values()):
        skipping.metrics_of[part] = list(metrics)
    kept = tree.map_leaves(lambda a, b: a if a is b else torch.where(due, a, b), after, before)
    return kept, metrics
