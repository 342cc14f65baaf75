"""trl-agents as a contender."""

import tempfile

from trl_agents._run.evaluation import evaluate_on
from trl_agents._run.run import Run
from trl_agents._run.train import train
from trl_agents._tools.benchmark.workloads import Play, Tick, Workload
from trl_agents._training.assembly import run_settings
from trl_agents._training.lengths import ENDLESS

_SHORT_LOG = 100
_MEMBER_STEPS_A_ROW = 8_000


def run(workload: Workload, seed: int, tick: Tick) -> Play:
    """An ordinary run, with its folder and its log. It ticks at each row of that."""
    with tempfile.TemporaryDirectory() as folder:
        result = endless(workload, out=folder, seed=seed, callback=lambda x: tick(x[0]["step"]))
    return lambda episodes: evaluate_on(
        workload.agent, result.state, workload.source, episodes, 0, None
    ).overall.tolist()


def log_every(workload: Workload) -> int:
    """What a user has, or less where a row would take much longer than a turn."""
    s = workload.settings
    slow = workload.has_images or s.backend in ("eager", "traced")
    return min(s.log_every, max(_SHORT_LOG, 0 if slow else _MEMBER_STEPS_A_ROW // s.seeds))


def endless(workload: Workload, **changes: object) -> Run:
    """Train until a callback stops it."""
    usual = run_settings(workload.agent, {}, None).as_dict()
    settings = {name: x for name, x in workload.train_settings().items() if x != usual[name]}
    settings |= {"steps": ENDLESS, "eval_every": 0, "checkpoint_every": 0} | changes
    return train(workload.agent, workload.env, progress=False, **settings)
