"""Statistics of scores. A method has an array for each task, with a score for each seed."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trl_agents._envs.spaces import Array
from trl_agents._tools.plot.curves import bootstrap


class Estimate(NamedTuple):
    """With a 95% interval. There is none if a task has only one seed."""

    value: float
    low: float | None
    high: float | None


def iqm(tasks: Sequence[Array]) -> Estimate:
    """The mean of the middle half of all scores. Each task weighs the same, whatever its seeds."""
    weights = np.concatenate([np.full(len(x), 1 / (len(x) * len(tasks))) for x in tasks])
    # With equal seeds, whole scores are cut, as by `scipy.stats.trim_mean`.
    count = len(tasks) * math.lcm(*map(len, tasks))
    cut = count // 4 / count

    def statistic(*samples: Array, axis: int = -1) -> Array:
        scores = np.concatenate(samples, -1)
        order = scores.argsort(-1)
        kept = np.diff(weights[order].cumsum(-1).clip(cut, 1 - cut), prepend=cut)
        return np.asarray(np.average(np.take_along_axis(scores, order, -1), -1, kept))

    return _bootstrapped(statistic, tasks)


def improvement(first: Sequence[Array], second: Sequence[Array]) -> Estimate:
    """The chance that a seed of `first` beats one of `second`, on a random task. A tie is half."""

    def statistic(*samples: Array, axis: int = -1) -> Array:
        pairs = zip(samples[: len(first)], samples[len(first) :], strict=True)
        signs = [np.sign(x[..., None] - y[..., None, :]).mean((-1, -2)) for x, y in pairs]
        return np.asarray((np.mean(signs, 0) + 1) / 2)

    return _bootstrapped(statistic, [*first, *second])


def profile(tasks: Sequence[Array], levels: Sequence[float]) -> list[Estimate]:
    """For each level, the share of seeds that score above it, as a mean over the tasks."""

    def share_above(level: float) -> Callable[..., Array]:
        return lambda *samples, axis=-1: np.mean([(x > level).mean(-1) for x in samples], 0)

    return [_bootstrapped(share_above(level), tasks) for level in levels]


def _bootstrapped(statistic: Callable[..., Array], samples: Sequence[Array]) -> Estimate:
    value = float(statistic(*samples))
    if min(map(len, samples)) < 2:
        return Estimate(value, None, None)
    low, high = bootstrap(samples, statistic)
    return Estimate(value, float(low), float(high))
