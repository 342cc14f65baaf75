"""Returns and advantages of rollouts.

`outcome` is a batch's "next" entry: it has "reward", "terminated" and "done". Those, the values and
each result are [..., time, 1], unless `time` names another axis. Termination stops the bootstrap,
and any end of an episode stops the sum.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from trl_agents._base.errors import InputError

__all__ = ["discounted", "gae", "lambda_returns"]

Outcome = Mapping[str, Tensor]


def discounted(values: Tensor, discounts: Tensor, time: int = -2) -> Tensor:
    """G[t] = values[t] + discounts[t] G[t + 1], where G is 0 after the last step."""
    _check_shapes(values=values, discounts=discounts)
    total, carried = values.movedim(time, -1), discounts.movedim(time, -1)
    # Each round doubles how far ahead a step has summed, so the graph grows with log(time).
    reach = 1
    while reach < total.shape[-1]:
        total = total + carried * pad(total[..., reach:], (0, reach))
        carried = carried * pad(carried[..., reach:], (0, reach))
        reach *= 2
    return total.movedim(-1, time)


def gae(
    value: Tensor,
    next_value: Tensor,
    outcome: Outcome,
    gamma: Tensor | float,
    lmbda: Tensor | float,
    time: int = -2,
) -> Tensor:
    """Generalised advantages (Schulman et al., 2016).

    error[t] = reward[t] + gamma (1 - terminated[t]) next_value[t] - value[t]
    A[t] = error[t] + gamma lmbda (1 - done[t]) A[t + 1]
    """
    reward, terminated, done = (outcome[name] for name in ("reward", "terminated", "done"))
    _check_shapes(
        value=value, next_value=next_value, reward=reward, terminated=terminated, done=done
    )
    bootstrap = torch.where(terminated, 0.0, next_value * gamma)
    return discounted(reward + bootstrap - value, ~done * (gamma * lmbda), time)


def lambda_returns(
    next_value: Tensor,
    outcome: Outcome,
    gamma: Tensor | float,
    lmbda: Tensor | float,
    time: int = -2,
) -> Tensor:
    """TD(lambda) targets. With the highest next Q as `next_value`, they are Q(lambda)'s.

    G[t] = reward[t] + gamma (1 - terminated[t]) ((1 - lmbda) next_value[t] + lmbda G[t + 1])

    At the end of an episode or of the rollout, next_value[t] stands for G[t + 1].
    """
    value = next_value.roll(1, time)  # where an episode starts any value will do, as it cancels
    return gae(value, next_value, outcome, gamma, lmbda, time) + value


def _check_shapes(**tensors: Tensor) -> None:
    (first, model), *others = tensors.items()
    for name, tensor in others:
        if tensor.ndim != model.ndim:
            raise InputError(
                f"{name} has shape {list(tensor.shape)}, and {first} {list(model.shape)}. "
                "Give each as [..., time, 1]."
            )
