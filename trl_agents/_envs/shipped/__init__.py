"""The shipped pure environments, written from their tasks' equations."""

from trl_agents._envs.physics.tasks import TASKS
from trl_agents._envs.shipped.acrobot import Acrobot
from trl_agents._envs.shipped.cartpole import CartPole
from trl_agents._envs.shipped.mountain_car import MountainCar, MountainCarContinuous
from trl_agents._envs.shipped.particles import SimpleSpread, SimpleTag
from trl_agents._envs.shipped.pendulum import Pendulum

SHIPPED: dict[str, type] = {
    "pure/CartPole-v1": CartPole,
    "pure/Acrobot-v1": Acrobot,
    "pure/MountainCar-v0": MountainCar,
    "pure/MountainCarContinuous-v0": MountainCarContinuous,
    "pure/Pendulum-v1": Pendulum,
    "pure/simple_spread_v4": SimpleSpread,
    "pure/simple_tag_v4": SimpleTag,
    **{f"pure/{task.__name__}-v5": task for task in TASKS},
}
