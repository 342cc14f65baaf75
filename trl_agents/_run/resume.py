"""`resume`: finishing or extending the run in a folder."""

import dataclasses
from pathlib import Path
from typing import Any

from torchrl.data import TensorDictReplayBuffer

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError
from trl_agents._base.versions import naming_untested_torch
from trl_agents._datasets.source import DataLike
from trl_agents._envs.source import EnvLike
from trl_agents._recipe.recipe import origin_of
from trl_agents._run.engine import Revise
from trl_agents._run.launch import Given, Launch
from trl_agents._run.loggers import Logger
from trl_agents._run.run import Callback, Run
from trl_agents._settings.fields import SettingValues, by_proper_name
from trl_agents._settings.run import ADJUSTABLE, RunSettings, refuse_idle
from trl_agents._store import consistency, identity
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._store.folder import RunFolder
from trl_agents._store.loading import StoredRun
from trl_agents._training import stored_data
from trl_agents._training.stored_data import Stored
from trl_agents.memory import Memory


@naming_untested_torch()
def resume(
    path: str | Path,
    agent: Agent | None = None,
    env: EnvLike | DataLike | None = None,
    *,
    checkpoint: str | int = "latest",
    out: str | Path | None = None,
    callback: Callback | None = None,
    logger: Logger | None = None,
    progress: bool = True,
    memory: Memory | None = None,
    data: Stored | None = None,
    replay: TensorDictReplayBuffer | None = None,
    revise: Revise | None = None,
    changed_code: bool = False,
    **settings: Any,
) -> Run:
    """Finish the run in a folder, or extend it to `steps` in all.

    At its own length it is as if it had never stopped. At another, schedules that are a share of
    the run stretch with it.

    Args:
        agent: Needed if it was composed in code.
        env: Needed if it has no id.
        memory: Needed if `train` was given one, as are `replay` and `revise`.
        data: Needed if it was made in code, or has moved.
        checkpoint: "latest", "step:N" or "episode:N". An older one needs `out`.
        out: Continue in this new folder, and leave the old one as it is.
        changed_code: Go on although the code of the agent or the environment has been edited.
        settings: `steps`, `backend`, `device`, `threads`, `workers`, `checkpoint_every`, `keep`,
            `tensorboard`.
    """
    changes = by_proper_name(settings, RunSettings.names())
    if fixed := [name for name in changes if name not in ADJUSTABLE]:
        raise InputError(f"A resume can't change {fixed[0]}, only {', '.join(ADJUSTABLE)}.")
    if str(checkpoint).lower() == "best":
        raise InputError("The best policy has no replay or environments to resume with.")
    if checkpoint != "latest" and out is None:
        raise InputError(
            "Resuming from an older checkpoint would overwrite what came after it. Give a new "
            "folder with --out."
        )
    # An edit of its settings is refused further on.
    stored = StoredRun.open(path, agent, env, as_written=True, changed_code=changed_code)
    target = stored.folder if out is None else RunFolder(out)
    with target.locked():
        if out is not None:
            target.check_unused()
        changes |= stored_data.as_settings(data)
        if "data" in changes and not stored.settings.data:
            raise InputError("The run had no data. To go on with some, use `state=` in ta.train.")
        recipe = origin.recipe if (origin := origin_of(stored.agent)) else None
        asked = consistency.asked_checkpoints(stored.config, recipe) | changes
        chosen = dataclasses.replace(stored.settings, **changes).keeping(asked)
        refuse_idle(changes, stored.agent.traits.experience.unused, "the run has no environments")
        saved, same_task, metrics = None, False, stored.folder.read_metrics()
        if stored.folder.saved() or checkpoint != "latest":
            saved = stored.folder.read_checkpoint(str(checkpoint).lower(), or_earlier=True)
            saved.facts.setdefault("length", stored.settings.steps)
            stored = stored.as_it_began(saved)
            stored.check_matches(saved)
            same_task = consistency.check_same_task(stored.config, saved, stored.source)
            newer = consistency.settings_since_added(stored.config)
            saved.facts["settings"] = newer | saved.facts["settings"]
            if "steps" in changes and chosen.steps <= saved.facts["steps"] - chosen.envs:
                raise InputError(
                    f"steps counts from the start, and the run has already taken "
                    f"{saved.facts['steps']:,}."
                )
        elif rows := metrics.rows(()):
            _check_nothing_is_lost(stored, chosen, rows[-1]["step"])
        if not changed_code:  # after the task's own checks, whose messages say more
            identity.check_source(stored.folder, stored.config, stored.source)
        given = Given(memory, data, replay, revise)
        launch = Launch(stored.agent, stored.source, chosen, callback, logger, progress, given)
        launch.env_id = stored.config.env if same_task else None
        launch.provenance = _provenance(stored, saved, chosen)
        return launch.run(target, saved, metrics)


def _check_nothing_is_lost(stored: StoredRun, chosen: RunSettings, logged: int) -> None:
    """A run that was killed before its first checkpoint starts over, and logs the same again."""
    first = min(stored.settings.checkpoint_every or chosen.steps, chosen.steps)
    if logged >= first + chosen.envs:
        raise InputError(
            f"{stored.folder.path} has metrics up to step {logged:,}, and no checkpoint. To start "
            "over, move metrics.csv away."
        )


def _provenance(stored: StoredRun, saved: Checkpoint | None, chosen: RunSettings) -> SettingValues:
    """Code counts from the first step that it takes."""
    before, steps = stored.config.provenance, saved.facts["steps"] if saved else 0
    if steps >= chosen.steps:
        return {"code": {}} | before
    found = {name: x for name, x in before.items() if name != "code"}  # the run notes today's
    if saved and steps >= saved.facts["length"]:
        found["ended"] = [*before.get("ended", ()), steps]
    try:
        identity.check_agent(stored.folder, stored.config, stored.agent)
        identity.check_source(stored.folder, stored.config, stored.source)
    except InputError:
        earlier = {"until_step": steps} | before.get("code", {})
        found["earlier_code"] = [*before.get("earlier_code", ()), earlier]
    return found
