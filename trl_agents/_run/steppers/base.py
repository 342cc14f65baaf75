"""`Stepper`: a step that is one program, and what the others have in common with it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from trl_agents._base.errors import InputError, RunError, location, summary
from trl_agents._base.trials import trial
from trl_agents._envs.batch import EnvError
from trl_agents._envs.pure.batch import PureBatch
from trl_agents._jit import Backend, Program, TraceError
from trl_agents._python_state.watching import Renewals, Watch
from trl_agents._torch import tree
from trl_agents._torch.threads import ThreadPool
from trl_agents._torch.tree import Nest
from trl_agents._training.collecting import Collecting
from trl_agents._training.offline import Offline

STARTS = ("envs", "is_init")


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
        with tracing(backend):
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
        program = Program(self.process.advance, self.state, backend, width, pool, [STARTS])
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
            with tracing(self.backend):
                is_stale = any(program.is_stale() for program in self.programs)
            if is_stale:
                raise EnvError(
                    f"The traced step reads '{label}', which was changed between its calls, as by "
                    "an environment. Change it in a callback, or use backend='eager'"
                )
            self._watch = Watch(self.process)


def tracing(backend: Backend) -> contextlib.AbstractContextManager[None]:
    if backend == "eager":
        return contextlib.nullcontext()
    return trial("Tracing the step, on tensors that have no values")
