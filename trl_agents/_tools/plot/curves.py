"""Learning curves from runs: the interquartile mean over seeds, with a confidence band."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trl_agents._agent.update.reporting import is_loss
from trl_agents._base.errors import InputError, notify, require, suggestion
from trl_agents._base.naming import SHIPPED_RECIPES
from trl_agents._envs.spaces import Array
from trl_agents._run.run import Run
from trl_agents._settings.config import Config
from trl_agents._settings.fields import described
from trl_agents._settings.run import ADJUSTABLE, REPORTING, RunSettings
from trl_agents._store.consistency import trained_config
from trl_agents._store.folder import RunFolder
from trl_agents._store.metrics import Row
from trl_agents.recipes import find_recipe

_COUNTS = ("step", "episodes", "updates", "seconds")  # the columns that are no means
_POINTS, _RESAMPLES = 200, 2_000
ENOUGH_SEEDS = 10  # below it a bootstrap is far too narrow, and any interval is rough
# Runs that differ only in these are seeds of one experiment.
_INCIDENTAL = {*ADJUSTABLE, "seed", "seeds", "vary", "paired", *REPORTING}


class Band(NamedTuple):
    x: Array
    middle: Array
    low: Array
    high: Array


@dataclass
class Curve:
    env: str
    agent: str
    settings: dict[str, object]
    source: str  # the first run that it was read from
    seeds: dict[int, Array] = field(default_factory=dict)  # each one's rows of x and y
    label: str = ""

    @property
    def is_rough(self) -> bool:
        return 1 < len(self.seeds) < ENOUGH_SEEDS

    def band(self) -> Band:
        """Over the range that every seed covers, with a 95% interval over seeds."""
        stats, series = require("scipy.stats", "plot"), list(self.seeds.values())
        end = min(rows[-1, 0] for rows in series)
        start = min(end, max(rows[0, 0] for rows in series))
        x = np.unique(np.concatenate([rows[:, 0] for rows in series]).clip(start, end))
        x = x if len(x) <= _POINTS else np.linspace(start, end, _POINTS)
        values = np.stack([np.interp(x, *rows.T) for rows in series])

        def iqm(sample: Array, axis: int = 0) -> Array:
            return np.asarray(stats.trim_mean(sample, 0.25, axis))

        if len(values) == 1:
            return Band(x, values[0], values[0], values[0])
        if self.is_rough:
            margin = _margin(values)
            return Band(x, iqm(values), iqm(values) - margin, iqm(values) + margin)
        options = {"n_resamples": _RESAMPLES, "method": "percentile", "batch": 200, "rng": 0}
        return Band(x, iqm(values), *stats.bootstrap((values,), iqm, **options).confidence_interval)


def _margin(values: Array) -> Array:
    """Half of Student's t interval for a trimmed mean, with Yuen's standard error."""
    cut = len(values) // 4
    kept, ordered = len(values) - 2 * cut, np.sort(values, 0)
    winsorized = ordered.clip(ordered[cut], ordered[-1 - cut])
    error = np.sqrt(winsorized.var(0) * len(values) / (kept * (kept - 1)))
    return np.asarray(require("scipy.stats", "plot").t.ppf(0.975, kept - 1) * error)


@dataclass(frozen=True)
class _Log:
    """What one run has logged. `place` names where, and `run` the run."""

    run: str
    place: str
    config: Config
    rows: list[Row]


def usual_column(runs: Sequence[Run | Path]) -> str:
    """An offline run plays only when it is evaluated."""
    configs = [x.config if isinstance(x, Run) else x.read_config() for x in _each_run(runs)]
    offline = any(x.settings.get("data") and not x.settings.get("online") for x in configs)
    return "eval_return" if offline else "return"


def _varied(config: Config) -> list[str]:
    return list(RunSettings.of({"vary": config.settings.get("vary", {})}).vary)


def _logs(runs: Sequence[Run | Path], x: str, y: str) -> Iterator[_Log]:
    for number, run in enumerate(_each_run(runs), 1):
        if isinstance(run, Run):
            name = str(run.out or f"run {number}")
            as_in_a_file = json.loads(json.dumps(run.config.settings, default=str))
            yield _Log(name, name, replace(run.config, settings=as_in_a_file), run.metrics)
        else:
            config, metrics = (
                trained_config(run, run.read_config(), strict=False),
                run.read_metrics(),
            )
            rows = metrics.rows([y], needed=["member", "seed", x, *_varied(config)])
            yield _Log(str(run.path), str(metrics.path), config, rows)


def read_curves(runs: Sequence[Run | Path], x: str, y: str) -> list[Curve]:
    """A curve for each experiment in these runs, run folders, or folders of them."""
    curves: list[Curve] = []
    columns: set[str] = set()
    blank = []
    for log in _logs(runs, x, y):
        config, rows, varied = log.config, log.rows, _varied(log.config)
        columns |= {name for row in rows for name, value in row.items() if value is not None}
        known = (config.env or "An environment made in code", config.agent or "")
        if not (config.env and config.agent):  # nothing says which such runs are alike
            known = (known[0], f"{known[1]} ({log.run})".strip())
        members: dict[int, list[Row]] = {}
        for row in rows:
            if row.get(y) is not None and np.isfinite(row[y]):
                members.setdefault(row["member"], []).append(row)
        blank += [] if members else [log.run]
        for history in members.values():
            first, last = history[0], history[-1]
            for name in ("seed", *varied):
                if len(found := {row[name] for row in history}) > 1:
                    raise InputError(
                        f"In {log.place}, member {first['member']} has more than one {name}: "
                        f"{', '.join(sorted(map(str, found)))}. Mend it, or move it away."
                    )
            settings = _settings_of(config, {name: first[name] for name in varied})
            if any(str(last[name]).lower() == "nan" for name in last if is_loss(name)):
                notify(f"Member {first['member']} of {log.run} diverged, and is still counted.")
            alike = (c for c in curves if (c.env, c.agent, c.settings) == (*known, settings))
            curve = next((c for c in alike if first["seed"] not in c.seeds), None)
            if curve is None:
                curves.append(curve := Curve(*known, settings, log.run))
            points = np.array([[row[x], row[y]] for row in history], float)
            points[:, 0] = np.maximum.accumulate(points[:, 0])  # a kill may cut the last time short
            if not y.startswith("eval_"):  # an evaluation is as long at the end as anywhere
                points[-1, 1] = _last_value(history, y)
            curve.seeds[first["seed"]] = points
    if not curves:
        advice = suggestion(y, columns) if columns else "They have logged nothing yet."
        raise InputError(f"These runs have no values of '{y}'. {advice}")
    if blank:
        notify(f"Left out, as they have no values of '{y}': {', '.join(blank)}.")
    _label(curves)
    return curves


def _last_value(history: list[Row], y: str) -> float:
    """A last row that covers few steps is pooled with the one before it."""
    steps = [0, *(row["step"] for row in history[-3:] if isinstance(row.get("step"), int))][-3:]
    if y in _COUNTS or len(steps) < 3:
        return history[-1][y]
    spans, values = np.diff(steps), [row[y] for row in history[-2:]]
    return float(np.average(values, weights=spans)) if 0 < 2 * spans[1] < spans[0] else values[1]


def _settings_of(config: Config, varied: dict[str, object]) -> dict[str, object]:
    """What sets a member apart. A setting that its run doesn't know of has its default."""
    common = {name: v for name, v in config.settings.items() if name not in _INCIDENTAL}
    defaults: dict[str, object] = {"wrappers": []}
    if config.agent not in SHIPPED_RECIPES:  # a user's code isn't imported to draw a plot
        return defaults | common | varied
    schema = find_recipe(config.agent).schema
    stored = schema.stored(schema.defaults).items()
    defaults |= {name: list(x) if isinstance(x, tuple) else x for name, x in stored}
    return defaults | common | schema.expand(varied)


def _each_run(runs: Sequence[Run | Path]) -> Iterator[Run | RunFolder]:
    seen: set[Path] = set()
    for path in runs:
        if isinstance(path, Run):
            yield path
            continue
        found = sorted(file.parent for file in path.expanduser().rglob("metrics.csv"))
        found = [folder for folder in found if (folder / "config.toml").is_file()]
        if not found:
            raise InputError(f"{path} is not a run folder, and holds none.")
        yield from (RunFolder(folder) for folder in found if folder.resolve() not in seen)
        seen |= {folder.resolve() for folder in found}


def _label(curves: list[Curve]) -> None:
    """Name each by what sets it apart from the others on its environment."""
    for curve in curves:
        rivals = [c for c in curves if (c.env, c.agent) == (curve.env, curve.agent)]
        distinctive = {
            name: value
            for name, value in curve.settings.items()
            if any(rival.settings.get(name, value) != value for rival in rivals)
        }
        twins = sum(rival.settings == curve.settings for rival in rivals) > 1
        source = [f"({curve.source})"] if twins else []
        curve.label = " ".join(filter(None, [curve.agent, described(distinctive), *source]))
