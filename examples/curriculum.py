"""A curriculum: a goal that is too far to find by chance starts near, and moves with success."""

import numpy as np
import torch
import tyro
from gymnasium.spaces import Box

import trl_agents as ta

FAR = 4.0


class Errand(ta.Env):
    """The state is the way to the goal, in four dimensions. Only arriving pays."""

    observation_space, action_space = Box(-np.inf, np.inf, (4,)), Box(-1, 1, (4,))
    max_episode_steps = 60
    hyper = {"distance": FAR}

    def reset(self, key):
        direction = ta.random.normal(key, (4,))
        way = self.hyper["distance"] * direction / direction.norm()
        return way, way

    def step(self, way, action, key):
        way = way - 0.1 * action
        return way, way, self.has_arrived(way).float(), self.has_arrived(way)

    def adapt(self, way, key):
        further = self.hyper["distance"] * torch.where(self.has_arrived(way), 1.1, 1.0)
        return {"distance": further.clamp(max=FAR)}

    def has_arrived(self, way):
        return way.norm() < 0.2


def main(steps: int = 100_000, seeds: int = 5, backend: str = "auto") -> None:
    agent = ta.ppo(Errand(), preset=False, hidden=(32, 32))
    vary = {"env.distance": [FAR, 0.3]}  # the first members have no curriculum
    run = ta.train(agent, Errand(), steps=steps, seeds=seeds, vary=vary, backend=backend)
    returns = ta.evaluate(agent, run.state, Errand(), episodes=20).mean(1)  # with the far goal
    for name, x in zip(("without", "with"), returns.reshape(2, seeds), strict=True):
        print(f"Mean return {name} a curriculum: {np.median(x):.2f} (worst seed {x.min():.2f})")


if __name__ == "__main__":
    tyro.cli(main)
