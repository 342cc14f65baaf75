"""Returns over several steps, found by following each row's link to the next."""

import torch
from torch import Tensor

from trl_agents._jit import scan
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest

# The links in one stretch of a graph. Twice as many take over twice as long to compile.
_UNROLLED = 8


def looking_ahead(replay: Nest, index: Tensor, steps: int, gamma: Tensor) -> Nest:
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
    return {"next": last | {"reward": reward}, "steps_to_next_obs": taken}
