"""A replay that starts with stored transitions in it."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_agents._base.errors import InputError
from trl_agents._datasets.transitions import STEPS
from trl_agents._envs.batch import DONE
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents.memory import _priorities as priorities


def holding(replay: Nest, data: TensorDictBase) -> Nest:
    """An empty replay's state, as if `data` had been added. New rows push out its oldest."""
    tables, given, count = tree.by_path(replay["rows"]), tree.by_path(data), len(data)
    capacity = len(tables["action",])
    if count > capacity:
        raise InputError(
            f"The data has {count:,} rows, and buffer_size is {capacity:,}. Make that larger."
        )
    if STEPS in data:
        raise InputError(f"A replay holds single steps, and the data has '{STEPS}'. Use n_step.")
    for key in tables.keys() - given.keys():
        raise InputError(f"The data has no '{'.'.join(key)}', from row 0 on, and replay keeps it.")

    def padded(table: Tensor, first: Tensor) -> Tensor:
        return torch.cat([first.to(table.dtype), table[count:]])

    state: Nest = replay | {
        "rows": tree.from_paths((key, padded(x, given[key])) for key, x in tables.items()),
        "cursor": torch.tensor(count % capacity),
        "size": torch.tensor(count),
    }
    follows = _follows({key: given[key] for key in tables})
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
