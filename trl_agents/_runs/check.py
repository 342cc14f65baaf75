"""`check`: finds the mistakes in a composed agent that would give a plausible, wrong curve."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from trl_agents import random
from trl_agents._agent.agent import Agent, State
from trl_agents._agent.composed import Composed, composed
from trl_agents._base.errors import InputError, RunError, notify
from trl_agents._envs.hosts.base import EnvError, Seeds
from trl_agents._envs.hosts.opening import open_envs
from trl_agents._envs.source import EnvLike, EnvSource
from trl_agents._runs.evaluation import check_fit
from trl_agents._runs.population import as_nest
from trl_agents._transforms import tree
from trl_agents._transforms.jit import Backend, jit
from trl_agents._transforms.tracing import TraceError
from trl_agents.memory._base import as_tensors

_ENVS, _ROLLOUT, _UPDATES = 2, 16, 4
_LONGEST_WAIT = 1_000_000  # updates: a target that is copied less often never moves in practice


class CheckError(InputError, AssertionError):
    """An agent failed `check`."""


def check(agent: Agent, env: EnvLike, *, backend: Backend = "traced") -> list[str]:
    """Test an agent on a few steps of `env`, in seconds. Gives the names of the checks it passed.

    Args:
        backend: The one to compare with "eager". "compiled" takes longer.

    Raises:
        InputError: Lists every problem that was found.
    """
    source = EnvSource(env)
    check_fit(agent, source)
    trial = _Trial(composed(agent, "check"), source, backend)
    checks: dict[str, Callable[[], Iterator[str]]] = {
        "purity": trial.purity,
        "backends": trial.backends,
        "vmap": trial.vmap,
        "gradients": trial.gradients,
        "targets": trial.targets,
        "actions": trial.actions,
    }
    passed, problems = [], []
    for name, find in checks.items():
        try:
            found = [f"- {name}: {problem}" for problem in find()]
        except TraceError as error:
            notify(f"Skipped the check of {name}. {error}")
            continue
        problems += found
        passed += [] if found else [name]
    if problems:
        raise CheckError("\n".join(["The agent failed its checks:", *problems]))
    return passed


class _Trial:
    """Each check yields the problems that it finds."""

    def __init__(self, agent: Composed, source: EnvSource, backend: Backend) -> None:
        self.agent, self.backend, self.key = agent, backend, random.key(0)
        self.attributes = self._attributes()
        self.state, self.batch = self._collect(source)
        self.observation = self.batch.select(*(f.key for f in source.spaces.fields)).reshape(-1)
        self.calls: dict[str, Any] = {
            "act": (agent.act, self.observation),
            "update": (agent.update, self.batch),
        }

    def purity(self) -> Iterator[str]:
        for name, (function, data) in self.calls.items():
            inputs, generator = (self.state.clone(), data.clone()), torch.get_rng_state()
            first, second = (function(*inputs, self.key) for _ in range(2))
            if where := _difference(inputs, (self.state, data), exact=True):
                yield f"{name} changes '{where}' in its input."
            if where := _difference(first, second, exact=True):
                yield (
                    f"two equal calls of {name} differ in '{where}'. A module keeps hidden state, "
                    "or draws from NumPy or `random`."
                )
            if not torch.equal(generator, torch.get_rng_state()):
                yield f"{name} moves torch's global generator."
        for label, value in self._attributes().items():
            if self.attributes.get(label) != value:
                yield f"{label[1]} is hidden state: it changes in a call. Make it a buffer."

    def backends(self) -> Iterator[str]:
        for name, (function, data) in self.calls.items():
            fast, state = jit(function, self.backend), self.state
            for number, key in enumerate(random.split(self.key, _UPDATES), 1):
                # Both start from one state each time, so that rounding can't build up.
                results = function(state, data, key), fast(state, data, key)
                if where := _difference(*results, ignored=self._adrift):
                    yield (
                        f"{self.backend} {name} differs from eager in '{where}' at call {number}. "
                        "Tracing may have frozen a Python value that changes: make it a buffer."
                    )
                    break
                state = results[0][0]

    def vmap(self) -> Iterator[str]:
        members = [self.state, self.agent.update(self.state, self.batch, self.key)[0]]
        own_keys = random.split(self.key)
        for name, (function, data) in self.calls.items():
            stacked = torch.stack(members), torch.stack([data, data]), own_keys
            together = torch.vmap(function)(*stacked)
            for index, (state, key) in enumerate(zip(members, own_keys, strict=True)):
                results = function(state, data, key), [x[index] for x in together]
                if where := _difference(*results, ignored=self._adrift):
                    yield f"vmapped {name} differs from a loop in '{where}'."
                    break

    def gradients(self) -> Iterator[str]:
        learning, state = self.agent.learning, self.state
        trained = {name for runner in learning.phases for name in runner.trained}
        reached: set[str] = set()
        for key in random.split(self.key, _UPDATES):  # a layer of zeros blocks only the first
            with torch.no_grad():
                nest, batch = learning.prepared(as_nest(state), self.batch, key)
            for runner in learning.phases:
                found = runner.gradients(nest, batch, key)[0]
                if broken := [name for name, x in found.items() if not x.isfinite().all()]:
                    yield f"the gradient of {_listed(broken)} is NaN or infinite."
                    return
                reached |= {name for name, gradient in found.items() if gradient.any()}
            state = self.agent.update(state, self.batch, key)[0]
        if unreached := sorted(trained - reached):
            yield f"no gradient reaches {_listed(unreached)}. Is an output detached, or unused?"
        if left_out := sorted(set(learning.inventory.names("params")) - trained):
            yield f"no phase trains {_listed(left_out)}. To freeze it, set requires_grad to False."

    def targets(self) -> Iterator[str]:
        learning = self.agent.learning
        names = learning.inventory.names("targets")
        if names and learning.target_update is None:
            yield "the loss has target networks, and they never move: pass `updater`."
        elif names:
            wait = int(self.state["hyper"].get("target_every", 1)) * learning.updater_every
            state = self.state.clone()
            state["targets"] = state["targets"].apply(lambda target: target + 1)
            state["counters", "updates"] = torch.tensor(min(wait, _LONGEST_WAIT) - 1)
            moved = self.agent.update(state, self.batch, self.key)[0]["targets"]
            if still := [
                name for name in names if torch.equal(moved[name], state["targets", name])
            ]:
                yield f"the target {_listed(still)} never moves. Check the updater's numbers."

    def actions(self) -> Iterator[str]:
        acting, actions = self.agent.acting, self.agent.acting.actions
        assert actions is not None
        if not self.batch["action"].isfinite().all():
            yield "some are NaN or infinite."
        elif actions.continuous and not acting.keeps_unclipped:
            # Far from the usual observations too: an unbounded output often starts out small.
            wide = self.observation.apply(lambda x: x * 100 if x.is_floating_point() else x)
            policy = self.agent.policy(self.state).module
            raw = policy(torch.cat([self.observation, wide]))["action"].detach()
            if not torch.allclose(raw, actions.in_space(raw), atol=1e-4):
                yield (
                    f"the policy can leave {actions.spaces.action}. Its actions are clipped for "
                    "the environment, but not inside the loss. End it with tanh and Bounds."
                )

    @functools.cached_property
    def _adrift(self) -> tuple[str, ...]:
        """Weights whose gradient is only rounding, as before a BatchNorm. Adam magnifies that."""
        learning = self.agent.learning
        with torch.no_grad():
            nest, batch = learning.prepared(as_nest(self.state), self.batch, self.key)
        adrift = []
        for runner in learning.phases:
            sizes = {
                n: x.abs().max() for n, x in runner.gradients(nest, batch, self.key)[0].items()
            }
            adrift += [
                name for name, size in sizes.items() if 0 < size < 1e-5 * max(sizes.values())
            ]
        return tuple(adrift)

    def _collect(self, source: EnvSource) -> tuple[State, TensorDict]:
        """A state, and a batch of real transitions."""
        agent, actions = self.agent, self.agent.acting.actions
        assert actions is not None
        length = math.lcm(_ROLLOUT, *(runner.phase.minibatches for runner in agent.learning.phases))
        state, steps = agent.init(self.key), []
        seeds = Seeds((0,), source.num_envs or (1 if source.is_instance else _ENVS))
        with contextlib.closing(open_envs(source, seeds)) as envs:
            try:
                envs.start()
                for key in random.split(self.key, length):
                    observation = TensorDict(as_tensors(envs.observation), [envs.count]).clone()
                    state, step = agent.act(state, observation, key)
                    played, space = actions.playable(step["action"]).numpy(), actions.spaces.action
                    if not (actions.continuous or all(map(space.contains, played))):
                        raise CheckError(f"The agent's actions {played.tolist()} leave {space}.")
                    envs.step(played)
                    outcome = TensorDict(as_tensors(envs.transition), [envs.count])["next"]
                    steps.append(step.set("next", outcome.clone()))
            except EnvError as error:
                raise RunError(f"{error}.") from error
        batch = torch.stack(steps, 1)
        return state, batch if agent.learning.on_policy else batch.reshape(-1)

    def _attributes(self) -> dict[tuple[int, str], Any]:
        """The plain values that the modules hold outside their parameters and buffers."""
        found = {}
        for module in self.agent.learning.inventory.modules:
            if not type(module).__module__.startswith(("torch.", "torchrl.", "tensordict.")):
                for name, value in vars(module).items():
                    if isinstance(value, Tensor | int | float | list) and not name.endswith(
                        "_keys"
                    ):
                        summary = len(value) if isinstance(value, list) else value
                        label = id(module), f"{type(module).__name__}.{name}"
                        found[label] = repr(
                            value.tolist() if isinstance(value, Tensor) else summary
                        )
        return found


def _difference(
    first: Any, second: Any, exact: bool = False, ignored: tuple[str, ...] = ()
) -> str | None:
    """The first key at which two sequences of TensorDicts differ."""
    for left, right in zip(first, second, strict=True):
        others = tree.by_path(right)
        for path, value in tree.by_path(left).items():
            if path[-1].endswith(ignored):
                continue
            tolerance = 0.0 if exact or not value.is_floating_point() else 1e-3
            if not torch.allclose(value, others[path], tolerance, tolerance / 10, equal_nan=True):
                return ".".join(path)
    return None


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + more
