"""The shipped pure environments, to subclass, and the base of a robot of your own."""

from trl_agents._envs.physics.robot import Data, MuJoCo
from trl_agents._envs.physics.tasks import (
    Ant,
    HalfCheetah,
    Hopper,
    Humanoid,
    HumanoidStandup,
    InvertedDoublePendulum,
    InvertedPendulum,
    Pusher,
    Reacher,
    Swimmer,
    Walker2d,
)
from trl_agents._envs.shipped.acrobot import Acrobot
from trl_agents._envs.shipped.cartpole import CartPole
from trl_agents._envs.shipped.mountain_car import MountainCar, MountainCarContinuous
from trl_agents._envs.shipped.particles import SimpleSpread, SimpleTag
from trl_agents._envs.shipped.pendulum import Pendulum

__all__ = [
    "Acrobot",
    "Ant",
    "CartPole",
    "Data",
    "HalfCheetah",
    "Hopper",
    "Humanoid",
    "HumanoidStandup",
    "InvertedDoublePendulum",
    "InvertedPendulum",
    "MountainCar",
    "MountainCarContinuous",
    "MuJoCo",
    "Pendulum",
    "Pusher",
    "Reacher",
    "SimpleSpread",
    "SimpleTag",
    "Swimmer",
    "Walker2d",
]
