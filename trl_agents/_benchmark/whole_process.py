"""The time from typing a command to getting the prompt back."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trl_agents._agent.traits import Origin
from trl_agents._base.errors import RunError
from trl_agents._benchmark.results import WholeProcess
from trl_agents._benchmark.workloads import Workload
from trl_agents._settings.config import Config

_CARTPOLE_STEPS = 50_000
# The RL Zoo's tuned settings for this task.
_ZOO_CARTPOLE = f"""
import torch
from stable_baselines3 import DQN
torch.set_num_threads(1)
DQN("MlpPolicy", "CartPole-v1", learning_rate=2.3e-3, batch_size=64, buffer_size=100_000,
    learning_starts=1000, target_update_interval=10, train_freq=256, gradient_steps=128,
    exploration_fraction=0.16, exploration_final_eps=0.04, policy_kwargs=dict(net_arch=[256, 256]),
    device="cpu", seed=0).learn({_CARTPOLE_STEPS})
"""


def measure(workload: Workload, steps: int, tuned: bool) -> WholeProcess | None:
    """Seconds for `trl-agents train` with an empty compile cache, and then with a full one.

    With `tuned`, DQN on CartPole uses each library's own tuned settings, for 50,000 steps.
    """
    origin, env = workload.agent.traits.origin, workload.source.id
    if origin is None or env is None or not _has_a_command(origin):
        return None
    recipe = origin.recipe
    tuned = tuned and (recipe.name, env) == ("dqn", "CartPole-v1")
    steps = _CARTPOLE_STEPS if tuned else steps
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "trl_agents", "train", recipe.name, env, "--steps", str(steps)]
        if not tuned:
            values = recipe.schema.stored(origin.values) | workload.train_settings()
            config = Config(recipe.name, env, values)
            Path(folder, "config.toml").write_text(config.text(), "utf-8")
            command += ["--config", f"{folder}/config.toml"]
        cold = _seconds([*command, "--out", f"{folder}/cold"], folder)
        warm = _seconds([*command, "--out", f"{folder}/warm"], folder)
        settings = "tuned" if tuned else "the workload's"
        result = WholeProcess(steps=steps, settings=settings, cold=cold, warm=warm)
        if tuned and importlib.util.find_spec("stable_baselines3"):
            result["stable_baselines3"] = _seconds(["-c", _ZOO_CARTPOLE], folder)
    return result


def _has_a_command(origin: Origin) -> bool:
    recipe = origin.recipe
    in_code = recipe.schema.stored(origin.values).keys() & recipe.schema.in_code
    return not (in_code or "<" in recipe.name or recipe.name.startswith("__main__:"))


def _seconds(arguments: list[str], folder: str) -> float:
    # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
    caches = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "TMPDIR": folder}
    caches["PYTHONPATH"] = os.pathsep.join(sys.path)  # where a user's recipe was found
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | caches, capture_output=True, text=True
    )
    if done.returncode:
        raise RunError(f"A timed process failed: {done.stderr.strip().splitlines()[-1:]}")
    return time.perf_counter() - start
