"""A step around a replay buffer that lives in Python."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_agents._agent.update.epochs import PRIORITY
from trl_agents._base.errors import InputError, RunError, location, summary
from trl_agents._base.trials import trial
from trl_agents._jit import MOMENT, Backend, Program, call_repeatedly
from trl_agents._run.steppers.base import Stepper, tracing
from trl_agents._torch import tree
from trl_agents._torch.threads import ThreadPool
from trl_agents._torch.tree import Nest
from trl_agents._training.online import Online
from trl_agents.memory._user_replay import UserReplay

T = TypeVar("T")
Update = Callable[[Nest], Tensor]  # from a batch to each row's error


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
        with tracing(backend):
            self.programs.append(program := Program(learn, buffers, backend))
        if program.backend == "eager" != self.backend:  # it may change what acting reads
            self.prepare("eager", width, pool)

        def update(rows: Nest) -> Tensor:
            tree.map_leaves(Tensor.copy_, batch, rows)
            program.once()
            return errors[0]

        return update


def _blamed(method: Callable[..., T], *arguments: object) -> T:
    try:
        return method(*arguments)
    except Exception as error:
        raise RunError(
            f"The replay buffer raised {summary(error)}, in {location(error)}."
        ) from error
