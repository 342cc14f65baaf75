"""An actor learns to rewrite training images, so that a classifier does well (extra `examples`)."""

import functools
from collections.abc import Callable

import digits
import numpy as np
import torch
import tyro

import trl_agents as ta


def accuracy_after(env: ta.data.RewriteEnv, rewrite: Callable, test: digits.Split) -> float:
    """The mean over 20 classifiers, each of which is trained on one rewritten batch."""
    accuracies = []
    for seed in range(20):
        images, _ = env.reset(seed=seed)
        env.step(rewrite(torch.tensor(images)).detach().numpy())
        accuracies.append(digits.accuracy(env.classifier, test))
    return float(np.mean(accuracies))


def main(steps: int = 800, seeds: int = 5, seed: int = 0, backend: str = "auto") -> None:
    train, validation, test = digits.splits()
    make = functools.partial(ta.data.RewriteEnv, digits.classifier(), train, validation)
    agent = ta.data.rewriter(make, actor_lr=5e-4)
    eighth = max(1, steps // 8)
    run = ta.train(
        agent, make, steps=steps, seed=seed, seeds=seeds, log_every=eighth, backend=backend
    )

    rewards = np.reshape([row["return"] for row in run.metrics], (-1, seeds)).round(3)
    print(f"Reward in the first eighth of training: {rewards[0].mean():.3f} {rewards[0]}")
    print(f"Reward in the last eighth: {rewards[-1].mean():.3f} {rewards[-1]}")
    env, first = make(), [agent.init(ta.random.key(member.seed)) for member in run.members]
    for name, states in (("untrained actor", first), ("trained actor", run.state.reshape(-1))):
        scores = np.round([accuracy_after(env, agent.policy(state), test) for state in states], 3)
        print(f"Test accuracy, {name}: {scores.mean():.3f} {scores}")
    print(f"Test accuracy, unchanged images: {accuracy_after(env, lambda x: x, test):.3f}")


if __name__ == "__main__":
    tyro.cli(main)
