"""trl-agents as a contender, and the floor that no implementation could get under."""

import contextlib
import tempfile
import time

import torch
from gymnasium.vector import VectorEnv
from torch.utils.flop_counter import FlopCounterMode

from trl_agents._benchmark.results import Floor
from trl_agents._benchmark.workloads import Play, Tick, Workload
from trl_agents._runs.evaluation import evaluate_on
from trl_agents._runs.run import Run
from trl_agents._runs.storage.folder import Row
from trl_agents._runs.train import train


def run(workload: Workload, seed: int, tick: Tick, seeds: int = 1) -> Play:
    """An ordinary run, with its folder and its log."""
    with tempfile.TemporaryDirectory() as folder:
        result = _train(
            workload,
            out=folder,
            seed=seed,
            seeds=seeds,
            log_every=1_000 if workload.on_policy else 100,
            callback=lambda rows: tick(rows[0]["step"]),
        )
    return lambda episodes: evaluate_on(
        workload.agent, result.state, workload.source, episodes, 0, None
    ).overall.tolist()


def floor(workload: Workload) -> Floor:
    """Seconds a step: its matrix work at the best rate measured here, and the environment's own."""
    counter, marks = FlopCounterMode(display=False), []

    def mark(rows: list[Row]) -> bool:
        marks.append(rows[0]["step"])
        if len(marks) == 1:
            counting.enter_context(counter)
        else:
            counting.close()
        return len(marks) == 2

    s = workload.settings
    period = s.envs * (s.rollout if workload.on_policy else s.update_every)
    extra = {} if workload.on_policy else {"warmup": 0}
    # The traced backend runs the same operations, where they can be counted.
    with contextlib.ExitStack() as counting:
        _train(workload, backend="traced", log_every=period, callback=mark, **extra)
    flops = counter.get_total_flops() / (marks[1] - marks[0])
    rate = max(_matrix_rate(side) for side in (128, 256, 512))
    return {
        "flops": flops,
        "gflops": rate / 1e9,
        "matrix": flops / rate,
        "env": _env_time(workload),
    }


def _train(workload: Workload, **changes: object) -> Run:
    settings = workload.train_settings()
    settings.update(steps=2**60, eval_every=0, checkpoint_every=0)
    settings.update(changes)
    return train(workload.agent, workload.source.given, progress=False, **settings)


def _matrix_rate(side: int) -> float:
    matrix, result, best = torch.ones(side, side), torch.empty(side, side), float("inf")
    for _ in range(50):
        start = time.perf_counter()
        torch.mm(matrix, matrix, out=result)
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best


def _env_time(workload: Workload, seconds: float = 0.5) -> float:
    """The time inside `step`, under random actions. Resets depend on skill, so are left out."""
    env = workload.source.make()
    assert not isinstance(env, VectorEnv)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(100)]
    actions = [
        action.item() if not action.shape and action.dtype.kind == "i" else action
        for action in actions
    ]
    spent, steps = 0.0, 0
    while spent < seconds:
        start = time.perf_counter()
        _, _, terminated, truncated, _ = env.step(actions[steps % len(actions)])
        spent, steps = spent + time.perf_counter() - start, steps + 1
        if terminated or truncated:
            env.reset()
    env.close()
    return spent / steps
