"""Evaluating what a run folder holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trl_agents._envs.batch import Purpose
from trl_agents._envs.source import reporting
from trl_agents._run.evaluation import evaluate_on
from trl_agents._run.population import env_values
from trl_agents._settings.fields import SettingValues
from trl_agents._store.loading import StoredRun, chosen_members, stored_state


def score(
    path: Path,
    episodes: int,
    checkpoint: str = "latest",
    member: int | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    video: Path | None = None,
    env: str | None = None,
    env_kwargs: SettingValues | None = None,
    info: Sequence[str] = (),
    changed_code: bool = False,
    ranking: bool = False,
) -> dict[str, Any]:
    """Each member's returns, in the form that `eval --json` prints. `env` replaces the run's.

    A `ranking` has episodes of its own: the winner's luck in those must not become its score.
    """
    stored = StoredRun.open(path, env=env, env_kwargs=env_kwargs, changed_code=changed_code)
    state, saved = stored_state(stored.folder, checkpoint)
    if env is not None:
        stored.check_matches(saved)
    state, members = state.reshape(-1), saved.facts["members"]
    diverged = saved.facts["records"]["diverged"]
    chosen = chosen_members(member, len(members))
    source = reporting(stored.env_source(), info or stored.settings.info)
    purpose: Purpose = "rank" if ranking else "evaluate"
    values = [
        {n: x for n, x in env_values(members[k]).items() if n not in (env_kwargs or {})}
        for k in (chosen if env in (None, stored.config.env) else ())
    ]
    returns = evaluate_on(
        stored.agent, state[chosen], source, episodes, seed, max_steps, video, purpose, values
    )
    # Each member's best policy is from a step of its own.
    steps = state["counters", "steps"].clamp(max=saved.facts["steps"]).tolist()
    results = [
        members[index]
        | ({"diverged": True} if str(index) in diverged else {})
        | {"steps": steps[index], "returns": returns.overall[row].tolist()}
        for row, index in enumerate(chosen)
    ]
    for part, columns in (("groups", returns.groups), ("info", returns.info)):
        for row, result in enumerate(results if columns else []):
            result[part] = {name: x[row].tolist() for name, x in columns.items()}
    return {"steps": max(result["steps"] for result in results), "members": results}
