"""The time from typing a command to its first update, and to getting the prompt back."""

import contextlib
import csv
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

from trl_agents._base.errors import RunError
from trl_agents._recipe.recipe import Origin, origin_of
from trl_agents._settings.config import Config, layered
from trl_agents._settings.run import RunSettings
from trl_agents._tools.benchmark import baselines3
from trl_agents._tools.benchmark.results import FirstUpdate, Process, WholeProcess
from trl_agents._tools.benchmark.workloads import UnsupportedError, Workload


class Timing(NamedTuple):
    seconds: float
    printed: str
    first_update: float


def measure(workload: Workload, tuned: bool, with_sb3: bool) -> WholeProcess | None:
    """Seconds for `trl-agents train`, and for Stable-Baselines3 with the same settings.

    With `tuned`, DQN on CartPole has its preset, as it does for a user who gives no flags.
    """
    origin = origin_of(workload.agent)
    if origin is None or workload.source.id is None or not _has_a_command(origin):
        return None
    tuned = tuned and workload.name == "dqn CartPole-v1" and origin.given <= {"double"}
    usual = layered(origin.recipe.schema, origin.recipe.preset("CartPole-v1").settings)[1]
    tuned = tuned and origin.of_run in ({}, usual)
    workload = with_preset(workload) if tuned else workload
    variants = {workload.is_pure: workload}
    with contextlib.suppress(UnsupportedError):
        variants[False] = workload.on_original()
    result = _described(workload, "tuned" if tuned else "the workload's")
    for pure, variant in variants.items():
        times, first, result["updates"] = _ours(variant, tuned, widened=variant is workload)
        if first and variant is workload:
            result["first_update"] = first
        if pure:
            result["pure"] = times
        else:
            result["cold"], result["warm"] = times["cold"], times["warm"]
    if with_sb3 and importlib.util.find_spec("stable_baselines3"):
        try:
            with tempfile.TemporaryDirectory() as folder:
                seconds, printed, _ = _timed(baselines3.command(workload.on_original()), folder)
            result["stable_baselines3"] = seconds
            result["stable_baselines3_updates"] = int(printed.split()[-1])
        except (UnsupportedError, RunError) as reason:
            result["stable_baselines3_skipped"] = str(reason)
    return result


def with_preset(workload: Workload) -> Workload:
    """What `trl-agents train` makes of the workload's agent and environment, with no flags.

    Layer normalisation is left out, as the other library has none. Our command keeps it.
    """
    origin = origin_of(workload.agent)
    assert origin is not None
    recipe, preset = origin.recipe, origin.recipe.preset(str(workload.source.id)).settings
    given = {"threads": 1, "layer_norm": False}
    agent_settings, settings = layered(recipe.schema, recipe.run_defaults, preset, given)
    run = RunSettings.of(settings)
    agent = recipe.made(origin.subject, recipe.values(agent_settings, run), {})
    return Workload.of(agent, workload.env, run)


def _described(workload: Workload, settings: str) -> WholeProcess:
    result = WholeProcess(steps=workload.settings.steps, settings=settings, updates=0)
    origin = origin_of(workload.agent)
    if origin and isinstance(hidden := origin.values.get("hidden"), tuple | list):
        result["hidden"] = list(hidden)
    if not workload.on_policy:
        result["batch_size"] = workload.settings.batch_size
    return result


def _ours(
    workload: Workload, tuned: bool, widened: bool
) -> tuple[Process, FirstUpdate | None, int]:
    """The seconds in all, those to the first update if there is one, and the count of updates."""
    origin, env = origin_of(workload.agent), str(workload.source.id)
    assert origin is not None
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "trl_agents", "train", origin.recipe.name, env]
        if not tuned:
            values = origin.recipe.schema.stored(origin.values) | workload.train_settings()
            config = Config(origin.recipe.name, env, values)
            Path(folder, "config.toml").write_text(config.text(), "utf-8")
            command += ["--config", f"{folder}/config.toml"]

        def timed(name: str, *flags: str) -> Timing:
            out = Path(folder, name)
            return _timed([*command, *flags, "--out", str(out)], folder, out, to_the_end=not flags)

        cold, warm = timed("cold"), timed("warm")
        times, updates = (
            Process(cold=cold.seconds, warm=warm.seconds),
            _updates(Path(folder, "warm")),
        )
        if not updates:
            return times, None, 0
        first = FirstUpdate(cold=cold.first_update, warm=warm.first_update)
        if widened and isinstance(hidden := origin.values.get("hidden"), tuple | list) and hidden:
            wider = timed("wider", "--hidden", *(str(size + 16) for size in hidden))
            first["new_width"] = wider.first_update
    return times, first, updates


def _updates(run: Path) -> int:
    """As far as a run has logged them."""
    with contextlib.suppress(OSError, ValueError, TypeError):  # it may be writing
        *_, last = csv.DictReader((run / "metrics.csv").read_text("utf-8").splitlines())
        return int(last["updates"])
    return 0


def _has_a_command(origin: Origin) -> bool:
    recipe = origin.recipe
    in_code = recipe.schema.stored(origin.values).keys() & recipe.schema.in_code
    return not (in_code or "<" in recipe.name or recipe.name.startswith("__main__:"))


def caches_in(folder: str) -> dict[str, str]:
    """Environment variables. Inductor keeps its precompiled headers in the temporary folder."""
    return {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "TMPDIR": folder}


def _timed(
    arguments: list[str], folder: str, run: Path | None = None, to_the_end: bool = True
) -> Timing:
    """Python with these arguments, which may write a `run` folder."""
    caches = caches_in(folder)
    caches["PYTHONPATH"] = os.pathsep.join(sys.path)  # where a user's recipe was found
    start, command = time.perf_counter(), [sys.executable, *arguments]
    with subprocess.Popen(
        command, env=os.environ | caches, stdout=PIPE, stderr=PIPE, text=True
    ) as process:
        while run and process.poll() is None and not _updates(run):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=0.02)
        first_update = time.perf_counter() - start
        if not to_the_end:
            process.terminate()
        printed, errors = process.communicate()
    if process.returncode and (to_the_end or not (run and _updates(run))):
        raise RunError(f"A timed process failed: {errors.strip().splitlines()[-1:]}")
    return Timing(time.perf_counter() - start, printed, first_update)
