"""Which rows of a memory the next steps may overwrite, so that a run can keep just those."""

import torch

from trl_agents._envs.batch import DONE
from trl_agents._torch import tree
from trl_agents._torch.tables import Index
from trl_agents._torch.tree import Nest
from trl_agents.memory._frames import FrameReplay, frames_of
from trl_agents.memory._interface import Memory
from trl_agents.memory._replay import Replay
from trl_agents.memory._rollout import Rollout


def is_foreseeable(memory: Memory) -> bool:
    """Whether our code does all its writing."""
    return any(
        all(getattr(type(memory), name) is getattr(kind, name) for name in ("add", "revised"))
        for kind in (Replay, FrameReplay, Rollout)
    )


def rows_at_risk(memory: Memory, state: Nest, steps: int) -> dict[tree.Path, Index]:
    """For the tables in a population's `state`. Any other entry may change anywhere."""
    if not is_foreseeable(memory):
        return {}
    rows = tree.by_path(state["rows"], ("rows",))
    device = next(iter(rows.values())).device
    if isinstance(memory, Rollout):
        if steps >= memory.period:
            return {}
        members, envs = (torch.arange(n, device=device) for n in rows["rows", *DONE].shape[:2])
        times = (state["time"][:, None] + torch.arange(steps, device=device)) % memory.period
        return dict.fromkeys(rows, (members[:, None, None], envs[:, None], times[:, None]))

    assert isinstance(memory, Replay)
    members, envs = state["open"].shape
    if (steps + 1) * envs >= memory.buffer_size:
        return {}
    member = torch.arange(members, device=device)[:, None]
    ahead = state["cursor"][:, None] + torch.arange(steps * envs, device=device)
    ahead %= memory.buffer_size
    found: dict[tree.Path, Index] = dict.fromkeys(rows, (member, ahead))
    for links, last in (("successor", "open"), ("later", "newest")):
        if links in state:
            found[links,] = member, torch.cat([state[last].clamp(min=0), ahead], 1)
    if isinstance(memory, FrameReplay):  # a frame that is in use stays until its rows are gone
        slots = state["pool"]["frames"].shape[1]
        flat = tree.map_leaves(lambda table: table[member, ahead].flatten(0, 1), state["rows"])
        numbers = frames_of(flat, torch.arange(ahead.numel(), device=device)).view(members, -1)
        used = (member * slots + numbers).unique()
        found["pool", "frames"] = used // slots, used % slots
    return found
