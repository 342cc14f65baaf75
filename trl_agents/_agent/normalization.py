"""Running statistics, which standardise observations and scale rewards."""

from collections.abc import Mapping

import torch
from gymnasium.spaces import Box
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.nn.functional import pad

from trl_agents._envs.batch import REAL
from trl_agents._envs.spaces import Field, Picture, Spaces
from trl_agents._envs.teams import STATE, Group
from trl_agents.returns import discounted

Statistics = dict[str, dict[str, Tensor]]  # each field's count, mean, variance and `LOST`

LIMIT = 10.0  # in deviations: a value that was constant so far would otherwise be enormous

# What rounding took from the mean and the variance. After a million batches, that can be all that
# one more adds. Float64 would do too, but not every device has it.
LOST = ("mean_lost", "variance_lost")

COUNTED = ("collector", "counted")  # where a batch has this, the rows that are real
# A state has one shape however many environments a run has, so it follows only the first so many.
_FOLLOWED = 64
SO_FAR = "discounted_return"  # under "next": an episode's discounted sum, up to that reward
_WIDEST = 5.0  # the largest scaled return from replay, so that a critic's range can be fixed
LONGEST = 1_000  # steps that an undiscounted reward is taken to go on for


class Normalizer:
    """Standardises each Box of an observation that isn't a picture."""

    def __init__(self, spaces: Spaces, reads_state: bool = False) -> None:
        if isinstance(spaces, Group):  # whatever its size
            spaces = spaces.central if reads_state else spaces.each
        boxes = [f for f in spaces.inputs if isinstance(f.space, Box) and not Picture.of(f.space)]
        self.fields: dict[str, Field] = {field.name: field for field in boxes}

    def init(self) -> Statistics:
        return {name: _blank(field.shape) for name, field in self.fields.items()}

    def update(self, statistics: Statistics, batch: TensorDictBase) -> Statistics:
        real = _real_rows(batch)
        return {
            name: _merged(statistics[name], batch[f.key].reshape((-1, *f.shape)).float(), real)
            for name, f in self.fields.items()
        }

    def apply(self, statistics: Statistics, observation: TensorDictBase) -> TensorDictBase:
        result = observation.copy()
        for name, field in self.fields.items():
            if name == STATE and STATE not in observation:  # a group acts without it
                continue
            mean, variance = statistics[name]["mean"], statistics[name]["variance"]
            standard = (observation[field.key] - mean) * (variance + 1e-8).rsqrt()
            result[field.key] = standard.clamp(-LIMIT, LIMIT)
        return result


def _blank(shape: tuple[int, ...]) -> dict[str, Tensor]:
    count = torch.zeros((), dtype=torch.int64)
    zeros = {name: torch.zeros(shape) for name in ("mean", *LOST)}
    return {"count": count, "variance": torch.ones(shape)} | zeros


def _real_rows(batch: TensorDictBase) -> Tensor | None:
    real: Tensor | None = batch.get(COUNTED, batch.get(REAL, None))
    return real


def _merged(old: Mapping[str, Tensor], rows: Tensor, real: Tensor | None) -> dict[str, Tensor]:
    added = len(rows) if real is None else real.sum()

    def average(values: Tensor) -> Tensor:
        if real is None:
            return values.mean(0)
        kept = torch.where(real.reshape(-1, *[1] * (values.ndim - 1)), values, 0.0)
        return kept.sum(0) / real.sum().clamp(min=1)

    count = old["count"] + added
    share, mean = added / count.clamp(min=1), average(rows)
    shift, variance = mean - old["mean"], average((rows - mean).square())
    before = torch.where(share < 1, old["variance"], 0.0)  # the first 1 would swamp a tiny one
    growth = (variance + shift * shift * (1 - share) - before) * share
    new = {"count": count}
    new["mean"], new["mean_lost"] = _kahan(old["mean"], shift * share + old["mean_lost"])
    new["variance"], new["variance_lost"] = _kahan(before, growth + old["variance_lost"])
    return new


def _kahan(total: Tensor, term: Tensor) -> tuple[Tensor, Tensor]:
    """Their sum, and what it lacks of `term`."""
    rounded = total + term
    return rounded, term - (rounded - total)


def blank_return_statistics(on_policy: bool) -> dict[str, Tensor]:
    own = {"so_far": torch.zeros(_FOLLOWED)} if on_policy else {"largest": torch.zeros(())}
    return _blank(()) | own


def scaled_samples(
    statistics: dict[str, Tensor],
    batch: TensorDictBase,
    reward: NestedKey,
    terminated: NestedKey,
    gamma: Tensor,
) -> tuple[dict[str, Tensor], TensorDictBase]:
    """As `scaled_rewards`, for rows in no order. A run stores each one's sum with it.

    In rows from elsewhere a reward stands for the most that it could add up to.
    """
    rewards, sums = batch["next", reward], batch.get(("next", SO_FAR), None)
    if sums is None:
        forever = rewards / (1 - gamma).clamp(min=1 / LONGEST)
        sums = torch.where(batch["next", terminated], rewards, forever)
    largest = torch.maximum(statistics["largest"], sums.abs().amax())
    statistics = _merged(statistics, sums.flatten(), None) | {"largest": largest}
    scale = torch.maximum(statistics["variance"].sqrt(), largest / _WIDEST)
    return statistics, batch.copy().set(("next", reward), rewards / scale.clamp(min=1e-8))


def scaled_rewards(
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
    real = _real_rows(rollout)
    statistics = _merged(statistics, sums.flatten(), None if real is None else followed(real) > 0)
    statistics["so_far"] = pad((sums * kept)[:, -1], (0, _FOLLOWED - len(kept)))

    # Sums that have all been alike have no deviation.
    scale = torch.maximum(statistics["variance"].sqrt(), statistics["mean"].abs() / LIMIT)
    result = rollout.copy()
    result["next", reward] = (rewards / scale.clamp(min=1e-8)).clamp(-LIMIT, LIMIT)
    return statistics, result
