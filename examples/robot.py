"""A robot of one's own in MuJoCo, trained with and without domain randomisation."""

from pathlib import Path

import numpy as np
import torch
import tyro

import trl_agents as ta


class Crawler(ta.envs.MuJoCo):
    """A sled that drags itself along with one arm."""

    xml_file = Path(__file__).with_name("crawler.xml")
    max_episode_steps = 200
    hyper = {"variety": 0.0}

    def observation(self, data):
        return torch.cat([data.qpos[1:], data.qvel])

    def reward(self, data, action):
        speed = (data.qpos[0] - data.previous.qpos[0]) / self.dt
        return {"speed": speed, "effort": -0.05 * action.square().sum()}

    def terminated(self, data):
        return data.qpos[2].abs() > 1.5  # it has tipped over

    def adapt(self, state, key):
        """Each episode has its own masses and friction, up to 1 + variety times more or less."""
        mass, friction = (1 + self.hyper["variety"]) ** ta.random.uniform(key, (2,), -1, 1)
        return {"mass_scale": mass, "friction_scale": friction}


def main(steps: int = 300_000, seeds: int = 3, episodes: int = 5, backend: str = "auto") -> None:
    agent = ta.ppo(Crawler(), preset="MuJoCo")
    vary = {"env.variety": [0, 2]}
    run = ta.train(agent, Crawler(), steps=steps, seeds=seeds, vary=vary, backend=backend)
    for world in ({}, {"mass_scale": 3}, {"friction_scale": 0.33}):
        returns = ta.evaluate(agent, run.state, Crawler, episodes, env_kwargs=world)
        fixed, randomised = np.median(returns.mean(1).reshape(2, seeds), 1)
        print(f"Mean return with {world or 'no change'}: {fixed:.0f}, randomised {randomised:.0f}")


if __name__ == "__main__":
    tyro.cli(main)
