"""A WGAN-GP on a ring of eight Gaussians, then on handwritten digits (extra `examples`)."""

import math
import tempfile
from typing import Any

import digits
import torch
import tyro
from tensordict import TensorDict

import trl_agents as ta


def samples_of(run: ta.Run) -> torch.Tensor:
    return run.agent.act(run.state, TensorDict({}, [5_000]), ta.random.key(1))[1]["sample"]


def report(rows: list[dict[str, Any]]) -> None:
    names = ("step", "score_real", "score_generated", "loss_critic", "loss_generator", "seconds")
    print(", ".join(f"{name} {rows[0][name]:.4g}" for name in names))


def ring(steps: int, seed: int, backend: str) -> None:
    angles = torch.arange(8) * math.tau / 8
    modes = 2 * torch.stack([angles.cos(), angles.sin()], -1)
    data = modes.repeat(1_000, 1) + 0.05 * ta.random.normal(ta.random.key(0), (8_000, 2))
    agent = ta.wgan(
        data, hidden=(64, 64, 64), latent=8, lr=1e-3, penalty=0.1, lr_decay_updates=5 * steps
    )
    run = ta.train(agent, data, steps=steps, batch_size=128, seed=seed, backend=backend)
    for name, points in (("generated", samples_of(run)), ("real", data)):
        shares = (torch.cdist(points, modes) < 0.25).float().mean(0)  # within five deviations
        print(f"Smallest share of a mode, {name}: {shares.min():.3f}")


def handwriting(steps: int, seed: int, backend: str, out: str) -> None:
    train, _, test = digits.splits()
    agent = ta.wgan(train[0], latent=32, lr=1e-3, lr_decay_updates=5 * steps)
    run = ta.train(
        agent, train[0], steps=steps, seed=seed, out=out, callback=report, backend=backend
    )
    print(f"A grid of samples for each epoch is in {out}/samples")

    torch.manual_seed(0)
    judge = digits.classifier()
    optimizer = torch.optim.Adam(judge.parameters(), 1e-2)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(judge(train[0]), train[1]).backward()
        optimizer.step()
    print(f"The judge's test accuracy: {digits.accuracy(judge, test):.3f}")
    for name, images in (("generated", samples_of(run)), ("real", test[0])):
        shares = judge(images).argmax(-1).bincount(minlength=10) / len(images)
        print(f"Smallest share of a digit, {name}: {shares.min():.3f}")


def main(steps: int = 4_000, seed: int = 0, out: str | None = None, backend: str = "auto") -> None:
    ring(steps, seed, backend)
    handwriting(steps, seed, backend, out or tempfile.mkdtemp(prefix="wgan-"))


if __name__ == "__main__":
    tyro.cli(main)
