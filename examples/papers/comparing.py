"""What the papers share: train some seeds, and print their greedy returns."""

import numpy as np

import trl_agents as ta


def report(name: str, agent: ta.Agent, env: object, **settings: object) -> ta.Run:
    run = ta.train(agent, env, **settings)
    returns = np.atleast_2d(ta.evaluate(agent, run.state, env, episodes=20)).mean(1)
    each = ", ".join(f"{x:.4g}" for x in returns)
    print(f"Mean return of {name}: {returns.mean():.4g} (each member: {each})", flush=True)
    return run
