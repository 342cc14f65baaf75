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


def discounted(values: Tensor, discounts: Tensor | float, time: int | None = None) -> Tensor:
    """G[t] = values[t] + discounts[t] G[t + 1], where G is 0 after the last step.

    Example:
        >>> ta.returns.discounted(torch.ones(3), 0.5, time=0)
        tensor([1.7500, 1.5000, 1.0000])
    """
    discounts = discounts if isinstance(discounts, Tensor) else torch.full_like(values, discounts)
    discounts = discounts if discounts.ndim else discounts.expand_as(values)
    time = _time_axis(time, values=values, discounts=discounts)
    total, carried = (x.movedim(time, -1) for x in torch.broadcast_tensors(values, discounts))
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
    time: int | None = None,
) -> Tensor:
    """Generalised advantages (Schulman et al., 2016).

    error[t] = reward[t] + gamma (1 - terminated[t]) next_value[t] - value[t]
    A[t] = error[t] + gamma lmbda (1 - done[t]) A[t + 1]
    """
    reward, terminated, done = (outcome[name] for name in ("reward", "terminated", "done"))
    time = _time_axis(
        time, value=value, next_value=next_value, reward=reward, terminated=terminated, done=done
    )
    bootstrap = torch.where(terminated, 0.0, next_value * gamma)
    return discounted(reward + bootstrap - value, ~done * (gamma * lmbda), time)


def lambda_returns(
    next_value: Tensor,
    outcome: Outcome,
    gamma: Tensor | float,
    lmbda: Tensor | float,
    time: int | None = None,
) -> Tensor:
    """TD(lambda) targets (Sutton and Barto, 2018). With the highest next Q as `next_value`,
    they are Q(lambda)'s.

    G[t] = reward[t] + gamma (1 - terminated[t]) ((1 - lmbda) next_value[t] + lmbda G[t + 1])

    At the end of an episode or of the rollout, next_value[t] stands for G[t + 1].
    """
    reward, terminated, done = (outcome[name] for name in ("reward", "terminated", "done"))
    time = _time_axis(time, next_value=next_value, reward=reward, terminated=terminated, done=done)
    last = torch.full((1,), done.shape[time] - 1, device=done.device)
    carried = (~done).index_fill(time, last, False) * lmbda
    bootstrap = torch.where(terminated, 0.0, next_value * gamma)
    return discounted(reward + bootstrap * (1 - carried), carried * gamma, time)


def _time_axis(time: int | None, **tensors: Tensor) -> int:
    (first, model), *others = tensors.items()
    for name, tensor in others:
        if tensor.ndim != model.ndim:
            raise InputError(
                f"{name} has shape {list(tensor.shape)}, and {first} {list(model.shape)}. "
                "Give each as [..., time, 1]."
            )
    if time is None and (model.ndim < 2 or model.shape[-1] != 1):
        raise InputError(
            f"{first} has shape {list(model.shape)}. Give it as [..., time, 1], or name the axis "
            "with `time`."
        )
    return -2 if time is None else time
