"""`check`: finds the mistakes in a composed agent that would give a plausible, wrong curve."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_agents import random
from trl_agents._agent.agent import Agent, State, check_is_agent
from trl_agents._agent.composed import Composed
from trl_agents._agent.update import time_order
from trl_agents._agent.update.phase_runner import PhaseRunner
from trl_agents._base import trials
from trl_agents._base.errors import InputError, notify
from trl_agents._datasets.source import DataLike, DataSource
from trl_agents._envs.pure.batch import PureSource, play_randomly
from trl_agents._envs.source import EnvLike, observe_state
from trl_agents._jit import Backend, HiddenStateError, TraceError, jit
from trl_agents._python_state.snapshot import Snapshot
from trl_agents._tools.check import stock_comparison
from trl_agents._tools.check.examples import CheckError, learners_with_batches
from trl_agents._torch import tree
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.tree import Nest
from trl_agents._training.assembly import source_for
from trl_agents._training.collecting import check_fit

_UPDATES = 4
_VERIFIED_STEPS, _RANDOM_STEPS = 32, 2_000  # of a pure environment
_LONGEST_WAIT = 1_000_000  # updates: a target that is copied less often never moves in practice


@trials.trial("Checking the agent")
def check(
    agent: Agent,
    env: EnvLike | DataLike,
    *,
    backend: Backend = "traced",
    step_info: Sequence[str] | None = None,
) -> list[str]:
    """Test an agent on a few steps of `env`, in seconds. Gives the names of the checks it passed.

    A pure environment is tested too: for purity, and for values outside its spaces. An agent
    that learns from data alone takes that in place of `env`. In a team, each group's is tested.

    Args:
        backend: The one to compare with "eager". "compiled" takes longer.
        step_info: The numbers of each step's info that the agent learns from.

    Raises:
        InputError: Lists every problem that was found.
    """
    check_is_agent(agent)
    is_an_id = isinstance(env, str) and not Path(env).expanduser().is_dir()
    plays = agent.traits.experience.needs_env or is_an_id
    source = source_for(agent, env, step_info=step_info) if plays else DataSource(env)  # type: ignore[arg-type]
    if not isinstance(source, DataSource):
        check_fit(agent, source)
        observe_state(source, agent.traits.global_state)
    passed, problems, skipped = [], [], set()
    if isinstance(source, PureSource):
        try:
            source.rules.verify(_VERIFIED_STEPS)
            play_randomly(source, _RANDOM_STEPS)
        except InputError as error:
            raise CheckError(f"The environment failed its checks: {error}") from error
        passed.append("environment")
    for where, parts in learners_with_batches(agent, source).items():
        for name, find in _Trial(*parts, backend).checks().items():
            try:
                problems += [f"- {name}{where}: {problem}" for problem in find()]
            except HiddenStateError as error:
                problems.append(f"- purity{where}: {error}")
            except TraceError as error:
                notify(f"Skipped the check of {name}{where}. {error}")
                skipped.add(name)
            passed.append(name)
    if problems:
        raise CheckError("\n".join(["The agent failed its checks:", *dict.fromkeys(problems)]))
    return [name for name in dict.fromkeys(passed) if name not in skipped]


class _Trial:
    """Each check yields the problems that it finds."""

    def __init__(self, agent: Composed, state: State, batch: TensorDict, backend: Backend) -> None:
        self.agent, self.backend, self.key = agent, backend, random.key(0)
        self.state, self.batch = state, batch
        if spaces := agent.traits.spaces:
            self.observation = batch.select(*(field.key for field in spaces.fields)).reshape(-1)
        else:
            self.observation = batch.select(*agent.policy_module.in_keys, strict=False)
        time_order.check_has_time(agent.traits.time_axis, self.batch, sampled=True)
        if self.batch.ndim > 1:
            time_order.check_time_is_last(agent.traits.time_axis, self.batch, "A run's batches")
        self.calls: dict[str, tuple[Callable[..., tuple[State, TensorDict]], TensorDict]] = {
            "act": (agent.act, self.observation),
            "update": (agent.update, self.batch),
        }

    def checks(self) -> dict[str, Callable[[], Iterator[str]]]:
        found = [self.purity, self.backends, self.vmap]
        found += [self.gradients] * bool(self.agent.learning.phases)  # a stage's are out of sight
        found += [self.targets, *[self.actions] * bool(self.agent.traits.actions)]
        return {find.__name__: find for find in found}

    def purity(self) -> Iterator[str]:
        for name, (function, data) in self.calls.items():
            inputs, generator = (self.state.clone(), data.clone()), torch.get_rng_state()
            first = function(*inputs, self.key)  # it may make a constant lazily
            snapshot = Snapshot(function)
            second = function(*inputs, self.key)
            if problem := snapshot.hidden_state():
                yield problem
            if where := _difference(inputs, (self.state, data), exact=True):
                yield f"{name} changes '{where}' in its input."
            if where := _difference(first, second, exact=True):
                yield (
                    f"two equal calls of {name} differ in '{where}'. A module keeps hidden state, "
                    "or draws from NumPy or `random`."
                )
            if not torch.equal(generator, torch.get_rng_state()):
                yield f"{name} moves torch's global generator."

    def backends(self) -> Iterator[str]:
        for name, (function, data) in self.calls.items():
            fast, state = jit(function, self.backend), self.state
            for number, key in enumerate(random.split(self.key, _UPDATES), 1):
                # Both start from one state each time, so that rounding can't build up.
                results = function(state, data, key), fast(state, data, key)
                if where := _difference(*results, ignored=self._adrift(state, key)):
                    yield f"{self.backend} {name} differs from eager in '{where}' at call {number}."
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
                if where := _difference(*results, ignored=self._adrift(state, key)):
                    yield f"vmapped {name} differs from a loop in '{where}'."
                    break

    def gradients(self) -> Iterator[str]:
        learning, state = self.agent.learning, self.state
        trained = {name for runner in learning.phases for name in runner.trained}
        reached: set[str] = set()
        keys = random.split(self.key, _UPDATES)
        for key in keys:  # a layer of zeros blocks only the first
            for found in self._gradients(state, key):
                if broken := [name for name, x in found.items() if not x.isfinite().all()]:
                    yield f"the gradient of {_listed(broken)} is NaN or infinite."
                    return
                reached |= {name for name, gradient in found.items() if gradient.any()}
            state = self.agent.update(state, self.batch, key)[0]
        if unreached := sorted(trained - reached):
            yield f"no gradient reaches {_listed(unreached)}. Is an output detached, or unused?"
        if left_out := sorted(set(learning.inventory.names("params")) - trained):
            yield f"no phase trains {_listed(left_out)}. To freeze it, set requires_grad to False."
        # By now the targets lag, and probability ratios have left 1.
        yield from stock_comparison.differences(learning, tree.as_nest(state), self.batch, keys[0])
        yield from self._order()
        yield from self._kept_noise()
        yield from self._absent_flags()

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
            seen = torch.cat([self.observation, wide])
            seen = acting.recurrence.recalled({}, seen) if acting.recurrence else seen
            raw = self.agent.policy(self.state).module(seen)["action"].detach()
            if not torch.allclose(raw, actions.in_space(raw), atol=1e-4):
                yield (
                    f"the policy can leave {actions.spaces.action}. Its actions are clipped for "
                    "the environment, but not inside the loss. End it with tanh and Bounds."
                )

    def _order(self) -> Iterator[str]:
        """Rows that replay or minibatches shuffle must give one loss in any order."""
        learning = self.agent.learning
        with torch.no_grad():
            state, prepared, _ = learning.opening(tree.as_nest(self.state), self.batch, self.key)
        shuffles = [x for x in learning.phases if x.phase.minibatches > 1 or not learning.on_policy]
        runner = next((x for x in shuffles if x.arranged(prepared).ndim == 1), None)
        if runner is None:
            return
        rows, slopes = runner.arranged(prepared), []
        as_given = torch.arange(len(rows))
        for order in (as_given, random.permutation(self.key, len(rows)), as_given):
            draws = KeyedRandomness(self.key)
            slopes.append(runner.gradients(state, rows[order], draws)[0])
            if draws.draws:  # each row would get another's noise
                return
        first, shuffled, again = slopes
        if stock_comparison.differing(shuffled, first) and not stock_comparison.differing(
            again, first
        ):
            problem = (
                f"'{runner.name}' depends on the order of the batch's rows, which are shuffled. "
                "If it reads time, it needs on_policy=True, and sequences=True for minibatches."
            )
            unasked = learning.on_policy and runner.phase.sequences is None
            if unasked or self.agent.traits.time_axis is not None:
                yield problem
            else:  # it may pair rows at random, on purpose
                notify(problem)

    def _kept_noise(self) -> Iterator[str]:
        if names := self.agent.learning.noise.names:
            keys = random.split(self.key)
            first, second = (self.agent.update(self.state, self.batch, key)[0] for key in keys)
            if all(torch.equal(first["buffers", name], second["buffers", name]) for name in names):
                yield f"the noise in {_listed(sorted(names))} is the same for every key."

    def _absent_flags(self) -> Iterator[str]:
        learning = self.agent.learning
        with torch.no_grad():
            batch = learning.opening(tree.as_nest(self.state), self.batch, self.key)[1].batch
        done, terminated = (learning.batch_format.flags[x] for x in ("done", "terminated"))
        bootstraps = learning.batch_format.bootstraps and "advantage" not in batch
        if bootstraps and done in batch and terminated not in batch:
            yield f"the data has no {terminated}, so the loss takes time limits for final."

    def _adrift(self, state: State, key: random.Key) -> dict[str, Tensor]:
        """Marks where a gradient is only rounding, as before a BatchNorm. Adam magnifies that."""
        adrift: dict[str, Tensor] = {}
        for found in filter(None, self._gradients(state, key)):
            largest = max(float(gradient.abs().max()) for gradient in found.values())
            adrift |= {name: x.abs() < 1e-5 * largest for name, x in found.items()}
        return adrift

    def _gradients(self, state: State, key: random.Key) -> list[dict[str, Tensor]]:
        """Those of each phase, where it starts in an update."""
        found = []

        def watch(runner: PhaseRunner, nest: Nest, batch: TensorDictBase) -> None:
            found.append(runner.gradients(nest, batch, KeyedRandomness(key))[0])

        with torch.no_grad():
            self.agent.learning(tree.as_nest(state), self.batch, key, watch)
        return found


def _difference(
    first: Sequence[TensorDict],
    second: Sequence[TensorDict],
    exact: bool = False,
    ignored: Mapping[str, Tensor] | None = None,
) -> str | None:
    """The first key at which two sequences of TensorDicts differ."""
    for left, right in zip(first, second, strict=True):
        others = tree.by_path(right)
        for path, value in tree.by_path(left).items():
            for name, marks in (ignored or {}).items():
                if path[-1].endswith(name) and marks.shape == value.shape:
                    value = torch.where(marks, others[path], value)
            tolerance = 0.0 if exact or not value.is_floating_point() else 1e-3
            if not torch.allclose(value, others[path], tolerance, tolerance / 10, equal_nan=True):
                return ".".join(path)
    return None


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + more
