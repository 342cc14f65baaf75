"""Checkpoints that hold a Dict's entry, such as "index", under its own name and not its key."""

from trl_agents._envs.spaces import Spaces
from trl_agents._runs.storage.checkpoint import Checkpoint
from trl_agents._transforms import tree

_TABLES = ("rows", "next", "observation")


def rename_entries(saved: Checkpoint, spaces: Spaces) -> None:
    """Give them the keys that `spaces` has for them, in place."""
    new = {f.name.partition(".")[0]: f.key[0] for f in spaces.fields if f.name != ".".join(f.key)}
    if not new or saved.facts["spaces"] == spaces.signature():
        return
    *observed, action = saved.facts["spaces"]
    for old, key in new.items():
        starts = (f"{old}:", f"{old}.")
        observed = [
            key + line[len(old) :] if line.startswith(starts) else line for line in observed
        ]
    saved.facts["spaces"] = [*sorted(observed), action]

    def renamed(path: tree.Path) -> tree.Path:
        """An entry's name comes first, or after those of the tables that hold it."""
        at = next((k for k, part in enumerate(path) if part not in _TABLES), 0)
        name, slash, rest = path[at].partition("/")  # a host's observation has its keys joined
        return (*path[:at], new.get(name, name) + slash + rest, *path[at + 1 :])

    for part in saved.tensors.keys() & {"memory", "envs"}:
        leaves = tree.by_path(saved.tensors[part]).items()
        saved.tensors[part] = tree.from_paths((renamed(path), x) for path, x in leaves)
