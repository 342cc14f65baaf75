"""A run's state as the entries of a checkpoint, and back."""

import functools

import torch
from torch import Tensor

from trl_agents._base.errors import InputError
from trl_agents._envs.hosts.base import HostBatch, restore_episodes, saved_episodes
from trl_agents._run.engine import Engine
from trl_agents._store import migrations
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._torch import devices, tree
from trl_agents._torch.tree import Nest
from trl_agents.memory import Memory, Replay, Rollout
from trl_agents.memory._frames import frames_of
from trl_agents.memory._priorities import restore_sums

_TALLIES = ("totals", "broke_at", "skipped")  # the tracker saves the tally of episodes
_TABLES = ("rows", "successor", "later", "priority")
_REPLAY_FACTS = ("cursor", "size", "open")
_FROM_SETTINGS = ("priority_alpha", "priority_beta")


def snapshot(engine: Engine) -> Checkpoint:
    """Nothing is copied."""
    state, envs = engine.state, engine.process.envs
    parts = {"memory": _saved_memory(engine.process.memory, state.get("memory", {}))}
    if isinstance(envs, HostBatch):
        tensors, progress = saved_episodes(envs)
        parts["envs"] = Checkpoint(tensors, {"episodes": progress})
    elif envs is not None:
        parts["envs"] = Checkpoint(state["envs"], {"pure": True})
    tensors = {"state": engine.agent_state, "tally": _tally(state)}
    tensors |= {"returns": state["returns"]} if "returns" in state else {}
    facts = {"steps": engine.steps, "tally": engine.process.learner.names}
    return Checkpoint(
        tensors | {name: part.tensors for name, part in parts.items()},
        facts | {name: part.facts for name, part in parts.items()},
    )


def restore(engine: Engine, saved: Checkpoint) -> None:
    state, envs, memory = engine.state, engine.process.envs, engine.process.memory
    tensors, facts = saved.tensors, saved.facts
    _copy(engine.agent_state, tensors["state"], "another agent, or of other settings, than these")
    _copy(state.get("returns", {}), tensors.get("returns", {}), "a run that kept other returns")
    _restore_tally(engine, saved)
    state["steps"].fill_(facts["steps"])
    stored = Checkpoint(tensors.get("memory", {}), facts.get("memory", {}))
    _restore_memory(memory, state.get("memory", {}), stored)
    if envs is None:
        return
    if isinstance(envs, HostBatch) == ("pure" in facts["envs"]):
        kind = "a pure environment" if "pure" in facts["envs"] else "one that isn't pure"
        raise InputError(f"The run was trained on {kind}, and can only go on in such a one.")
    if not isinstance(envs, HostBatch):
        stored_envs = migrations.with_hyper(tensors["envs"], state["envs"])
        _copy(state["envs"], stored_envs, "an environment with another state")
    elif slots := restore_episodes(envs, tensors["envs"], facts["envs"]["episodes"]):
        lost = torch.zeros(envs.slots, dtype=torch.bool).index_fill(0, torch.tensor(slots), True)
        for member, marks in enumerate(lost.reshape(-1, envs.count)):
            before = tree.map_leaves(lambda leaf, k=member: leaf[k], state.get("memory", {}))
            with devices.on(device := devices.of(before)):
                after = tree.as_nest(memory.cut(before, marks.to(device)))
            tree.map_leaves(lambda old, new: old if old is new else old.copy_(new), before, after)


def _tally(state: Nest) -> Nest:
    return {name: value for name, value in state["tally"].items() if name in _TALLIES}


def _restore_tally(engine: Engine, saved: Checkpoint) -> None:
    """By name. A metric that is new counts as skipped by the updates since the last row."""
    tally, names = _tally(engine.state), engine.process.learner.names
    stored = migrations.tallied(saved, names)
    since = engine.agent_state["counters"]["updates"][0] - saved.facts["records"]["last_row"][1]
    for column, name in enumerate(names):
        tally["skipped"][:, column] = 0 if name in stored else since
        for part, values in saved.tensors["tally"].items() if name in stored else ():
            tally[part][:, column].copy_(values[:, stored.index(name)])


