"""Running a sweep's jobs on a Ray cluster that is already up."""

import logging
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TypedDict

from trl_agents import __version__
from trl_agents._base.errors import InputError, require, summary
from trl_agents._store.files import writing
from trl_agents._tools.sweep.jobs import RETRIES, Job, Outcome

_PATIENCE = 60  # seconds for a node to answer


class _Node(TypedDict):
    """What we read of an entry of `ray.nodes()`."""

    NodeID: str
    NodeManagerAddress: str
    Alive: bool
    Resources: dict[str, float]


def run_on_ray(
    jobs: list[Job], address: str, out: Path, starting: Callable[[], None]
) -> Iterator[tuple[Job, Outcome]]:
    """Yields each job as it ends. Ray starts a killed one again, and it resumes.

    `starting` is called once the nodes have been checked.
    """
    if address.strip() in ("", "local"):  # with these, Ray would start a cluster
        raise InputError("--ray takes the address of a running cluster, such as HOST:6379 or auto.")
    ray = require("ray", "ray")
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:
        raise InputError(f"Can't reach a Ray cluster at {address} ({summary(error)}).") from error
    try:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        _check_nodes(ray, nodes, out)
        starting()
        running = {}
        for job in jobs:
            needs = {"num_cpus": max(1, job.settings["threads"])}
            needs["num_gpus"] = int(job.settings.get("device", "cpu").startswith("cuda"))
            if any(_has_enough(node["Resources"], **needs) for node in nodes):
                task = ray.remote(max_retries=RETRIES, max_calls=1, **needs)(_run_job)
                running[task.remote(job)] = job
            else:
                yield job, "No node has {num_cpus} CPUs and {num_gpus} GPUs.".format(**needs)
        while running:
            (done,), _ = ray.wait(list(running))
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = summary(error)
            yield running.pop(done), outcome
    finally:
        ray.shutdown()


def _run_job(job: Job) -> Outcome:
    return job.run()


def _has_enough(resources: dict[str, float], num_cpus: int, num_gpus: int) -> bool:
    return resources["CPU"] >= num_cpus and resources.get("GPU", 0) >= num_gpus


def _check_nodes(ray: ModuleType, nodes: list[_Node], out: Path) -> None:
    """Each node must have this version of the package, and find and write to the folder."""

    def look(token: str, version: str) -> str:  # sent by value, so it runs without the package
        try:
            import trl_agents
        except ImportError:
            return "doesn't have trl-agents installed"
        if trl_agents.__version__ != version:
            return f"has trl-agents {trl_agents.__version__}, not {version}"
        try:
            Path(token).unlink()
        except OSError:
            return "can't use the output folder"
        return ""

    if not nodes:
        raise InputError("The Ray cluster has no node with a CPU.")
    on_node = require("ray.util.scheduling_strategies", "ray").NodeAffinitySchedulingStrategy
    for node in nodes:
        token = out / f".shared-{uuid.uuid4().hex}"
        try:
            with writing(token):
                out.mkdir(parents=True, exist_ok=True)
                token.touch()
            task = ray.remote(num_cpus=0, scheduling_strategy=on_node(node["NodeID"], False))(look)
            problem = ray.get(task.remote(str(token), __version__), timeout=_PATIENCE)
        except ray.exceptions.RayError as error:
            problem = f"doesn't answer ({summary(error)})"
        finally:
            token.unlink(missing_ok=True)
        if problem:
            raise InputError(
                f"The node {node['NodeManagerAddress']} ({node['NodeID'][:8]}) {problem}. Every "
                f"node needs this version of trl-agents, and {out} on a shared file system."
            )
