"""The bytes that a run will need, worked out before any of them are taken.

The figures are on the low side, so that no run is refused that would have fitted.
"""

import math

from trl_agents._agent.agent import Agent
from trl_agents._base.capacity import check_capacity
from trl_agents._datasets.source import DataSource
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.hosts.source import HostSource
from trl_agents._settings.run import RunSettings
from trl_agents._torch import devices, tree
from trl_agents._torch.tree import Nest
from trl_agents.memory import Dataset, Memory, Replay, Rollout, _choosing
from trl_agents.memory._frames import FrameReplay

_OUTCOME = 7  # bytes of a reward and its three flags
_UNIT = 8  # of a layer's output for one row, and of its activation
_HOST_ENV = 2_000  # of the smallest environment in Python
_PURE_ENV = 100  # of a pure one's key, counts and score, as they are before and after a step
_STATE_COPIES = 3  # each member's own, the stacked ones, and those that the run returns
_TENSOR = 500  # of a tensor's Python and C++ objects


def check_footprint(
    agent: Agent,
    source: EnvSource | DataSource,
    settings: RunSettings,
    memory: Memory | None,
    members: int,
    example: Nest,
) -> None:
    """From the settings alone, for this many `members`, whose states are like `example`."""
    traits, leaves = agent.traits, tree.by_path(example).values()
    each = f", for each of {members:,} members (seeds, vary)," if members > 1 else ""
    # What is on another device doesn't count, and running out there does the machine no harm.
    on_cpu = settings.device.startswith("cpu")
    weights = traits.entries(example, "params").items()
    units = sum(x.numel() for path, x in weights if path[-1].endswith("bias"))
    work, layers = _UNIT * units * on_cpu, f", in layers of {units:,} units,"
    state = _STATE_COPIES * tree.size_in_bytes(example) * on_cpu + _TENSOR * len(leaves)
    needs = {f"The agent's state{each}": members * state}
    if isinstance(source, DataSource):
        rows = memory.batch_size if isinstance(memory, Dataset) else settings.batch_size
        row = tree.size_in_bytes(source.rows[0]) * traits.minibatches
        return check_capacity(
            needs | {f"A batch with batch_size {rows:,}{layers}": rows * (row + work)}
        )

    spaces, envs = source.spaces, source.num_envs or settings.envs
    memory = memory or _choosing.memory_for(traits.experience, spaces, settings)
    seen = sum(math.prod(field.shape) * field.dtype.itemsize for field in spaces.fields)
    rest = sum(math.prod(x.shape) * (4 if x.shape else 8) for x in spaces.action_fields) + _OUTCOME
    rest += 2 * sum(blank.nbytes for blank in traits.recurrent.values())
    row = 2 * seen + rest
    # A vector environment may keep all of its own in a few arrays.
    env = row + (_HOST_ENV if isinstance(source, HostSource) and not source.num_envs else _PURE_ENV)
    needs[f"Stepping envs = {envs:,}{each}"] = envs * (members * env + work // 4)
    if settings.eval_every:
        episodes = settings.eval_episodes
        evaluation = source.at_once(episodes) * env + 8 * episodes
        needs[f"Evaluating eval_episodes = {episodes:,}{each}"] = members * evaluation
    if settings.offline:
        batch = settings.batch_size * (row * traits.minibatches + work)
        needs[f"A batch with batch_size {settings.batch_size:,}{layers}"] = batch
    elif isinstance(memory, Rollout):
        noun = f"A rollout of {memory.period:,} steps with envs = {envs:,}{each}"
        needs[noun] = (
            memory.period * envs * (members * row * on_cpu + work // min(4, traits.minibatches))
        )
    elif isinstance(memory, Replay):
        is_pool = isinstance(memory, FrameReplay)
        stored = seen // spaces.fields[0].shape[0] + rest if is_pool else row
        noun = f"A replay with buffer_size {memory.buffer_size:,}{each}"
        needs[noun] = members * memory.buffer_size * stored * on_cpu
        steps = max(1, memory.sequence_length + memory.burn_in)
        batch = memory.batch_size * steps * (row + work // traits.minibatches)
        length = f" and sequences of {steps:,} steps" if memory.sequence_length else ""
        needs[f"A batch with batch_size {memory.batch_size:,}{length}{layers}"] = batch
    return check_capacity(needs)


def check_blank_memory(memory: Memory, state: Nest, members: int) -> None:
    """Once its empty `state` exists, the exact size of any memory is known, a user's too."""
    size = tree.size_in_bytes(state) if devices.of(state) == devices.CPU else 0
    # A pool of frames is only ever half used, unless episodes last a step or two.
    size = members * (size // 2 if isinstance(memory, FrameReplay) else size)
    rows = getattr(memory, "buffer_size", None)
    noun = f"A replay with buffer_size {rows:,}" if rows else f"The memory {memory!r}"
    check_capacity({noun: size})
