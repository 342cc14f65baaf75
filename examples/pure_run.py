"""A whole run as one function: scanned over steps, vmapped over seeds, and compiled."""

import torch
import tyro

import trl_agents as ta


def main(rollouts: int = 200, seeds: int = 4, backend: str = "auto") -> None:
    agent = ta.ppo(
        "pure/CartPole-v1", preset=False, lr=1e-3, gamma=0.98, gae_lambda=0.8, minibatches=2
    )
    training = ta.training(agent, "pure/CartPole-v1", envs=8, rollout=32)

    def run(state):
        return ta.scan(lambda state, _: training.step(state), state, length=rollouts)

    states = torch.vmap(training.init)(ta.random.split(ta.random.key(0), seeds))
    states, history = ta.jit(torch.vmap(run), backend)(states)
    quarters = [part.nanmean().round().item() for part in history["return"].chunk(4, dim=1)]
    print(f"Training return in each quarter: {quarters}")
    print(
        f"Mean return on Gymnasium's: {ta.evaluate(agent, states['agent'], 'CartPole-v1').mean(1)}"
    )


if __name__ == "__main__":
    tyro.cli(main)
