"""Several gradient steps on one batch: passes over it, in shuffled minibatches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_agents import random
from trl_agents._base import streams
from trl_agents._base.capacity import check_capacity
from trl_agents._base.errors import InputError
from trl_agents._jit import scan
from trl_agents._torch import context, tree
from trl_agents._torch.tree import Nest
from trl_agents.optim import Tensors
from trl_agents.random import Key

PRIORITY = "td_error"

Step = Callable[[Nest, TensorDictBase, Key], tuple[Nest, Tensors]]
Until = Callable[[TensorDict, TensorDict], Tensor]

_DRY_RUN = ContextVar("dry_run", default=False)


@contextmanager
def dry_run() -> Iterator[None]:
    """An update takes only its first step, which shows its metrics and whether the batch fits."""
    with context.assigned(_DRY_RUN, True):
        yield


def _is_dry_run() -> bool:
    return _DRY_RUN.get() and not context.in_trace()  # a trace may be kept, and run again


@dataclass(frozen=True)
class Epochs:
    """Minibatches are cut along the batch's first axis.

    Attributes:
        refresh: Gives the batch for each pass, from the state at its start.
        until: Says after each pass whether the rest are dropped.
    """

    step: Step
    passes: int
    parts: int
    refresh: Callable[[Nest], TensorDictBase] | None
    until: Until | None

    def __call__(self, state: Nest, batch: TensorDictBase, key: Key) -> tuple[Nest, Tensors]:
        rows = {"key": random.split(key, self.passes * self.parts).reshape(self.passes, -1)}
        if self.parts > 1:
            noun = f"Shuffling {len(batch):,} rows for each of {self.passes:,} epochs"
            check_capacity({noun: 24 * self.passes * len(batch)})  # draws, sorted, and their order
            shuffle = random.fold_in(key, streams.SHUFFLE)
            orders = random.bits(shuffle, (self.passes, len(batch))).argsort(-1)
            rows["indices"] = orders.reshape(self.passes, self.parts, -1)
        if _is_dry_run():
            rows = {name: x[:1] for name, x in rows.items()}
        if self.refresh is None and self.until is None:  # then one loop will do
            return self._steps(state, batch, rows)

        def one_pass(
            carry: tuple[Nest, Tensor], row: Tensors
        ) -> tuple[tuple[Nest, Tensor], object]:
            before, going = carry
            seen = self.refresh(before) if self.refresh else batch
            after, metrics = self._steps(before, seen, {n: x[None] for n, x in row.items()})
            if self.until is None:
                return (after, going), (metrics, going)
            kept = tree.map_leaves(
                lambda a, b: a if a is b else torch.where(going, a, b), after, before
            )
            return (kept, going & ~self._stops(self.until, after, metrics)), (metrics, going)

        first = state, torch.ones((), dtype=torch.bool, device=key.device)
        (state, _), (history, ran) = scan(one_pass, first, rows)
        count = ran.sum()
        metrics = {
            name: x[count[None] - 1][0] if x.ndim > 1 else torch.where(ran, x, 0).sum() / count
            for name, x in history.items()
        }
        return state, metrics | ({"epochs": count} if self.until else {})

    def _steps(self, state: Nest, batch: TensorDictBase, rows: Tensors) -> tuple[Nest, Tensors]:
        """`rows` are [passes, parts, ...]."""

        def step(state: Nest, row: Tensors) -> tuple[Nest, Tensors]:
            return self.step(state, batch[row["indices"]] if self.parts > 1 else batch, row["key"])

        if _is_dry_run():
            state, first = step(state, {name: x[0, 0] for name, x in rows.items()})
            history = {name: x.expand(self.parts, *x.shape) for name, x in first.items()}
        else:
            state, history = scan(step, state, {n: x.flatten(0, 1) for n, x in rows.items()})
        metrics = {name: values.float().mean(0) for name, values in history.items()}
        if self.parts > 1 and PRIORITY in metrics:  # from the last pass, back in the batch's order
            order = rows["indices"][-1].flatten()
            metrics[PRIORITY] = history[PRIORITY][-self.parts :].flatten(0, 1)[order.argsort()]
        return state, metrics

    @staticmethod
    def _stops(until: Until, state: Nest, metrics: Tensors) -> Tensor:
        try:
            answer = until(TensorDict(state, []), TensorDict(metrics, []))
        except KeyError as error:
            raise InputError(f"A phase's `until` reads what isn't there: {error}") from error
        if not isinstance(answer, Tensor) or answer.dtype != torch.bool or answer.ndim:
            raise InputError(
                "A phase's `until` must give one boolean tensor, such as a comparison."
            )
        return answer
