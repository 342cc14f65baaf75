"""A ring of transitions. Longer returns and sequences follow each row's link to the next."""

from dataclasses import dataclass, fields

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer, TensorStorage

from trl_agents import random
from trl_agents._agent.update.epochs import PRIORITY
from trl_agents._base.errors import InputError
from trl_agents._bind.torchrl_patches import set_filled
from trl_agents._datasets.transitions import STEPS
from trl_agents._envs.batch import DONE, REAL, TRUNCATED
from trl_agents._jit import scan
from trl_agents._settings.run import RunSettings
from trl_agents._torch import devices, tables, tree
from trl_agents._torch.tree import Nest
from trl_agents.memory import _priorities as priorities
from trl_agents.memory._interface import Memory
from trl_agents.random import Key
from trl_agents.schedules import Hyper

_DEFAULTS = RunSettings()
# The links in one segment of a graph. Twice as many take over twice as long to compile.
_UNROLLED = 8
_WORST = 0.9  # the share of a sequence's priority that its largest error decides, as in R2D2


@dataclass(kw_only=True)
class Replay(Memory):
    """The newest `buffer_size` transitions. Its arguments are the settings of the same names.

    `state["rows"]` is the storage of a `TensorDictReplayBuffer`, which `as_buffer` gives. Rows are
    one-step transitions, and longer returns and sequences follow each row's link to the next.

    A prioritized one (Schaul et al., 2016) draws a row in proportion to `p = |error| **
    priority_alpha`, and weighs it by `(least p in the batch / p) ** priority_beta`. Sequences and
    their burn-in are as in R2D2 (Kapturowski et al., 2019).
    """

    buffer_size: int = _DEFAULTS.buffer_size
    batch_size: int = _DEFAULTS.batch_size
    warmup: int = _DEFAULTS.warmup
    update_every: int = _DEFAULTS.update_every
    updates: int = _DEFAULTS.updates
    n_step: int = _DEFAULTS.n_step
    sequence_length: int = _DEFAULTS.sequence_length
    burn_in: int = _DEFAULTS.burn_in
    prioritized: bool = _DEFAULTS.prioritized
    priority_alpha: float = _DEFAULTS.priority_alpha
    priority_beta: float = _DEFAULTS.priority_beta

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(Replay)):
            setattr(self, name, RunSettings.schema().read(name, getattr(self, name)))
        if self.burn_in and not self.sequence_length:
            raise InputError("burn_in needs a sequence_length.")

    @property
    def corrects(self) -> bool:
        return self.priority_beta > 0

    def init(self, example: TensorDictBase) -> Nest:
        capacity, envs = self.buffer_size, len(example)
        if capacity < envs * max(2 if self.n_step > 1 or self._span else 1, self._span):
            raise InputError(f"buffer_size {capacity} is too small for {envs} environments.")
        rows = tree.as_nest(example.exclude(REAL))
        state = {
            "rows": tree.map_leaves(
                lambda x: tables.blank((capacity, *x.shape[1:]), x.dtype), rows
            ),
            "cursor": torch.tensor(0),
            "size": torch.tensor(0),
            "open": torch.full((envs,), -1),  # each environment's last row, in mid-episode
            "highest": torch.tensor(1.0),  # the priority that new rows get
            "priority_alpha": torch.tensor(self.priority_alpha),
            "priority_beta": torch.tensor(self.priority_beta),
        }
        if self.n_step > 1:
            state["successor"] = tables.blank((capacity,), torch.int64)
        if self._span:  # these links go on past an episode's end
            state["later"] = tables.blank((capacity,), torch.int64)
            state["newest"] = torch.full((envs,), -1)
        if self.prioritized:
            state |= priorities.blank(capacity)
        return devices.moved(state, devices.of(rows))

    def add(self, state: Nest, transitions: TensorDictBase) -> Nest:
        real, envs = transitions.get(REAL, None), len(transitions)
        if real is None:
            count, offsets = envs, torch.arange(envs, device=state["cursor"].device)
        else:  # the real rows go first, and the others are pointed at rows that they leave alone
            count = real.sum()
            offsets = torch.where(real, real.cumsum(0), count + (~real).cumsum(0)) - 1
        index = (state["cursor"] + offsets) % self.buffer_size

        def unless_unreal(table: Tensor, values: Tensor) -> Tensor:
            if real is None:
                return values
            return torch.where(real.reshape(-1, *[1] * (table.ndim - 1)), values, table[index])

        def write(table: Tensor, values: Tensor) -> Tensor:
            return tables.put(table, (index,), unless_unreal(table, values))

        changes = {
            "rows": tree.map_leaves(write, state["rows"], tree.as_nest(transitions.exclude(REAL))),
            "cursor": (state["cursor"] + count) % self.buffer_size,
            "size": (state["size"] + count).clamp(max=self.buffer_size),
        }
        if self.prioritized:
            highest = unless_unreal(state["priority"], state["highest"].expand(envs))
            changes |= priorities.written(state, index, highest)

        def linked(table: Tensor, last: Tensor) -> Tensor:
            """A row points at itself until the one after it arrives."""
            previous = torch.where(last >= 0, last, index)
            links = unless_unreal(table, index).repeat(2)
            return tables.put(table, (torch.cat([previous, index]),), links)

        if self.n_step > 1:
            changes["successor"] = linked(state["successor"], state["open"])
        if self._span:
            waiting = state["newest"] if real is None else torch.where(real, state["newest"], -1)
            changes["later"] = linked(state["later"], waiting)
            changes["newest"] = index if real is None else torch.where(real, index, state["newest"])
        if self._follows_episodes:
            changes["open"] = torch.where(transitions[DONE][:, 0], -1, index)
        return state | changes

    def sample(self, state: Nest, key: Key, hyper: Hyper) -> TensorDictBase:
        count, extra = self.batch_size, {}
        if self.prioritized:
            index, extra["priority_weight"] = priorities.draw(state, count, key)
        else:
            index = random.randint(key, (count,), 0, state["size"].clamp(min=1))
        if self._span:
            spare = random.randint(random.fold_in(key, 1), (count,), 0, state["size"].clamp(min=1))
            index, jumped = _sequences_from(state["later"], index, spare, self._span)
            extra = {name: x[:, None].expand_as(index) for name, x in extra.items()}
        rows = tree.map_leaves(lambda leaf: leaf[index], state["rows"])
        rows = _with_starts(rows, jumped) if self._span else rows
        if self.n_step > 1:
            if "gamma" not in hyper:
                raise InputError("n_step needs a single agent, whose loss has a value estimator.")
            rows |= _n_step_outcome(state, index, self.n_step, hyper["gamma"].to(index.device))
        return TensorDict(rows | extra | {"index": index}, index.shape)

    def updates_due(self, state: Nest, before: Tensor, after: Tensor) -> Tensor:
        rounds = after // self.update_every - before.clamp(min=self.warmup) // self.update_every
        return rounds.clamp(min=0) * self.updates

    def revised(self, state: Nest, batch: TensorDictBase, metrics: TensorDictBase) -> Nest:
        if not self.prioritized:
            return state
        if PRIORITY not in metrics:
            raise InputError(f"Prioritized replay needs a loss that writes '{PRIORITY}'.")
        index = batch["index"]
        errors = metrics[PRIORITY].to(index.device)
        if errors.shape != index[..., self.burn_in :].shape:
            raise InputError(
                "Prioritized replay needs an error for each row, so no stage may drop any."
            )
        if self._span:  # a row's priority is that of the sequence which starts there
            index, errors = index[:, 0], _sequence_error(errors)
        return state | priorities.from_errors(state, index, errors)

    def cut(self, state: Nest, envs: Tensor) -> Nest:
        ends = [name for name in ("open", "newest") if name in state]
        return state | {name: torch.where(envs, -1, state[name]) for name in ends}

    def as_buffer(self, state: Nest, seed: int = 0) -> TensorDictReplayBuffer:
        """The same memory behind TorchRL's interface. A population's is [time, members]."""
        size = state["size"]
        rows = TensorDict(tree.as_nest(state["rows"]), [*size.shape, self.buffer_size])
        buffer = TensorDictReplayBuffer(
            storage=TensorStorage(rows.transpose(0, 1) if size.ndim else rows, ndim=rows.ndim),
            generator=torch.Generator().manual_seed(seed),
        )
        follow(buffer, state)
        return buffer

    @property
    def _span(self) -> int:
        """The steps in a sequence. 0 if it gives single transitions."""
        return self.burn_in + self.sequence_length

    @property
    def _follows_episodes(self) -> bool:
        return self.n_step > 1


