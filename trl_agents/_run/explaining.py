"""Finds the operation behind a NaN or an infinity: goes back, and takes that step eagerly."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_agents._agent.update.reporting import is_loss
from trl_agents._base.errors import RunError, summary
from trl_agents._base.trials import trial
from trl_agents._envs.pure.batch import PureBatch
from trl_agents._envs.pure.rules import Rules, TimeStep
from trl_agents._envs.spaces import as_taken
from trl_agents._jit import current_part, part, using_backend
from trl_agents._python_state.reach import Reach
from trl_agents._run.engine import Engine
from trl_agents._run.rewinding import Rewinder
from trl_agents._torch import tables, tree
from trl_agents._torch.copies import finite_rows, versions
from trl_agents._torch.origins import Origin, Origins
from trl_agents._torch.tree import Nest
from trl_agents.random import Key

_MOST = 4  # explanations in a run, as each takes seconds
_AGAIN = "Taking the last steps again, to find where a value stopped being finite"
_UNKNOWN = "Its origin is unknown: "

Inspect = Callable[[Mapping[str, Tensor], Callable[[], dict[str, object]]], None]


@dataclass(frozen=True)
class Explanation:
    """What was found, or why nothing was.

    Attributes:
        text: Whole sentences.
        call: The arguments of the call that failed, under the names of `RunError`'s attributes.
        rate_may_help: Whether it may be that learning was merely unstable.
    """

    text: str
    call: dict[str, object] = field(default_factory=dict)
    rate_may_help: bool = True

    def error(self, problem: str) -> RunError:
        error = RunError(problem)
        vars(error).update(self.call)
        return error


_FROM_THE_START = Explanation(
    "No step gave it: it was in the first state, or in one from `revise`.", rate_may_help=False
)


class Explainer:
    """Takes a run's steps, and explains each failure while the run can still go back to it.

    Attributes:
        of_members: For those whose loss or weights aren't finite.
        of_environment: For the first value that a pure environment gave outside its space.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._state, process = engine, engine.state, engine.process
        self._rewinder = Rewinder(engine.stepper, process.memory)
        self._weights = list(engine.agent.traits.entries(engine.agent_state, "params").values())
        self.losses = {
            k: name
            for k, name in enumerate(process.learner.names)
            if is_loss(name) or name in engine.agent.traits.objectives
        }
        self.of_members: dict[int, Explanation] = {}
        self.of_environment: Explanation | None = None
        self._given_up: Collection[int] = ()
        self._left, self._has_moved = _MOST, False
        # The step's programs, the tensors that those may have captured, and their versions.
        self._captured: tuple[object, list[Tensor], list[int]] | None = None

    def run(self, steps: int, given_up: Collection[int]) -> None:
        """Take that many steps, or fewer. The members that are `given_up` need no explanation."""
        self._given_up = given_up
        if self._was_changed():
            self.forget()
        self._rewinder.run(steps, self._look_last)
        self._has_moved = True

    def expect_changes(self) -> None:
        """Call it before a callback of the user's, which may change what a step computes."""
        stepper = self._engine.stepper
        if stepper.backend == "eager":  # nothing tells whether it did
            self.forget()
        elif self._captured is None:
            tensors = [x for x, *_ in Reach(stepper.process).leaves if isinstance(x, Tensor)]
            self._captured = stepper.programs, tensors, versions(tensors)

    def forget(self) -> None:
        """Never go back to before now, as the state or the step is changed from outside."""
        self._look_last()
        self._rewinder.forget()

    def look(self) -> None:
        """Explain what has newly gone wrong."""
        self._has_moved = False
        if faulty := self._faulty():  # the run is over, and this is why
            if self.of_environment is None:
                self.of_environment = self._explained(faulty[:1], self._faulty, True)[faulty[0]]
            return
        broken = self._broken()
        self.of_members = {k: x for k, x in self.of_members.items() if k in broken}
        if fresh := [k for k in broken if k not in self.of_members and k not in self._given_up]:
            self.of_members |= self._explained(fresh, self._broken, False)

    def finite(self) -> list[bool]:
        """Whether each member's weights are. An agent that learns a table may have none."""
        return finite_rows(self._weights) if self._weights else [True] * len(self._engine.members)

    def _was_changed(self) -> bool:
        """Whether the step computes something else than when this was last asked."""
        if self._captured is None:
            return False
        programs, tensors, before = self._captured
        is_new, now = programs is not self._engine.stepper.programs, versions(tensors)
        self._captured = None if is_new else (programs, tensors, now)
        return is_new or now != before

    def _look_last(self) -> None:
        if self._has_moved:
            self.look()

    def _faulty(self) -> list[int]:
        if not isinstance(self._engine.process.envs, PureBatch):
            return []
        return [k for k, x in enumerate(self._state["envs"]["faults"].flatten(1).any(1)) if x]

    def _broken(self) -> list[int]:
        steps = self._state["tally"]["broke_at"].tolist()
        pairs = zip(self.finite(), steps, strict=True)
        return [k for k, (ok, at) in enumerate(pairs) if not ok or any(at[x] for x in self.losses)]

    def _explained(
        self, members: list[int], failed: Callable[[], list[int]], of_env: bool
    ) -> dict[int, Explanation]:
        found: dict[int, Explanation] = {}
        rewinder, reason = self._rewinder, "taken again, the same steps gave other results"
        if rewinder.is_possible and not rewinder.has_moved:
            return dict.fromkeys(members, _FROM_THE_START)
        if not rewinder.is_possible:
            reason = "the run keeps no copy of so large a memory of your own, so it can't go back"
        elif self._left or of_env:
            try:
                with trial(_AGAIN), rewinder.rewound() as repeatable:
                    waiting = {k for k in members if repeatable[k]}
                    found = dict.fromkeys(waiting.intersection(failed()), _FROM_THE_START)
                    waiting -= found.keys()
                    while (self._left or of_env) and waiting:
                        if not rewinder.before(lambda: waiting & {*failed()}, rewinder.taken):
                            break
                        undo = rewinder.undoing(1)
                        rewinder.forward(1)
                        member = min(waiting.intersection(failed()))
                        undo()
                        found[member] = self._at_this_step(member, of_env)
                        waiting.remove(member)
                        self._left = max(0, self._left - 1)
            except Exception as error:  # which must not hide what it was to explain
                reason = f"going back to look for it raised {summary(error)}"
        if not (self._left or of_env):
            reason = f"a run looks for only {_MOST}. Train this member alone"
        return {k: found.get(k, Explanation(f"{_UNKNOWN}{reason}.")) for k in members}

    def _at_this_step(self, member: int, of_env: bool) -> Explanation:
        step = self._next_step(member)
        found = self._watched(member, "environment" if of_env else "agent")
        if found is None:
            text = f"Taken again eagerly, step {step:,} gave only finite values"
            if of_env:
                return Explanation(f"{text}, so look for one outside the space.")
            return Explanation(f"{text}, so its origin is unknown. Try backend='eager'.")
        sentences, first = self._story(member, found.origin)
        text = " ".join([*sentences, f"That reached {found.reached}."])
        return Explanation(text, found.call, first.overflow or first.operation is None)

    def _story(self, member: int, origin: Origin) -> tuple[list[str], Origin]:
        """What happened in the next step and, if it began before, in earlier ones."""
        first, chain = origin.chain[0], [x for x in origin.chain if x.operation]
        step, sentences = self._next_step(member), []
        for link in chain:
            when = f"At step {step:,}" if link is chain[0] else "Then"
            where = f", in {link.part}" if link.part else ""
            sentences.append(f"{when}{where}, {link.operation} gave {_noun(link)}, in {link.line}.")
        if first.operation:
            return sentences, first
        leaves = tree.by_path(self._state)

        def is_held() -> bool:
            assert first.entry is not None
            values = leaves[first.entry][member]
            return bool((values.isnan() if first.is_nan else values.isinf()).any())

        if not (first.entry and is_held()):
            opening = f"At step {step:,}, {_noun(first)} came from outside torch's operations"
            return [f"{opening}, as from a constant or the data.", *sentences], first
        rewinder, entry = self._rewinder, f"the run's '{'.'.join(first.entry)}'"
        undo, limit = rewinder.undoing(1), rewinder.position
        rewinder.to_start()
        try:
            if not is_held() and rewinder.before(is_held, limit):
                found = self._watched(member, first)
                if found:
                    earlier, first = self._story(member, found.origin)
                    return [*earlier, f"That was kept in {entry}.", *sentences], first
        finally:
            rewinder.to_start()
            rewinder.forward(limit)
            undo()
        opening = f"Before step {step:,}, {entry} already held {_noun(first)}, of unknown origin."
        return [opening, *sentences], first

    def _watched(self, member: int, what: str | Origin) -> "_FoundError | None":
        """Take the next step eagerly, up to where `what` gives something that isn't finite."""
        engine, undo = self._engine, self._rewinder.undoing(1)
        state = tree.map_leaves(lambda leaf: leaf[member], self._state)
        leaves = tree.by_path(state)
        origins = Origins(leaves, current_part)

        def inspect(results: Mapping[str, Tensor], call: Callable[[], dict[str, object]]) -> None:
            if found := origins.first_in(results):
                raise _FoundError(*found, _copied(call()))

        process: Any = copy.copy(engine.process)
        process.learner = copy.copy(process.learner)
        watched = _WatchedAgent(process.agent, self.losses, inspect if what == "agent" else None)
        process.agent = process.learner.agent = watched
        if isinstance(envs := process.envs, PureBatch):
            rules: Any = _WatchedRules(envs.rules, inspect if what == "environment" else None)
            process.envs = PureBatch(rules, envs.count, envs.longest, envs.adapts)
        try:
            with using_backend("eager"), tables.donated(leaves.values()), origins:
                after = engine.stepper.eagerly(process, state, member, self._rewinder.position)
                if isinstance(what, Origin) and what.entry:
                    values = tree.by_path(after)[what.entry]
                    inspect({"": values[values.isnan() if what.is_nan else values.isinf()]}, dict)
        except _FoundError as found:
            return found
        finally:
            undo()
        return None

    def _next_step(self, member: int) -> int:
        return int(self._state["steps"][member]) + self._engine.envs


