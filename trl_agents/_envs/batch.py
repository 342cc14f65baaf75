"""What a run knows of its environments, whether they are pure or live in the host's Python."""

import abc
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from gymnasium.envs.registration import EnvSpec

from trl_agents._base.errors import InputError
from trl_agents._envs.spaces import Spaces
from trl_agents._settings.fields import described
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents.random import Key

Purpose = Literal["train", "evaluate", "select", "collect", "rank"]  # each has episodes of its own
REWARD, DONE, TERMINATED, TRUNCATED = (
    ("next", name) for name in ("reward", "done", "terminated", "truncated")
)
REAL = ("collector", "mask")  # false for a step that only resets. TorchRL's losses leave it out.


class EnvError(Exception):
    """An environment raised, or gave something that can't be used. The loop adds the step."""


@dataclass(frozen=True)
class Seeds:
    """A seed for each episode of each slot, where each member has `per_member` slots."""

    members: tuple[int, ...]
    per_member: int
    purpose: Purpose = "train"

    def __len__(self) -> int:
        return len(self.members) * self.per_member

    def __call__(self, slot: int, number: int) -> int:
        member, env = divmod(slot, self.per_member)
        text = f"{self.purpose} {self.members[member]} {number * self.per_member + env}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big") >> 1


class Batch(abc.ABC):
    """`count` environments for each member, which start a new episode wherever one ends.

    Their part of a run's state has the "observation" to act on, and "is_init". A step gives an
    outcome: under "next" the final observation, the reward and the flags, as in TorchRL, and the
    "score", "length" and any "info" of each episode that it ended. Elsewhere the length is 0.
    """

    has_gaps = False  # whether outcomes have `REAL`
    traceable = True  # whether the code around its step may be traced
    seeds_episodes = True  # each has a seed of its own, so it can be restarted or played again

    def __init__(self, spaces: Spaces, count: int) -> None:
        self.spaces, self.count = spaces, count

    @abc.abstractmethod
    def init(self, key: Key) -> Nest:
        """One member's part of the state."""

    def with_values(self, envs: Nest, values: Mapping[str, object]) -> Nest:
        """What `init` gave, for a member that has these values of the environment's `hyper`."""
        return envs

    def rest_all_but(self, slots: list[int]) -> None:  # noqa: B027
        """Until they start again, the population's other environments needn't move."""

    def close(self) -> None:  # noqa: B027
        """Give up what it holds outside that state."""

    def blank_outcome(self) -> Nest:
        layout = {("next", *f.key): (f.shape, f.dtype) for f in self.spaces.fields}
        numbers = REWARD, *(("next", name) for name in self.spaces.step_info)
        layout |= dict.fromkeys(numbers, ((1,), torch.float32))
        layout |= dict.fromkeys((DONE, TERMINATED, TRUNCATED), ((1,), torch.bool))
        layout |= {("score",): ((), torch.float64), ("length",): ((), torch.int64)}
        layout |= {("info", name): ((), torch.float64) for name in self.spaces.info}
        layout |= {REAL: ((), torch.bool)} if self.has_gaps else {}
        return tree.from_paths(
            (key, torch.zeros(self.count, *shape, dtype=dtype))
            for key, (shape, dtype) in layout.items()
        )


def kind_of(env: object) -> str:
    own = getattr(env, "__dict__", {})
    own = own | (own["hyper"] if isinstance(own.get("hyper"), dict) else {})
    plain = {n: x for n, x in own.items() if isinstance(x, int | float | str) and n[0] != "_"}
    metadata = getattr(env, "metadata", None)
    name = metadata.get("name") if isinstance(metadata, dict) else None  # as PettingZoo's have
    return f"{name or type(env).__name__} {described(plain)}".strip()


class EnvSource(abc.ABC):
    """What the user calls an environment, from which a run opens as many as it needs.

    Attributes:
        id: A name by which the command line makes this very environment, if there is one.
        spec: What Gymnasium noted of how it was made, if anything.
        time_limit: The longest that an episode can be, if that is declared.
        num_envs: Its size, if it is a batch already.
        parts: An instance of it, with its wrappers.
    """

    spaces: Spaces
    id: str | None
    time_limit: int | None
    parts: list[object]
    kind: str  # the class of its environment, and the numbers and text that this holds
    num_envs: int | None = None
    spec: EnvSpec | None = None

    @property
    def signature(self) -> list[str]:
        """What a resumed run must still agree with."""
        return self.spaces.signature()

    def hyper_value(self, name: str, value: object) -> float:
        """`value` as one that a member may have for this number of the environment's."""
        raise InputError(
            f"Can't vary 'env.{name}': only a pure environment has numbers in the state. Train "
            "each value in a run of its own, with env_kwargs."
        )

    @abc.abstractmethod
    def open(
        self, seeds: Seeds, *, workers: int = 0, borrow: bool = True, longest: int | None = None
    ) -> Batch:
        """A batch with a slot for each of `seeds`.

        Args:
            borrow: Use the user's own instance, if they gave one.
            longest: Cut episodes off at this length.
        """

    @abc.abstractmethod
    def at_once(self, wanted: int) -> int:
        """How many to open, for work that could use `wanted`."""
