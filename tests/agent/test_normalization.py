"""Running statistics of observations."""

import torch

from helpers import KEY, assert_same, small, transitions


def test_normalisation_has_the_statistics_of_all_batches():
    agent = small("dqn", normalize=True)
    state, seen = agent.init(KEY), []
    for size in (5, 50, 20):
        batch = transitions("CartPole-v1", size, seed=size)
        seen.append(batch["observation"].mul_(50).add_(1000 + size))
        state, _ = agent.update(state, batch, KEY)
    statistics = state["normalizer", "observation"]
    torch.testing.assert_close(statistics["mean"], torch.cat(seen).mean(0))
    torch.testing.assert_close(
        statistics["variance"], torch.cat(seen).var(0, correction=0), rtol=1e-4, atol=0
    )
    assert_same(agent.act(state, batch.select("observation"), KEY, explore=False)[0], state)