def _copy(targets: Nest, values: Nest, other: str) -> None:
    targets_, values_ = tree.by_path(targets), tree.by_path(values)
    if _layout(targets_) != _layout(values_):
        raise InputError(f"The checkpoint is of {other}.")
    for path, target in targets_.items():
        target.copy_(values_[path])


def _layout(leaves: dict[tree.Path, Tensor]) -> dict[tree.Path, torch.Size]:
    return {path: leaf.shape for path, leaf in leaves.items()}


def _without(nest: Nest, *names: str) -> Nest:
    return {name: value for name, value in nest.items() if name not in names}


@functools.singledispatch
def _saved_memory(memory: Memory, state: Nest) -> Checkpoint:
    return Checkpoint(state, {})


@functools.singledispatch
def _restore_memory(memory: Memory, state: Nest, saved: Checkpoint) -> None:
    _copy(state, saved.tensors, "another memory")


@_saved_memory.register
def _(memory: Rollout, state: Nest) -> Checkpoint:
    return Checkpoint(
        state["rows"] | _without(state, "rows", "time"), {"time": int(state["time"][0])}
    )


@_restore_memory.register
def _(memory: Rollout, state: Nest, saved: Checkpoint) -> None:
    _copy(_saved_memory(memory, state).tensors, saved.tensors, "another memory")
    state["time"].fill_(saved.facts["time"])


@_saved_memory.register
def _(memory: Replay, state: Nest) -> Checkpoint:
    """Only what is filled. Members keep in step, so they have one cursor and one size."""
    size = int(state["size"][0])

    def filled(table: Tensor, heights: list[int]) -> Nest:
        return {str(member): table[member, :height] for member, height in enumerate(heights)}

    tables = tree.by_path({name: state[name] for name in _TABLES if name in state})
    tensors = tree.from_paths((path, filled(x, [size] * len(x))) for path, x in tables.items())
    tensors |= _without(state, *_TABLES, *_REPLAY_FACTS, *_FROM_SETTINGS, "pool", "sums")
    if pool := state.get("pool"):
        tensors["frames"] = filled(pool["frames"], pool["reached"].tolist())
        tensors["free"] = filled(pool["free"], pool["freed"].tolist())
    facts = {"cursor": int(state["cursor"][0]), "size": size, "open": state["open"].tolist()}
    return Checkpoint(tensors, facts)


@_restore_memory.register
def _(memory: Replay, state: Nest, saved: Checkpoint) -> None:
    if ("frames" in saved.tensors) != ("pool" in state):
        raise InputError("The environment must stack frames as it did when it was saved.")
    for name in _REPLAY_FACTS:
        state[name].copy_(torch.tensor(saved.facts[name]))
    targets = _saved_memory(memory, state).tensors
    pooled = "frames", "free"
    _copy(_without(targets, *pooled), _without(saved.tensors, *pooled), "another memory")
    for member in range(len(state["size"])) if memory.prioritized else ():
        restore_sums(tree.map_leaves(lambda leaf, k=member: leaf[k], state))
    for member, frames in saved.tensors.get("frames", {}).items():
        replay = tree.map_leaves(lambda leaf, k=int(member): leaf[k], state)
        _restore_pool(replay, frames, saved.tensors.get("free", {}).get(member))


def _restore_pool(replay: Nest, frames: Tensor, free: Tensor | None) -> None:
    """A checkpoint may lack the order of the free slots, which changes only frames' numbers."""
    pool, reached = replay["pool"], len(frames)
    numbers = frames_of(
        replay["rows"], torch.arange(int(replay["size"]), device=pool["users"].device)
    )
    users = numbers.flatten().bincount(minlength=reached)
    free = (users == 0).nonzero()[:, 0] if free is None else free
    pool["frames"][:reached], pool["users"][:reached] = frames, users
    pool["free"][: len(free)] = free
    pool["reached"].fill_(reached)
    pool["freed"].fill_(len(free))
