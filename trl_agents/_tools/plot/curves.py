"""Learning curves from runs: the interquartile mean over seeds, with a confidence band."""

import collections
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from trl_agents._agent.update.reporting import is_loss
from trl_agents._base.errors import InputError, notify, suggestion
from trl_agents._base.naming import SHIPPED_RECIPES
from trl_agents._envs.spaces import Array
from trl_agents._run.run import Run
from trl_agents._settings.config import Config
from trl_agents._settings.fields import described
from trl_agents._settings.run import ADJUSTABLE, ENV, REPORTING, RunSettings
from trl_agents._store.consistency import trained_config
from trl_agents._store.folder import RunFolder
from trl_agents._store.metrics import Row
from trl_agents.recipes import find_recipe

_UNKNOWN = "An environment made in code"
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
    ends: dict[int, int] = field(default_factory=dict)  # the step of each one's last value
    diverged: set[int] = field(default_factory=set)
    unfinished: set[int] = field(default_factory=set)  # whose run ended before its steps
    label: str = ""

    @property
    def is_rough(self) -> bool:
        return 1 < len(self.seeds) < ENOUGH_SEEDS

    def band(self) -> Band:
        """Over the range that every seed covers, with a 95% interval over seeds."""
        series = list(self.seeds.values())
        end = min(rows[-1, 0] for rows in series)
        start = min(end, max(rows[0, 0] for rows in series))
        x = np.unique(np.concatenate([rows[:, 0] for rows in series]).clip(start, end))
        x = x if len(x) <= _POINTS else np.linspace(start, end, _POINTS)
        values = np.stack([np.interp(x, *rows.T) for rows in series])
        return Band(x, *middle(values))


def middle(values: Array) -> tuple[Array, Array, Array]:
    """The interquartile mean of [seeds, points], and the ends of its 95% interval."""

    def iqm(sample: Array, axis: int = 0) -> Array:
        return np.asarray(stats.trim_mean(sample, 0.25, axis))

    if len(values) < ENOUGH_SEEDS:
        margin = _margin(values) if len(values) > 1 else 0
        return iqm(values), iqm(values) - margin, iqm(values) + margin
    return iqm(values), *bootstrap([values], iqm)


def bootstrap(samples: Sequence[Array], statistic: Callable[..., Array]) -> tuple[Array, Array]:
    """The ends of a 95% interval. Each sample is redrawn apart, so this is stratified."""
    options = {"n_resamples": _RESAMPLES, "method": "percentile", "batch": 200, "rng": 0}
    low, high = stats.bootstrap(samples, statistic, **options).confidence_interval
    return low, high


def _margin(values: Array) -> Array:
    """Half of Student's t interval for a trimmed mean, with Yuen's standard error."""
    cut = len(values) // 4
    kept, ordered = len(values) - 2 * cut, np.sort(values, 0)
    winsorized = ordered.clip(ordered[cut], ordered[-1 - cut])
    error = np.sqrt(winsorized.var(0) * len(values) / (kept * (kept - 1)))
    return np.asarray(stats.t.ppf(0.975, kept - 1) * error)


@dataclass(frozen=True)
class _Log:
    """What one run has logged. `place` names where, and `run` the run."""

    run: str
    place: str
    config: Config
    rows: list[Row]


def as_runs(runs: Sequence[Run | str | Path], user: str) -> list[Run | Path]:
    if not runs or not all(isinstance(run, Run | str | os.PathLike) for run in runs):
        raise InputError(f"{user} takes runs or their folders, each as an argument of its own.")
    return [run if isinstance(run, Run) else Path(run) for run in runs]


def configs(runs: Sequence[Run | Path]) -> list[Config]:
    return [x.config if isinstance(x, Run) else x.read_config() for x in _each_run(runs)]


def usual_column(runs: Sequence[Run | Path]) -> str:
    """An offline run plays only when it is evaluated."""
    offline = any(x.settings.get("data") and not x.settings.get("online") for x in configs(runs))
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


