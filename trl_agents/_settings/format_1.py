"""What the settings of a run of format 1 mean today."""

import contextlib

from trl_agents._settings.fields import SettingValues
from trl_agents._settings.ids import has_sticky_actions
from trl_agents._settings.shares import gradient_steps


def of_a_config(settings: SettingValues, env: str | None) -> SettingValues:
    """It held a share as the number that this came to, and a default as if it had been given."""
    found = {name: x for name, x in settings.items() if (name, x) != ("keep", 2)}
    with contextlib.suppress(KeyError, TypeError, ArithmeticError):  # an edit, refused later
        if found["lr_decay_updates"] == gradient_steps(found):
            found["lr_decay_updates"] = "100%"
    return _with_no_ops(found, env)


def of_a_checkpoint(
    settings: SettingValues, env: str | None, config: SettingValues
) -> SettingValues:
    """`config` is its folder's, which knows the run's length."""
    is_share = config.get("lr_decay_updates") == "100%" and settings.get("lr_decay_updates")
    return _with_no_ops(settings | ({"lr_decay_updates": "100%"} if is_share else {}), env)


def _with_no_ops(settings: SettingValues, env: str | None) -> SettingValues:
    """Games with sticky actions began with no-ops too."""
    kwargs = settings.get("env_kwargs", {})
    if not (env and has_sticky_actions(env) and isinstance(kwargs, dict)):
        return settings
    more = {} if kwargs.get("obs_type") == "ram" else {"noop_max": 30}
    if limit := kwargs.get("max_episode_steps"):  # it counted the emulator's frames
        more["max_episode_steps"] = max(1, limit // kwargs.get("frameskip", 4))
    return settings | {"env_kwargs": kwargs | more}
