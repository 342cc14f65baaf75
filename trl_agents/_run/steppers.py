"""Takes a pure step for a whole population, and writes the results back into its state."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_agents._agent.update.epochs import PRIORITY
from trl_agents._base.errors import InputError, RunError, location, summary
from trl_agents._base.trials import trial
from trl_agents._envs.batch import EnvError
from trl_agents._envs.hosts.base import HostBatch
from trl_agents._envs.pure.batch import PureBatch
from trl_agents._jit import MOMENT, Backend, Program, TraceError, call_repeatedly, in_sequence
from trl_agents._python_state.watching import Renewals, Watch
from trl_agents._torch import tree
from trl_agents._torch.threads import ThreadPool
from trl_agents._torch.tree import Nest
from trl_agents._training.collecting import Collecting
from trl_agents._training.offline import Offline
from trl_agents._training.online import Online
from trl_agents.memory._user_replay import UserReplay

_CHECKED_STACKS = 1_000
_STARTS = ("envs", "is_init")


T = TypeVar("T")
Update = Callable[[Nest], Tensor]  # from a batch to each row's error


class Stepper:
    """The whole step is one program.

    Attributes:
        state: Every member's, stacked.
        read: The entries of `state` that a step may depend on, once it is prepared.
        run: Takes so many steps, or as many as fit in a moment.
        programs: Those that a step is made of.
        tape: What came from Python in each step since `new_tape`, if anything does.
        taped_each_step, taped_batches: Its bytes: those that are known beforehand, and the others.
    """

    step: Callable[[], object]
    run: Callable[[int], int]
    read: set[tree.Path]
    backend: Backend
    calls_python = False  # between its steps, where the user's code could change something
    tape: list[Any] | None = None
    taped_each_step = taped_batches = 0

    def __init__(self, process: Collecting | Offline, state: Nest) -> None:
        self.process, self.state = process, state
        self.programs: list[Program] = []
        self._watch: Watch | None = None
        self._renewals = Renewals()

    def prepare(self, backend: Backend, width: int, pool: ThreadPool) -> Backend:
        """Trace and compile. Gives the backend that it runs on."""
        with _tracing(backend):
            self.backend = self.build(backend, width, pool)
        # After a fallback there is no point in trying, and failing, once more.
        self._asked = backend if self.backend == "compiled" else self.backend, width, pool
        self._watch = None if self.backend == "eager" else Watch(self.process)
        return self.backend

    def refresh(self) -> None:
        """Prepare again if the user's code has changed something that the step may read."""
        if self._watch and (label := self._watch.change()):
            self._renewals.add(label)
            self.prepare(*self._asked)
        elif not all(program.refresh() for program in self.programs):
            self.prepare(*self._asked)

    @contextlib.contextmanager
    def explaining(self, when: str = "at step {:,}") -> Iterator[None]:
        """A graph's error knows no line of the user's, so the step is taken again to find that."""
        try:
            yield
        except (RuntimeError, IndexError, InputError) as error:
            if isinstance(error, RunError | TraceError):
                raise
            with trial("Taking the step again, to find the line that raised"):
                failure = next(filter(None, (x.failure() for x in self.programs)), None)
            if failure is None:
                raise
            member, cause = failure
            envs = self.process.envs
            step = int(self.state["steps"][member]) + (envs.count if envs else 1)
            found = f"The step raised {summary(cause)}, in {location(cause)}"
            found = str(cause).rstrip(".") if isinstance(cause, InputError) else found
            raise RunError(f"{found}, {when.format(step)}.") from cause

    def build(self, backend: Backend, width: int, pool: ThreadPool) -> Backend:
        program = Program(self.process.advance, self.state, backend, width, pool, [_STARTS])
        self.programs = [program]
        self.step, self.run, self.read = program.once, program.run, program.read
        return program.backend

    def start(self) -> None:
        """Begin the first episodes, where the state doesn't hold them."""

    def new_tape(self) -> None:
        """From now on, record what it would take to repeat the steps."""

    def again(self, positions: range) -> None:
        """Repeat these steps of the tape, for a state that was put back to before them."""
        left = len(positions)
        while left:
            left -= self.run(left)

    def eagerly(self, process: Any, state: Nest, member: int, position: int) -> Nest:
        """What follows one member's `state`, as a stand-in for the process computes that step."""
        return process.advance(state)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Keeps what it has besides the state, while steps are repeated."""
        yield

    def check(self) -> None:
        """Raise for what went wrong in environments that couldn't say so at the time."""
        if isinstance(envs := self.process.envs, PureBatch):
            envs.check(self.state["envs"])
        if self.calls_python and self._watch and (label := self._watch.change()):
            with _tracing(self.backend):
                is_stale = any(program.is_stale() for program in self.programs)
            if is_stale:
                raise EnvError(
                    f"The traced step reads '{label}', which was changed between its calls, as by "
                    "an environment. Change it in a callback, or use backend='eager'"
                )
            self._watch = Watch(self.process)