def follow(buffer: TensorDictReplayBuffer, state: Nest) -> None:
    """Tell the buffer whose storage is a replay's `state` how far that is filled now."""
    size = state["size"]
    set_filled(buffer, int(size.min()) * size.numel(), int(state["cursor"].min()))


def _n_step_outcome(replay: Nest, index: Tensor, steps: int, gamma: Tensor) -> Nest:
    """The outcome of up to `steps` steps from each row, stopping where its episode does."""
    outcomes, successor = replay["rows"]["next"], replay["successor"]
    rewards = outcomes["reward"]

    def follow(so_far: tuple[Tensor, ...], links: int) -> tuple[Tensor, ...]:
        index, reward, taken, discount = so_far
        for link in range(1, links + 1):
            following = successor[index]
            goes_on, index = (following != index).unsqueeze(-1), following
            reward = reward + torch.where(goes_on, rewards[index] * (discount * gamma**link), 0.0)
            taken = taken + goes_on
        return index, reward, taken, discount * gamma**links

    first = index, rewards[index], torch.ones_like(index).unsqueeze(-1), torch.ones_like(gamma)
    rounds, rest = divmod(steps - 2, _UNROLLED)
    found = follow(first, rest + 1)
    if rounds:
        found = scan(lambda x, _: (follow(x, _UNROLLED), None), found, length=rounds)[0]
    index, reward, taken, _ = found
    last = tree.map_leaves(lambda leaf: leaf[index], outcomes)
    return {"next": last | {"reward": reward}, STEPS: taken}


