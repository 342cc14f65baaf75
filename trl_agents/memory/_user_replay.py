"""A user's TorchRL replay buffer, which is filled and sampled between compiled steps."""

from collections.abc import Mapping

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import PrioritizedSampler, SliceSampler, TensorDictReplayBuffer
from torchrl.data.replay_buffers import Sampler

from trl_agents._base.errors import InputError
from trl_agents._envs.batch import DONE, REAL, TRUNCATED
from trl_agents._python_state.code_names import untraced
from trl_agents._settings.run import RunSettings, refuse_idle
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents.memory import _choosing
from trl_agents.memory._interface import Memory
from trl_agents.memory._replay import Replay
from trl_agents.random import Key
from trl_agents.schedules import Hyper

SETTINGS = ("batch_size", "warmup", "update_every", "updates")  # the others are the buffer's
_LONGEST_WAIT = 1_000  # steps, after which an episode that goes on is stored as truncated


@untraced
class UserReplay(Memory):
    """Its state holds only the "last" step of each environment, for `store`."""

    def __init__(
        self, buffer: TensorDictReplayBuffer, settings: RunSettings, in_sequences: bool = False
    ) -> None:
        if not isinstance(buffer, TensorDictReplayBuffer):
            raise InputError(f"replay is a TensorDictReplayBuffer, not {type(buffer).__name__}.")
        self.buffer, self.warmup = buffer, settings.warmup
        self.batch_size = buffer.batch_size or settings.batch_size
        self._schedule = Replay(**{name: getattr(settings, name) for name in SETTINGS})
        self._waiting: dict[int, list[TensorDictBase]] = {}  # of each environment
        self._columns: list[TensorDictBase] = []  # of all, for a storage of two dimensions
        self.prioritized = type(buffer.sampler).update_priority is not Sampler.update_priority
        self._shape = (
            _slices(buffer.sampler, self.batch_size) if in_sequences else [self.batch_size]
        )
        if buffer.storage.ndim > 2:
            raise InputError("A replay's storage has rows, or environments and time, and no more.")

    def __repr__(self) -> str:
        return type(self.buffer).__name__

    @property
    def corrects(self) -> bool:
        return self.prioritized and getattr(self.buffer.sampler, "beta", 1) > 0

    def init(self, example: TensorDictBase) -> Nest:
        return {"last": tree.map_leaves(torch.zeros_like, tree.as_nest(example))}

    def add(self, state: Nest, transitions: TensorDictBase) -> Nest:
        return {"last": tree.as_nest(transitions)}

    def sample(self, state: Nest, key: Key, hyper: Hyper) -> TensorDictBase:
        """Only the form of a batch, for a trial update."""
        index = torch.zeros(self._shape, dtype=torch.int64)
        rows = tree.map_leaves(lambda leaf: leaf[index], state["last"])
        return TensorDict(rows, self._shape).exclude(REAL)

    def updates_due(self, state: Nest, before: Tensor, after: Tensor) -> Tensor:
        return self._schedule.updates_due(state, before, after)

    def as_buffer(self, state: Nest, seed: int = 0) -> TensorDictReplayBuffer:
        return self.buffer

    def check_holds(self, rows: int) -> None:
        """Before a resume."""
        if len(self.buffer) < rows:
            raise InputError(
                f"The replay has {len(self.buffer):,} rows, fewer than when the run was saved, and "
                "checkpoints don't hold a buffer of your own. Fill it with replay.loads(...), from "
                "what replay.dumps(...) wrote, or start a new run with `state=`."
            )

    def draw(self) -> TensorDictBase:
        batch: TensorDictBase = self.buffer.sample(self.batch_size)
        if len(self._shape) > 1 and not self.buffer.sampler.strict_length:
            return _padded(batch.reshape(-1), self._shape[-1], self.buffer.sampler.truncated_key)
        return batch.reshape(-1, self._shape[-1]) if len(self._shape) > batch.ndim else batch

    def revise(self, batch: TensorDictBase, errors: Tensor) -> None:
        buffer, rows = self.buffer, batch.reshape(-1)
        priority = errors.reshape(-1).to(rows["index"].device, copy=True)
        if REAL in rows:
            rows, priority = rows[rows[REAL]], priority[rows[REAL]]
        if isinstance(buffer.sampler, PrioritizedSampler):
            buffer.update_tensordict_priority(rows.set(buffer.priority_key, priority))
        else:  # which that would pass over
            buffer.update_priority(rows["index"], priority)

    def store(self, step: TensorDictBase) -> None:
        """Samplers read neighbouring rows as one episode, so environments mustn't interleave."""
        if self.buffer.storage.ndim > 1:
            self._columns.append(step)
            if len(self._columns) == 4:  # TorchRL fails on a single step, so two are kept back
                self._flush_columns(2)
            return
        real = step[REAL].tolist() if REAL in step else [True] * len(step)
        rows = step.exclude(REAL[0])
        if len(real) == 1:
            if real[0]:
                self.buffer.extend(rows)
            return
        for env, (row, done) in enumerate(zip(rows.unbind(0), rows[DONE].tolist(), strict=True)):
            if real[env]:
                self._waiting.setdefault(env, []).append(row)
                if done[0] or len(self._waiting[env]) == _LONGEST_WAIT:
                    self._flush(env)

    def flush(self) -> None:
        """Store the episodes that are under way."""
        for env in list(self._waiting):
            self._flush(env)
        if len(self._columns) > 1:
            self._flush_columns(len(self._columns))

    def _flush_columns(self, count: int) -> None:
        steps, self._columns = self._columns[:count], self._columns[count:]
        self.buffer.extend(TensorDict.stack(steps, self.buffer.dim_extend))

    def _flush(self, env: int) -> None:
        episode = TensorDict.stack(self._waiting.pop(env))
        if not episode[DONE][-1]:
            episode[DONE][-1] = episode[TRUNCATED][-1] = True
        self.buffer.extend(episode)


def check_settings(
    buffer: TensorDictReplayBuffer, settings: RunSettings, given: Mapping[str, object]
) -> None:
    """Refuse the `given` settings that the buffer overrules."""
    idle = [name for name in _choosing.SETTINGS if name not in SETTINGS]
    idle += ["batch_size"] * (UserReplay(buffer, settings).batch_size != settings.batch_size)
    refuse_idle(given, idle, "the replay that was given decides")


def _padded(rows: TensorDictBase, length: int, ends: NestedKey) -> TensorDictBase:
    """Slices of several lengths as [sequences, time]. A short one repeats its last row, masked."""
    last = (rows[ends] | rows[DONE]).flatten().nonzero()
    first = torch.cat([last.new_zeros(1, 1), last[:-1] + 1])
    index = first + torch.arange(length, device=last.device)
    return rows[index.minimum(last)].set(REAL, index <= last)


def _slices(sampler: Sampler, rows: int) -> list[int]:
    """A batch's shape as [sequences, time]."""
    if not (isinstance(sampler, SliceSampler) and (sampler.strict_length or sampler.truncated_key)):
        raise InputError("A recurrent agent's replay needs a SliceSampler that marks its slices.")
    if rows % (unit := sampler.slice_len or sampler.num_slices):
        raise InputError(
            f"The batch_size of a SliceSampler counts steps, so it must be a multiple of {unit}, "
            f"not {rows}."
        )
    return [rows // unit, unit] if sampler.slice_len else [unit, rows // unit]