class HostStepper(Stepper):
    """The step is two programs, with the environments' own step between them.

    On a device, the programs work on twins of the environments' arrays. With nothing on the host,
    they can be CUDA graphs.
    """

    process: Collecting
    calls_python = True

    def __init__(self, process: Collecting, envs: HostBatch, state: Nest) -> None:
        super().__init__(process, state | {"envs": envs.shared_state()})
        self._envs, self.taped_each_step = envs, envs.block.nbytes

    @functools.cached_property
    def _buffers(self) -> Nest:
        members = len(self.state["steps"])
        with trial("Trying the agent on its first observation"):
            example = self.process.act(tree.first_row(self.state))._asdict()
        between = {name: example[name] for name in ("taken", "action")}
        between = tree.map_leaves(lambda x: x.new_zeros(members, *x.shape), between)
        return between | {"state": self.state, "outcome": self._envs.shared_outcome()}

    def build(self, backend: Backend, width: int, pool: ThreadPool) -> Backend:
        process, leaves = self.process, tree.by_path(self._buffers)
        device = self.state["steps"].device
        twins = {
            path: x.to(device)
            for path, x in leaves.items()
            if x.device != device and (path[0] in ("outcome", "action") or path[1] == "envs")
        }
        buffers = tree.from_paths((leaves | twins).items())

        def sent(program: Program) -> list[Callable[[], object]]:
            paths = [path for path in twins if path in program.read]
            return [functools.partial(twins[path].copy_, leaves[path]) for path in paths]

        def act(member: Nest) -> Nest:
            return process.act(member["state"])._asdict()

        def absorb(member: Nest) -> Nest:
            return {"state": process.absorb(member["state"], member["taken"], member["outcome"])}

        resets = [("state", *_STARTS), ("outcome", "next", "done")]
        after = Program(absorb, buffers, backend, width, pool, resets)
        # After a fallback there is no point in trying, and failing, once more.
        backend = backend if after.backend == "compiled" else after.backend
        before = Program(act, buffers, backend, width, pool if pool.always_pays else None, resets)
        if before.backend == "eager":  # it may change what `absorb` reads
            after = Program(absorb, buffers, "eager", width, pool)
        self.programs = [before, after]
        self.read = {path[1:] for path in before.read | after.read if path[0] == "state"}
        record = self._envs.block.tobytes
        step_envs, action = self._envs.step, leaves["action",].flatten(0, 1).numpy()
        fetched = [functools.partial(leaves["action",].copy_, buffers["action"])] if twins else []
        self._act = act_once = in_sequence([*sent(before), before.once, *fetched])
        self._absorb = absorb_once = in_sequence([*sent(after), after.once])
        unchecked = _CHECKED_STACKS if process.shares_frames else 0
        absorb_and_act = in_sequence([absorb_once, act_once])

        def step_checked() -> None:
            nonlocal unchecked
            step_envs(action)
            if unchecked:
                unchecked -= 1
                stacks = leaves["outcome", "next", "observation"]
                _check_stacks(buffers["taken"]["observation"], stacks)
            if self.tape is not None:
                self.tape.append(record())

        def one_more() -> None:
            absorb_and_act()
            step_checked()

        def run(steps: int) -> int:
            act_once()
            step_checked()
            done = 1 + call_repeatedly(one_more, steps - 1, MOMENT)
            absorb_once()
            return done

        self.run, self.step = run, functools.partial(run, 1)
        return before.backend

    def start(self) -> None:
        self._envs.start()

    def new_tape(self) -> None:
        self.tape = []

    def again(self, positions: range) -> None:
        for position in positions:
            self._act()
            self._play_back(position)
            self._absorb()

    def eagerly(self, process: Any, state: Nest, member: int, position: int) -> Nest:
        state, taken, _ = process.act(state)
        taken = tree.map_leaves(torch.clone, taken)  # the next observation overwrites it
        self._play_back(position)
        outcome = tree.map_leaves(lambda leaf: leaf[member], self._buffers["outcome"])
        return process.absorb(state, taken, outcome)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        present = self._envs.block.copy()
        try:
            yield
        finally:
            self._envs.block[:] = present

    def _play_back(self, position: int) -> None:
        assert self.tape is not None
        self._envs.block[:] = np.frombuffer(self.tape[position], np.uint8)


def _check_stacks(stacks: torch.Tensor, next_stacks: torch.Tensor) -> None:
    """Storing each frame once relies on this."""
    if not np.array_equal(stacks.cpu().numpy()[:, :, 1:], next_stacks.numpy()[:, :, :-1]):
        raise EnvError(
            "The stacked frames change afterwards, as the environment reuses one array. Have it "
            "return copies"
        )


