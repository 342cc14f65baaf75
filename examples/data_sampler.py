"""A DQN picks a classifier's mini-batches, half of which are mislabelled (extra `examples`)."""

import functools
from collections.abc import Callable
from typing import Any

import digits
import numpy as np
import torch
import tyro
from tensordict import TensorDict

import trl_agents as ta

BATCH = 50


def play(env: ta.data.SamplerEnv, pick: Callable[[Any], int], seed: int) -> float:
    """Train `env.classifier` for an episode. Gives the share of scrambled batches."""
    (observation, _), picks, over = env.reset(seed=seed), [], False
    while not over:
        picks.append(pick(observation))
        observation, _, _, over, _ = env.step(picks[-1])
    return float(np.mean(np.array(picks) % 2))


def main(steps: int = 3_000, seeds: int = 5, seed: int = 0, backend: str = "auto") -> None:
    (images, labels), validation, test = digits.splits()
    scrambled = torch.arange(len(labels)) // BATCH % 2 == 1  # every second mini-batch
    labels = torch.where(
        scrambled, ta.random.randint(ta.random.key(0), labels.shape, 0, 10), labels
    )
    make = functools.partial(
        ta.data.SamplerEnv,
        digits.classifier(),
        (images, labels),
        validation,
        batch_size=BATCH,
        cooldown=5,
    )

    agent = ta.dqn(
        make, preset=False, hidden=(32,), gamma=0.0, lr=3e-4, epsilon_steps=steps, epsilon_end=0.3
    )
    replay = {"warmup": 100, "batch_size": 32, "buffer_size": 1_000}
    run = ta.train(agent, make, steps=steps, seed=seed, seeds=seeds, backend=backend, **replay)

    env, results = make(), {"sampler": [], "uniform": []}
    for number, state in enumerate(run.state.reshape(-1), seed):
        policy, chance = agent.policy(state), np.random.default_rng(number)
        for name, pick in (
            ("sampler", lambda seen, policy=policy: int(policy(TensorDict(seen))["action"])),
            ("uniform", lambda _, chance=chance: int(chance.integers(env.action_space.n))),
        ):
            results[name].append((play(env, pick, number), digits.accuracy(env.classifier, test)))
    for name, rows in results.items():
        shares, accuracies = np.round(rows, 3).T
        print(f"Share of scrambled batches, {name}: {shares.mean():.3f} {shares}")
        print(f"Test accuracy, {name}: {accuracies.mean():.3f} {accuracies}")


if __name__ == "__main__":
    tyro.cli(main)