class _FoundError(Exception):
    """Ends the eager step."""

    def __init__(self, reached: str, origin: Origin, call: dict[str, object]) -> None:
        self.reached, self.origin, self.call = reached, origin, call


class _WatchedAgent:
    def __init__(self, agent: Any, losses: Mapping[int, str], inspect: Inspect | None) -> None:
        self._agent, self._losses, self._inspect = agent, losses.values(), inspect

    def __getattr__(self, name: str) -> object:
        return getattr(self._agent, name)

    def update(self, state: TensorDict, batch: TensorDictBase, key: Key) -> object:
        after, metrics = self._agent.update(state, batch, key)
        if self._inspect:
            weights = self._agent.traits.entries(tree.as_nest(after), "params").items()
            results = {f"the weights '{_weight_name(path)}'": x for path, x in weights}
            losses = {f"the loss '{name}'": metrics[name] for name in self._losses}
            self._inspect(losses | results, lambda: {"state": state, "batch": batch, "key": key})
        return after, metrics


class _WatchedRules:
    def __init__(self, rules: Rules, inspect: Inspect | None) -> None:
        self._rules, self._inspect = rules, inspect

    def __getattr__(self, name: str) -> object:
        return getattr(self._rules, name)

    def reset(self, key: Key) -> TimeStep:
        with part("the environment's reset"):
            first = self._rules.reset(key)
        self._show(first.observation, lambda: {"key": key, "hyper": self._hyper()})
        return first

    def step(self, state: dict[str, Tensor], action: Tensor, key: Key) -> object:
        after, reward, *flags = self._rules.step(state, action, key)
        self._show(
            after.observation | {"reward": reward},
            lambda: {
                "state": self._rules.whole(state),
                "action": self._rules.spaces.unpacked(action, as_taken),
                "key": key,
                "hyper": self._hyper(),
            },
        )
        return after, reward, *flags

    def _hyper(self) -> dict[str, Tensor]:
        return dict(self._rules.env.hyper)

    def _show(self, results: Nest, call: Callable[[], dict[str, object]]) -> None:
        if self._inspect:
            leaves = tree.by_path(results).items()
            self._inspect({f"the '{'.'.join(path)}'": x for path, x in leaves}, call)


def _copied(call: dict[str, object]) -> dict[str, object]:
    leaves, structure = tree.flatten(call)
    return tree.unflatten([x.detach().clone() for x in leaves], structure)


def _weight_name(path: tree.Path) -> str:
    return ".".join(name for name in path if name not in ("groups", "params"))


def _noun(origin: Origin) -> str:
    return "NaN" if origin.is_nan else "an infinity"
