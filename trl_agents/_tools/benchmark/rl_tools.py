"""RLtools' PPO and SAC, with the networks, batches and update ratio of ours."""

import hashlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
from gymnasium.spaces import Box

from trl_agents._jit import cache_folder
from trl_agents._recipe.recipe import Origin, origin_of
from trl_agents._tools.benchmark import rl_tools_process
from trl_agents._tools.benchmark.rl_tools_process import Training
from trl_agents._tools.benchmark.workloads import Tick, UnsupportedError, Workload

_SHARED_AGENTS = ("ppo", "sac")
_IN_CPP = "pure/Pendulum-v1"


def can_race(workload: Workload) -> bool:
    """Whether it is installed, and has this agent for such actions."""
    origin = origin_of(workload.agent)
    shared = origin is not None and origin.recipe.name in _SHARED_AGENTS
    continuous = isinstance(workload.source.spaces.action, Box)
    return shared and continuous and importlib.util.find_spec("rltools") is not None


def run(workload: Workload, seed: int, tick: Tick) -> None:
    """On a pure environment, it uses its own in C++. Its process ends with this one."""
    training, threads = training_for(workload, seed), str(workload.settings.threads)
    if sys.platform == "linux" and not any(importlib.metadata.distributions(name="mkl")):
        raise UnsupportedError("it is several times slower without MKL. Install 'rltools[mkl]'")
    os.makedirs(training["folder"], exist_ok=True)
    variables = {"MKL_NUM_THREADS": threads, "OMP_NUM_THREADS": threads}
    variables["TMPDIR"] = training["folder"]  # it loads machine code from there
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    pipe, theirs = multiprocessing.Pipe()
    with theirs:
        subprocess.Popen(
            [sys.executable, "-m", rl_tools_process.__name__, str(theirs.fileno())],
            env=os.environ | variables,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    pipe.send(training)
    while not tick(_ask(pipe, "train"), lambda episodes: _ask(pipe, episodes)):
        pass


def training_for(workload: Workload, seed: int) -> Training:
    origin, s = workload.plain_origin(_SHARED_AGENTS), workload.settings
    if workload.is_pure and (workload.source.id != _IN_CPP or s.env_kwargs):
        raise UnsupportedError("of our pure environments it has only Pendulum, without env_kwargs")
    if torch.device(s.device).type != "cpu":
        raise UnsupportedError("its Python package runs only on a CPU")
    if workload.source.time_limit is None:
        raise UnsupportedError("it needs a time limit")
    own = _ppo(workload, origin) if workload.on_policy else _sac(workload, origin)
    options, env = _networks(origin) | own, workload.on_original().registered_id()
    build = repr((origin.recipe.name, options, workload.source.id, s.env_kwargs, sys.prefix))
    build += importlib.metadata.version("rltools")
    return {
        "algorithm": origin.recipe.name.upper(),
        "options": options,
        "env": env,
        "env_kwargs": dict(s.env_kwargs),
        "in_cpp": workload.is_pure,
        "folder": str(
            cache_folder() / f"rltools-{hashlib.sha256(build.encode()).hexdigest()[:16]}"
        ),
        "seed": seed,
        "steps_a_call": workload.period,
        "marks": list(workload.marks),
    }


def _ask(pipe: Connection, request: object) -> Any:
    try:
        pipe.send(request)
        reply = pipe.recv()
    except (EOFError, OSError):
        raise UnsupportedError("its process died") from None
    if isinstance(reply, str):
        raise UnsupportedError(f"it failed with {reply}")
    return reply


def _networks(origin: Origin) -> dict[str, object]:
    s = origin.settings
    if len(set(s.hidden)) != 1:
        raise UnsupportedError("its hidden layers all have one width")
    if s.activation not in ("relu", "tanh") or s.optimizer != "adam":
        raise UnsupportedError("it is given only relu or tanh, and adam")
    network = {
        "HIDDEN_DIM": s.hidden[0],
        "NUM_LAYERS": len(s.hidden) + 1,  # it counts the output layer
        "ACTIVATION_FUNCTION": s.activation.upper(),
    }
    both = {f"{role}_{name}": x for role in ("ACTOR", "CRITIC") for name, x in network.items()}
    return both | {"GAMMA": s.gamma, "OPTIMIZER_BETA_1": s.betas[0], "OPTIMIZER_BETA_2": s.betas[1]}


def _ppo(workload: Workload, origin: Origin) -> dict[str, object]:
    s, agent_settings = workload.settings, origin.settings
    if agent_settings.shared:
        raise UnsupportedError("it has no 'shared'")
    return {
        "N_ENVIRONMENTS": s.envs,
        "ON_POLICY_RUNNER_STEPS_PER_ENV": s.rollout,
        "N_EPOCHS": agent_settings.epochs,
        "BATCH_SIZE": s.envs * s.rollout // agent_settings.minibatches,
        "LAMBDA": agent_settings.gae_lambda,
        "EPSILON_CLIP": agent_settings.clip,
        "ACTION_ENTROPY_COEFFICIENT": agent_settings.entropy_coeff,
        "NORMALIZE_ADVANTAGE": agent_settings.normalize_advantage,
        "INITIAL_ACTION_STD": 1.0,
        "OPTIMIZER_ALPHA": agent_settings.lr,
    }


def _sac(workload: Workload, origin: Origin) -> dict[str, object]:
    s, agent_settings = workload.settings, origin.settings
    if (s.envs, s.update_every, s.updates, s.n_step) != (1, 1, 1, 1):
        raise UnsupportedError("it is given only one environment, and one plain update a step")
    if s.warmup < s.batch_size:
        raise UnsupportedError("its warmup must fill a batch")
    return {
        "ACTOR_BATCH_SIZE": s.batch_size,
        "CRITIC_BATCH_SIZE": s.batch_size,
        "N_WARMUP_STEPS": s.warmup,
        "REPLAY_BUFFER_CAP": s.buffer_size,
        "CRITIC_POLYAK": 1 - agent_settings.tau,
        "ALPHA": agent_settings.alpha,
        "OPTIMIZER_ALPHA": agent_settings.critic_lr,
    }
