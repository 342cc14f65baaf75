"""What an agent learns from, and what follows from that for the settings of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Experience:
    """Replay, rollouts or data.

    Attributes:
        noun: Its name in messages.
        unused: The settings of a run that have no effect with it.
        defaults: Where its defaults differ from the declared ones.
    """

    noun: str
    on_policy: bool
    needs_env: bool
    unused: tuple[str, ...] = field(repr=False)
    defaults: Mapping[str, int] = field(repr=False)


_FOR_ENVS = (
    "envs",
    "workers",
    "wrappers",
    "mask_from_info",
    "clip_rewards",
    "info",
    "step_info",
    "eval_every",
    "eval_episodes",
    "checkpoint_episodes",
)
_FOR_REPLAY = (
    "buffer_size",
    "warmup",
    "update_every",
    "updates",
    "n_step",
    "sequence_length",
    "burn_in",
    "prioritized",
    "priority_alpha",
    "priority_beta",
)

REPLAY = Experience("replay", on_policy=False, needs_env=True, unused=("rollout",), defaults={})
ROLLOUTS = Experience(
    "rollouts",
    on_policy=True,
    needs_env=True,
    unused=("batch_size", "data", "online", *_FOR_REPLAY),
    defaults={"envs": 8},
)
# What takes the place of replay in a run that is given data. Its environment only evaluates.
OFFLINE = Experience(
    "stored transitions",
    on_policy=False,
    needs_env=True,
    unused=("rollout", "envs", "workers", "step_info", "checkpoint_episodes", *_FOR_REPLAY),
    defaults={},
)
# What a recipe that doesn't say learns from, until it has made its agent.
UNKNOWN = Experience("an environment", on_policy=False, needs_env=True, unused=(), defaults={})
DATA = Experience(
    "data",
    on_policy=False,
    needs_env=False,
    unused=("rollout", "data", "online", *_FOR_REPLAY, *_FOR_ENVS),
    defaults={"steps": 5_000, "log_every": 500, "checkpoint_every": 2_500},
)
