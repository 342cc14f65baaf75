"""Actions with an entry whose bounds are equal, which `TanhNormal` refuses."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torchrl.modules import TanhNormal

_ONE = torch.Size()


class PartlyFixedTanhNormal(Distribution):
    """A `TanhNormal` in the entries that have a range. The others are constant, and certain."""

    has_rsample = True

    def __init__(
        self, loc: Tensor, scale: Tensor, low: Tensor, high: Tensor, event_dims: int
    ) -> None:
        self.low, high = low.to(loc.device), high.to(loc.device)
        self.free = high > self.low
        low, high = torch.where(self.free, self.low, -1.0), torch.where(self.free, high, 1.0)
        self.each = TanhNormal(loc, scale, low=low, high=high, event_dims=0)
        rows = loc.ndim - event_dims
        super().__init__(loc.shape[:rows], loc.shape[rows:], validate_args=False)

    @property
    def deterministic_sample(self) -> Tensor:
        return self._pinned(self.each.deterministic_sample)

    def rsample(self, sample_shape: Any = _ONE) -> Tensor:
        return self._pinned(self.each.rsample(sample_shape))

    def rsample_and_log_prob(self, sample_shape: Any = _ONE) -> tuple[Tensor, Tensor]:
        sample, log_probs = self.each.rsample_and_log_prob(sample_shape)
        return self._pinned(sample), self._summed(log_probs)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._summed(self.each.log_prob(torch.where(self.free, value, 0.0)))

    def _pinned(self, sample: Tensor) -> Tensor:
        return torch.where(self.free, sample, self.low)

    def _summed(self, log_probs: Tensor) -> Tensor:
        rows = log_probs.shape[: log_probs.ndim - len(self.event_shape)]
        return torch.where(self.free, log_probs, 0.0).reshape(*rows, -1).sum(-1)
