"""Dueling double DQN on CartPole: five seeds in one call."""

import tyro

import trl_agents as ta


def main(steps: int = 30_000, seeds: int = 5, backend: str = "auto") -> None:
    agent = ta.dqn("CartPole-v1", preset=False, double=True, dueling=True, lr_decay_updates=steps)
    run = ta.train(agent, "CartPole-v1", steps=steps, seeds=seeds, n_step=5, backend=backend)
    returns = ta.evaluate(agent, run.state, "CartPole-v1", episodes=10)
    print("Mean return of each seed:", returns.mean(-1))


if __name__ == "__main__":
    tyro.cli(main)