def read_curves(
    runs: Sequence[Run | Path],
    x: str,
    y: str,
    say: Callable[[str], None] = notify,
    as_scores: bool = False,
) -> list[Curve]:
    """A curve for each experiment in these runs, run folders, or folders of them.

    Args:
        as_scores: An environment's arguments make another task of it, and a member that diverged
            before its first value has NaN.
    """
    curves: list[Curve] = []
    columns: set[str] = set()
    blank = []
    for log in _logs(runs, x, y):
        config, varied, members = log.config, _varied(log.config), dict[int, list[Row]]()
        columns |= {name for row in log.rows for name, value in row.items() if value is not None}
        for row in log.rows:
            members.setdefault(row["member"], []).append(row)
        histories = {
            member: [row for row in rows if row.get(y) is not None and np.isfinite(row[y])]
            for member, rows in members.items()
        }
        for member, rows in members.items() if as_scores else ():
            if not histories[member] and _diverged(rows[-1]):
                histories[member] = [rows[-1] | {y: np.nan}]
        last_step, planned = log.rows[-1]["step"] if log.rows else 0, config.settings.get("steps")
        unfinished = isinstance(planned, int) and 0 < last_step < planned
        if as_scores and unfinished:
            say(f"{log.run} is unfinished, or diverged: it has {last_step:,} of {planned:,} steps.")
        lacking = [f"member {k} of {log.run}" for k, history in histories.items() if not history]
        blank += lacking if any(histories.values()) else [log.run]
        for history in filter(None, histories.values()):
            first, last = history[0], members[history[0]["member"]][-1]
            for name in ("seed", *varied):
                if len(found := {row[name] for row in history}) > 1:
                    raise InputError(
                        f"In {log.place}, member {first['member']} has more than one {name}: "
                        f"{', '.join(sorted(map(str, found)))}. Mend it, or move it away."
                    )
            seed, known = first["seed"], _experiment(log)
            settings = _settings_of(config, {name: first[name] for name in varied})
            known = (_task(log, known[0], settings), known[1]) if as_scores else known
            alike = (c for c in curves if (c.env, c.agent, c.settings) == (*known, settings))
            curve = next((c for c in alike if seed not in c.seeds), None)
            if curve is None:
                curves.append(curve := Curve(*known, settings, log.run))
            if _diverged(last):
                say(f"Member {first['member']} of {log.run} diverged, and is still counted.")
                curve.diverged.add(seed)
            if unfinished:
                curve.unfinished.add(seed)
            points = np.array([[row[x], row[y]] for row in history], float)
            points[:, 0] = np.maximum.accumulate(points[:, 0])  # a kill may cut the last time short
            if y.startswith("eval_"):  # an evaluation is as long at the end as anywhere
                last = history[-1]
            else:
                points[-1, 1] = _last_value(history, y)
            curve.seeds[seed], curve.ends[seed] = points, last["step"]
    if not curves:
        advice = suggestion(y, columns) if columns else "They have logged nothing yet."
        raise InputError(f"These runs have no values of '{y}'. {advice}")
    if blank:
        say(f"Left out, as they have no values of '{y}': {', '.join(blank)}.")
    _label(curves)
    return curves


def _diverged(row: Row) -> bool:
    return any(str(row[name]).lower() == "nan" for name in row if is_loss(name))


def _task(log: _Log, env: str, settings: dict[str, Any]) -> str:
    """Takes the environment's arguments out of `settings`."""
    varied = {n.removeprefix(ENV): settings.pop(n) for n in list(settings) if n.startswith(ENV)}
    arguments = described(dict(sorted((settings.pop("env_kwargs", {}) | varied).items())))
    return f"{env} ({log.run})" if env == _UNKNOWN else f"{env} {arguments}".strip()


def _experiment(log: _Log) -> tuple[str, str]:
    """Its environment and its agent. Only a name says which runs made in code are alike."""
    config, name = log.config, log.config.provenance.get("name")
    env = config.env or config.provenance.get("task") or _UNKNOWN
    if name or (config.env and config.agent):
        return str(env), str(name or config.agent)
    return str(env), f"{config.agent or ''} ({log.run})".strip()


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
            yield from [] if path.out and path.out.resolve() in seen else [path]
            seen |= {path.out.resolve()} if path.out else set()
            continue
        found = sorted(file.parent for file in path.expanduser().rglob("metrics.csv"))
        found = [folder for folder in found if (folder / "config.toml").is_file()]
        if not found:
            raise InputError(f"{path} is not a run folder, and holds none.")
        yield from (RunFolder(folder) for folder in found if folder.resolve() not in seen)
        seen |= {folder.resolve() for folder in found}


def _label(curves: list[Curve]) -> None:
    """Name each by the settings that set its agent's curves apart, on any environment."""
    rivals = [[c for c in curves if (c.env, c.agent) == (x.env, x.agent)] for x in curves]
    telling = {
        (curve.agent, name)
        for curve, others in zip(curves, rivals, strict=True)
        for name, value in curve.settings.items()
        if any(other.settings.get(name, value) != value for other in others)
    }
    for curve in curves:
        distinctive = {n: x for n, x in curve.settings.items() if (curve.agent, n) in telling}
        curve.label = f"{curve.agent} {described(distinctive)}".strip()
    for endings in ([f"({x.source})" for x in curves], [f"#{k}" for k in range(len(curves))]):
        counts = collections.Counter((curve.env, curve.label) for curve in curves)
        for curve, ending in zip(curves, endings, strict=True):
            curve.label += f" {ending}" * (counts[curve.env, curve.label] > 1)
