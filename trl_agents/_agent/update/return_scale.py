"""Scaling rewards so that returns vary by about 1, whatever the task pays."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.nn.functional import pad

from trl_agents._agent.normalization import LIMIT, merged, real_rows, unseen
from trl_agents.returns import discounted

# A state has one shape however many environments a run has, so it follows only the first so many.
_FOLLOWED = 64


def init() -> dict[str, Tensor]:
    return unseen(()) | {"so_far": torch.zeros(_FOLLOWED)}


def scaled(
    statistics: dict[str, Tensor],
    rollout: TensorDictBase,
    reward: NestedKey,
    done: NestedKey,
    gamma: Tensor,
) -> tuple[dict[str, Tensor], TensorDictBase]:
    """Divide rewards by the deviation of their discounted sum since the start of each episode.

    The mean stays in: taking it out would change whether it pays to end an episode. The critic has
    no part in the sum, since it learns in these units, and its errors would feed on themselves.
    """
    time, rewards = rollout.shape[-1], rollout["next", reward]

    def followed(x: Tensor) -> Tensor:
        return x.reshape(rollout.numel() // time, time, -1)[:_FOLLOWED].float().mean(-1)

    kept = gamma * (1 - followed(rollout["next", done]))  # of a step's sum, in the next step's
    terms = followed(rewards) + pad(statistics["so_far"][: len(kept), None], (0, time - 1))
    sums = discounted(terms.flip(1), pad(kept[:, :-1], (1, 0)).flip(1), time=1).flip(1)
    real = real_rows(rollout)
    statistics = merged(statistics, sums.flatten(), None if real is None else followed(real) > 0)
    statistics["so_far"] = pad((sums * kept)[:, -1], (0, _FOLLOWED - len(kept)))

    # Sums that have all been alike have no deviation.
    scale = torch.maximum(statistics["variance"].sqrt(), statistics["mean"].abs() / LIMIT)
    result = rollout.copy()
    result["next", reward] = (rewards / scale.clamp(min=1e-8)).clamp(-LIMIT, LIMIT)
    return statistics, result
