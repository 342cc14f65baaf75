"""A step around environments that live in Python."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from trl_agents._base.trials import trial
from trl_agents._envs.batch import EnvError
from trl_agents._envs.hosts.base import HostBatch
from trl_agents._jit import MOMENT, Backend, Program, call_repeatedly, in_sequence
from trl_agents._run.steppers.base import STARTS, Stepper
from trl_agents._torch import tree
from trl_agents._torch.threads import ThreadPool
from trl_agents._torch.tree import Nest
from trl_agents._training.collecting import Collecting

_CHECKED_STACKS = 1_000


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

        resets = [("state", *STARTS), ("outcome", "next", "done")]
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