def _sequences_from(
    later: Tensor, starts: Tensor, spare: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    """The rows of sequences, and where they jump: both [sequences, length].

    A sequence that reaches its environment's newest row goes on at its `spare` one.
    """

    def step(at: tuple[Tensor, Tensor], _: None) -> tuple[tuple[Tensor, Tensor], object]:
        next_row = later[at[0]]
        jumps = next_row == at[0]
        return (torch.where(jumps, spare, next_row), jumps), at

    first = starts, torch.zeros_like(starts, dtype=torch.bool)
    index, jumped = scan(step, first, length=length)[1]
    return index.T, jumped.T


def _with_starts(rows: Nest, jumped: Tensor) -> Nest:
    """With "is_init" after each jump or end, and with the step before a jump truncated."""
    leaves, jumped = tree.by_path(rows), jumped[..., None]
    cut = jumped.roll(-1, 1) & ~leaves[DONE]  # no sequence starts with a jump
    leaves |= {flag: leaves[flag] | cut for flag in (DONE, TRUNCATED)}
    after_end = torch.cat([torch.zeros_like(cut[:, :1]), leaves[DONE][:, :-1]], 1)
    leaves["is_init",] = leaves.get(("is_init",), jumped) | jumped | after_end
    return tree.from_paths(leaves.items())


def _sequence_error(of_steps: Tensor) -> Tensor:
    """One for each sequence."""
    errors = of_steps.abs().sqrt()
    return (_WORST * errors.amax(1) + (1 - _WORST) * errors.mean(1)).square()


def preloaded(replay: Nest, data: TensorDictBase) -> Nest:
    """An empty replay's state, as if `data` had been added. New rows push out its oldest."""
    kept, given, count = tree.by_path(replay["rows"]), tree.by_path(data), len(data)
    capacity = len(kept["action",])
    if count > capacity:
        raise InputError(
            f"The data has {count:,} rows, and buffer_size is {capacity:,}. Make that larger."
        )
    if STEPS in data:
        raise InputError(f"A replay holds single steps, and the data has '{STEPS}'. Use n_step.")
    for key in kept.keys() - given.keys():
        raise InputError(f"The data has no '{'.'.join(key)}', from row 0 on, and replay keeps it.")

    def padded(table: Tensor, first: Tensor) -> Tensor:
        return torch.cat([first.to(table.dtype), table[count:]])

    state: Nest = replay | {
        "rows": tree.from_paths((key, padded(x, given[key])) for key, x in kept.items()),
        "cursor": torch.tensor(count % capacity),
        "size": torch.tensor(count),
    }
    follows = _follows({key: given[key] for key in kept})
    for name in state.keys() & {"successor", "later"}:
        state[name] = padded(state[name], torch.arange(count) + follows)
    if "priority" in state:
        state["priority"] = padded(state["priority"], torch.ones(count))
        state["sums"] = tree.map_leaves(torch.Tensor.contiguous, state["sums"])
        priorities.restore_sums(state)
    return state


def _follows(rows: dict[tree.Path, Tensor]) -> Tensor:
    """Whether the next row goes on from each one. Rows may be shuffled, or of several episodes."""
    follows = ~rows[DONE][:-1, 0]
    for key, leaf in rows.items():
        if ("next", *key) in rows:
            same = rows["next", *key][:-1] == leaf[1:]
            follows &= same.reshape(len(follows), leaf[0].numel()).all(1)
    return torch.cat([follows, torch.tensor([False])])
