"""Replay for stacks of frames, with each frame stored once. Its rows hold the frames' numbers."""

import functools

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from trl_agents._torch import devices, tables, tree
from trl_agents._torch.tree import Nest
from trl_agents.memory._replay import Replay
from trl_agents.random import Key
from trl_agents.schedules import Hyper

STACKS = (("observation",), ("next", "observation"))


class FrameReplay(Replay):
    """A pool of frames, whose slots are freed once no row refers to them.

    A transition adds one frame, or two at the start of an episode, whose first stack repeats one
    frame. The pool is sized for the worst case, but freed slots are taken before new ones, so the
    system gives it only the pages that it needs.
    """

    def init(self, example: TensorDictBase) -> Nest:
        stacks = example[STACKS[0]]
        envs, depth, *shape = stacks.shape
        slots = 2 * (self.buffer_size + envs) + depth * envs
        numbers = dict.fromkeys(STACKS, torch.zeros(envs, depth, dtype=torch.int64))
        pool = {
            "frames": tables.blank((slots, *shape), stacks.dtype),
            "users": tables.blank((slots,), torch.int64),
            "free": tables.blank((slots + 1,), torch.int64),  # a stack, and a slot for no number
            "freed": torch.tensor(0),  # its height
            "reached": torch.tensor(0),  # the slots from here on were never used
        }
        state = super().init(example.copy().update(numbers)) | {"pool": pool}
        return devices.moved(state, stacks.device)

    def add(self, state: Nest, transitions: TensorDictBase) -> Nest:
        envs, continuing = len(transitions), state["open"] >= 0
        pool, slots = _taken(state["pool"], torch.cat([~continuing, torch.ones_like(continuing)]))
        first, newest = slots[:envs], slots[envs:]
        # Where there is no first frame to store, the newest is stored twice.
        frame, next_frame = (transitions[key][:, -1] for key in STACKS)
        frame = torch.where(continuing.reshape(-1, *[1] * (frame.ndim - 1)), next_frame, frame)
        index = torch.cat([torch.where(continuing, newest, first), newest])
        pool["frames"] = tables.put(pool["frames"], (index,), torch.cat([frame, next_frame]))

        last = state["rows"]["next"]["observation"][state["open"].clamp(min=0)]
        numbers = torch.cat(
            [torch.where(continuing[:, None], last, first[:, None]), newest[:, None]], 1
        )
        replaced = (state["cursor"] + torch.arange(envs, device=index.device)) % self.buffer_size
        pool = _exchanged(
            pool, numbers, frames_of(state["rows"], replaced), replaced < state["size"]
        )
        stacks = dict(zip(STACKS, (numbers[:, :-1], numbers[:, 1:]), strict=True))
        return super().add(state, transitions.copy().update(stacks)) | {"pool": pool}

    def sample(self, state: Nest, key: Key, hyper: Hyper) -> TensorDictBase:
        return _with_stacks(super().sample(state, key, hyper), state["pool"]["frames"])

    def as_buffer(self, state: Nest, seed: int = 0) -> TensorDictReplayBuffer:
        rows, frames = tree.as_nest(state["rows"]), state["pool"]["frames"]
        if state["size"].ndim:
            members = torch.arange(len(frames), device=frames.device)
            rows["member"] = members[:, None].expand(-1, self.buffer_size)
        buffer = super().as_buffer({**state, "rows": rows}, seed)
        buffer.append_transform(functools.partial(_with_stacks, frames=frames))
        return buffer

    @property
    def _follows_episodes(self) -> bool:
        return True


def frames_of(rows: Nest, index: Tensor) -> Tensor:
    """The numbers that these rows use: each one's stack, then its newest frame."""
    return torch.cat([rows["observation"][index], rows["next"]["observation"][index][:, -1:]], 1)


def _taken(pool: Nest, wanted: Tensor) -> tuple[Nest, Tensor]:
    """A slot for each place that `wanted` marks."""
    freed, count = pool["freed"], wanted.sum()
    below_top = freed - wanted.cumsum(0)
    slots = torch.where(
        below_top >= 0, pool["free"][below_top.clamp(min=0)], pool["reached"] - below_top - 1
    )
    left = {
        "freed": (freed - count).clamp(min=0),
        "reached": pool["reached"] + (count - freed).clamp(min=0),
    }
    return pool | left, slots


def _exchanged(pool: Nest, new: Tensor, old: Tensor, filled: Tensor) -> Nest:
    """Rows with the numbers `new` replace those with `old`, of which only the `filled` exist."""
    leaving = filled[:, None].expand_as(old)
    changes = torch.cat([torch.ones_like(new), -leaving.long()]).flatten()
    users = tables.put(pool["users"], (torch.cat([new, old]).flatten(),), changes, accumulate=True)
    # Only an episode's first frame repeats in a row, and no two of these rows share a frame.
    distinct = torch.cat([torch.ones_like(leaving[:, :1]), old[:, 1:] != old[:, :-1]], 1)
    unused = (leaving & distinct & (users[old] == 0)).flatten()
    places = torch.where(unused, pool["freed"] + unused.cumsum(0) - 1, len(pool["free"]) - 1)
    free = tables.put(pool["free"], (places,), old.flatten())
    return pool | {"users": users, "free": free, "freed": pool["freed"] + unused.sum()}


def _with_stacks(rows: TensorDictBase, frames: Tensor) -> TensorDictBase:
    """A shallow copy of `rows` with the stacks that their numbers stand for."""
    rows = rows.copy()
    member = (rows.pop("member")[..., None],) if "member" in rows else ()
    for key in STACKS:
        rows[key] = frames[*member, rows[key]]
    return rows
