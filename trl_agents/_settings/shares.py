"""A schedule's length as a share of the run, such as "100%"."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from trl_agents._base.errors import InputError


@dataclass(frozen=True)
class Share:
    """Where no run gives a length, it is a share of the `usual` steps."""

    percent: float
    usual: int = field(default=100_000, compare=False)

    def __repr__(self) -> str:
        return f"{self.percent:.12g}%"

    def of(self, whole: int) -> int:
        return max(1, round(whole * self.percent / 100))

    def _is_no_number(self, *others: object) -> NoReturn:
        raise InputError(
            f"{self} is a share of the run, which only the `steps` of a schedule from ta.schedules "
            "can be. Give that setting a number."
        )

    __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _is_no_number
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = _is_no_number
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = _is_no_number


def as_share(value: object) -> Share | None:
    if isinstance(value, Share) or not re.fullmatch(r"\d+(\.\d+)? ?%", str(value).strip()):
        return value if isinstance(value, Share) else None
    if not (percent := float(str(value).strip()[:-1])):
        raise InputError("A share of the run must be above 0%.")
    return Share(percent)


def gradient_steps(settings: Mapping[str, Any]) -> int:
    """Of a shipped agent's run, from all its settings, without those that it doesn't use."""
    s = {"epochs": 1, "minibatches": 1, **settings}
    if "rollout" in s:
        updates = math.ceil(s["steps"] / s["envs"]) // s["rollout"]
    elif "warmup" in s:
        rounds = s["steps"] // s["update_every"] - s["warmup"] // s["update_every"]
        updates = rounds * s["updates"]
    else:
        updates = s["steps"]
    return int(max(1, updates * s["epochs"] * s["minibatches"]))
