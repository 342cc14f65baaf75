"""Refuses a change, during a run, to something of the user's that the run has its own copy of."""

from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError
from trl_agents._envs.hosts.contents import attributes, contents
from trl_agents._envs.hosts.source import HostSource
from trl_agents._envs.hosts.workers import WorkerBatch
from trl_agents._envs.physics.robot import MuJoCo
from trl_agents._envs.pure import hyper
from trl_agents._envs.pure.batch import PureSource
from trl_agents._python_state.watching import Watch
from trl_agents._torch import tree
from trl_agents._torch.locks import LOCK
from trl_agents._training.assembly import Source


class ReadOnce:
    def __init__(self, agent: Agent, source: Source, envs: object, count: int) -> None:
        self._agent, self._source, self._envs = agent, source, envs
        self._count = count  # of environments
        self._sample: Any = None
        with LOCK:
            found = self._values().items()
            self._before = {k: x.detach().clone() if isinstance(x, Tensor) else x for k, x in found}
        self._env_change: Callable[[], str | None] | None = None

    def watch_environment(self) -> None:
        """Until the next check, which must come before the next step."""
        source = self._source
        if isinstance(source, PureSource) and isinstance(source.env, MuJoCo) and not source.id:
            self._env_change = source.env.check_model
        if not isinstance(source, HostSource):
            return
        if isinstance(self._envs, WorkerBatch):
            if self._sample is None:  # it reaches here what those in the workers would
                self._sample = source.make()
                self._sample.close()
            self._env_change = Watch(self._sample, source.is_instance and source.given).change
        elif source.is_instance and self._count > (source.num_envs or 1):
            before = _plain_attributes(source.given)
            self._env_change = lambda: _first_changed(_plain_attributes(source.given), before)

    def check(self) -> None:
        change, self._env_change = self._env_change, None
        if label := change and change():
            raise InputError(
                f"'{label}' was changed during the run, whose copies of the environment can't "
                "follow. Pass a function that makes environments which share it, with no workers."
            )
        with LOCK:  # another thread may have bound the modules
            changed = _first_changed(self._values(), self._before)
        if changed:
            raise InputError(
                f"'{changed}' was changed during the run, which only reads it at its start. "
                "Change an agent's weights and numbers in its state, with a ta.Stage or `revise`, "
                "and an environment's with its `adapt`. For another time limit, go on in a new "
                "run, with `state=`."
            )

    def _values(self) -> dict[str, object]:
        found, source = self._agent.read_once(), self._source
        if isinstance(source, PureSource):
            found["env.max_episode_steps"] = source.env.max_episode_steps
            found |= {f"env.hyper['{n}']": x for n, x in hyper.as_tensors(source.env).items()}
        return found


def _plain_attributes(env: object) -> dict[str, object]:
    """Of it and its wrappers. Rendering it may set others."""
    return {
        f"{type(part).__name__}.{name}@{k}": x.tobytes() if isinstance(x, np.ndarray) else x
        for k, part in enumerate(x for x in contents(env) if hasattr(type(x), "step"))
        for name, x in attributes(part).items()
        if isinstance(x, Number | str | np.ndarray) and not name.startswith("_")
    }


def _first_changed(now: dict[str, object], before: dict[str, object]) -> str | None:
    changed = (name for name, x in now.items() if not _same(x, before.get(name)))
    return next((name.partition("@")[0] for name in changed), None)  # "@" tells twins apart


def _same(now: object, before: object) -> bool:
    if isinstance(now, Tensor) and isinstance(before, Tensor):
        return now.equal(before) or (now.shape == before.shape and tree.equal(now, before))
    return now is before or bool(now == before)
