"""A curriculum: each car starts in weak gravity, which grows whenever it reaches the flag."""

import numpy as np
import tyro

import trl_agents as ta

REAL = ta.envs.MountainCar.hyper["gravity"]


class Easing(ta.envs.MountainCar):
    def adapt(self, state, key):
        arrived = state[0] >= 0.5
        return {"gravity": (self.hyper["gravity"] + 0.02 * REAL * arrived).clamp(max=REAL)}


def main(steps: int = 300_000, seeds: int = 5, backend: str = "auto") -> None:
    agent = ta.ppo(Easing(), preset=False)
    vary = {"env.gravity": [REAL, 0.1 * REAL]}  # the first members have no curriculum
    run = ta.train(agent, Easing(), steps=steps, seeds=seeds, vary=vary, backend=backend)
    returns = ta.evaluate(agent, run.state, "MountainCar-v0", episodes=20).mean(1)
    for name, x in zip(("without", "with"), returns.reshape(2, seeds), strict=True):
        print(f"Mean return {name} a curriculum: {np.median(x):.0f} (worst seed {x.min():.0f})")


if __name__ == "__main__":
    tyro.cli(main)