class UserReplayStepper(Stepper):
    """For one member with the user's own replay: Python stores each step, and draws each batch.

    `inner` acts, and steps the environments.
    """

    process: Online
    calls_python = True

    def __init__(self, process: Online, memory: UserReplay, inner: Stepper) -> None:
        super().__init__(process, inner.state)
        self._memory, self._inner = memory, inner
        self.taped_each_step = inner.taped_each_step
        self._updates: dict[object, Update] = {}  # one for each form of batch

    def build(self, backend: Backend, width: int, pool: ThreadPool) -> Backend:
        used = self._inner.build(backend, width, pool)
        self.programs = list(self._inner.programs)
        self._updates.clear()
        self.step, self.read = self._step, self._inner.read
        self.run = functools.partial(call_repeatedly, self._step, seconds=MOMENT)
        return used

    def start(self) -> None:
        self._inner.start()

    def new_tape(self) -> None:
        self.tape, self.taped_batches = [], 0
        self._inner.new_tape()

    def again(self, positions: range) -> None:
        assert self.tape is not None
        for position in positions:
            self._inner.again(range(position, position + 1))
            for rows, _, update in self.tape[position]:
                update(rows)

    def eagerly(self, process: Any, state: Nest, member: int, position: int) -> Nest:
        assert self.tape is not None
        state = self._inner.eagerly(process, state, member, position)
        for rows, shape, _ in self.tape[position]:
            state = process.learner.learn_from(state, TensorDict(rows, shape))[0]
        return state

    def set_aside(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        return self._inner.set_aside()

    def _step(self) -> None:
        memory, steps = self._memory, self.state["steps"]
        before = steps[0].clone()
        self._inner.step()
        last = tree.map_leaves(lambda leaf: leaf[0].clone(), self.state["memory"]["last"])
        _blamed(memory.store, TensorDict(last, [self.process.envs.count]))
        due = int(memory.updates_due({}, before, steps[0]))
        if due and not len(memory.buffer):  # no episode has ended yet
            _blamed(memory.flush)
        drawn = [self._learn(_blamed(memory.draw)) for _ in range(due if len(memory.buffer) else 0)]
        if self.tape is not None:
            self.tape.append(drawn)

    def _learn(self, batch: TensorDictBase) -> tuple[Nest, torch.Size, Update]:
        """Gives what it takes to repeat the update."""
        leaves = {key: x for key, x in batch.items(True, True) if isinstance(x, Tensor)}
        form = (batch.shape, *((key, x.shape, x.dtype) for key, x in leaves.items()))
        rows = tree.as_nest(batch.select(*leaves))
        if form not in self._updates:
            self._check_additions(TensorDict(rows, batch.shape))
            self._updates[form] = self._update_for(rows, batch.shape)
        errors = self._updates[form](rows)
        if self._memory.prioritized:
            _blamed(self._memory.revise, batch, errors)
        self.taped_batches += sum(x.nbytes for x in leaves.values())
        return rows, batch.shape, self._updates[form]

    def _check_additions(self, batch: TensorDictBase) -> None:
        """Only a real batch shows what the buffer's transforms add."""
        if "steps_to_next_obs" in batch or "priority_weight" in batch:
            with trial("Trying updates, whose results are dropped"):
                self.process.learner.check_additions(tree.first_row(self.state), batch)

    def _update_for(self, example: Nest, shape: torch.Size) -> Update:
        device = self.state["keys"].device
        batch = tree.map_leaves(lambda leaf: leaf[None].to(device, copy=True).contiguous(), example)
        errors = torch.zeros(1, *shape, device=device)

        def learn(member: Nest) -> Nest:
            rows = TensorDict(member["batch"], shape)
            state, metrics = self.process.learner.learn_from(member["state"], rows)
            if not self._memory.prioritized:
                return {"state": state}
            if PRIORITY not in metrics or metrics[PRIORITY].shape != shape:
                raise InputError(f"Priorities need a loss that writes '{PRIORITY}' for each row.")
            return {"state": state, "errors": metrics[PRIORITY].float()}

        buffers = {"state": self.state, "batch": batch, "errors": errors}
        backend, width, pool = self._asked
        with _tracing(backend):
            self.programs.append(program := Program(learn, buffers, backend))
        if program.backend == "eager" != self.backend:  # it may change what acting reads
            self.prepare("eager", width, pool)

        def update(rows: Nest) -> Tensor:
            tree.map_leaves(Tensor.copy_, batch, rows)
            program.once()
            return errors[0]

        return update


def stepper(process: Collecting | Offline, state: Nest) -> Stepper:
    if isinstance(process, Collecting) and isinstance(process.envs, HostBatch):
        found: Stepper = HostStepper(process, process.envs, state)
    else:
        found = Stepper(process, state)
    if isinstance(process, Online) and isinstance(process.memory, UserReplay):
        return UserReplayStepper(process, process.memory, found)
    return found


def _tracing(backend: Backend) -> contextlib.AbstractContextManager[None]:
    if backend == "eager":
        return contextlib.nullcontext()
    return trial("Tracing the step, on tensors that have no values")


def _blamed(method: Callable[..., T], *arguments: object) -> T:
    try:
        return method(*arguments)
    except Exception as error:
        raise RunError(
            f"The replay buffer raised {summary(error)}, in {location(error)}."
        ) from error
