"""The program that runs RLtools, which can't share a process with torch.

Its argument is the descriptor of a connection, on which it first gets a `Training`. It then answers
"train" with its step count a little later, and a number of episodes with their greedy returns. An
error is sent as text.
"""

import importlib
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypedDict

import gymnasium
import numpy as np
from filelock import FileLock

from trl_agents._base.errors import summary

_INTERVAL = 0.1  # seconds between answers, which makes their cost vanish
_PENDULUM = """\
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
namespace tasks = rl_tools::rl::environments;
template <typename T, typename TI>
using ENVIRONMENT_FACTORY = tasks::Pendulum<tasks::pendulum::Specification<T, TI>>;
"""


class Training(TypedDict):
    algorithm: str
    options: dict[str, object]
    env: str
    env_kwargs: dict[str, Any]
    in_cpp: bool  # its own Pendulum takes the place of `env` in training
    folder: str  # for what it builds
    seed: int
    steps_a_call: int
    marks: list[int]  # it answers at these steps too, to be scored there


def _serve(pipe: Connection) -> None:
    training: Training = pipe.recv()
    state, steps = _module(training).State(training["seed"]), 0
    while request := pipe.recv():
        if request != "train":
            pipe.send(_play(state, _make(training), request, training["seed"]))
            continue
        end = time.perf_counter() + _INTERVAL
        pause_at = next((x for x in training["marks"] if x > steps), sys.maxsize)
        while True:
            state.step()
            steps += training["steps_a_call"]
            if steps >= pause_at or time.perf_counter() >= end:
                break
        pipe.send(steps)


def _module(training: Training) -> Any:
    rltools = importlib.import_module("rltools")

    folder, seeds = Path(training["folder"]), iter(range(training["seed"] * 10**6, sys.maxsize))

    def seeded() -> gymnasium.Env[Any, Any]:
        env = _make(training)
        env.reset(seed=next(seeds))
        return env

    in_cpp = {"path": str(folder), "observation_dim": 3, "action_dim": 1}
    with FileLock(folder / "lock"):
        (folder / "environment.h").write_text(_PENDULUM, "utf-8")
        return getattr(rltools, training["algorithm"])(
            in_cpp if training["in_cpp"] else seeded,
            enable_evaluation=False,
            STEP_LIMIT=10**15,
            **training["options"],
        )


def _make(training: Training) -> gymnasium.Env[Any, Any]:
    env = gymnasium.make(training["env"], **{"disable_env_checker": True} | training["env_kwargs"])
    return gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))  # as it demands


def _play(state: Any, env: gymnasium.Env[Any, Any], episodes: int, seed: int) -> list[float]:
    returns = [0.0] * episodes
    for episode in range(episodes):
        observation, done = env.reset(seed=seed * episodes + episode)[0], False
        while not done:
            action = state.action(observation.astype(np.float32)).clip(-1, 1)
            observation, reward, terminated, truncated, _ = env.step(action)
            returns[episode] += float(reward)
            done = terminated or truncated
    return returns


if __name__ == "__main__":
    connection = Connection(int(sys.argv[1]))
    try:
        _serve(connection)
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass  # the benchmark is over
    except Exception as error:
        connection.send(summary(error))
