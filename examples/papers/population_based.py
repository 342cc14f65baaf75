"""Population-based training (Jaderberg et al., 2017): after each evaluation, the worst members
become copies of the best, with another learning rate."""

import numpy as np
import torch
import tyro

import trl_agents as ta


def exploit_and_explore(state, scores, key):
    count, ranked = max(1, len(scores) // 4), scores.argsort(stable=True)
    worst, best = ranked[:count], ranked[-count:]
    state[worst] = state[best[torch.randint(count, (count,))]]
    state["hyper", "loss.lr"][worst] *= torch.where(torch.rand(count) < 0.5, 0.8, 1.25)
    return state


def main(env: str = "pure/CartPole-v1", steps: int = 40_000, seeds: int = 5, backend: str = "auto"):
    """Each seed is a population of eight, and is judged by the member that it would pick."""
    agent, rates = ta.a2c(env, preset=False), np.geomspace(1e-5, 3e-2, 8).tolist()
    settings = {
        "steps": steps,
        "eval_every": steps // 10,
        "vary": {"lr": rates},
        "backend": backend,
    }
    for name, revise in (("population-based A2C", exploit_and_explore), ("A2C on a grid", None)):
        returns = []
        for seed in range(seeds):
            run = ta.train(agent, env, seed=seed, revise=revise, **settings)
            picked = np.nanargmax(np.array([row["eval_return"] for row in run.metrics[-8:]], float))
            returns.append(ta.evaluate(agent, run.state[picked], env, 20, seed=1).mean())
        each = ", ".join(f"{x:.4g}" for x in returns)
        print(f"Mean return of {name}: {np.mean(returns):.4g} (each seed: {each})", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
