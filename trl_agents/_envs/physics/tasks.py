"""Gymnasium's v5 tasks, on its own model files. Their attributes are its arguments."""

import math
from collections.abc import Mapping
from pathlib import Path

import gymnasium
import torch
from torch import Tensor

from trl_agents import random
from trl_agents._envs.physics.robot import Data, MuJoCo
from trl_agents.random import Key

Terms = dict[str, Tensor]

_MODELS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"
_FASTEST_SEEN = 10.0


class _Task(MuJoCo):
    _spins_normally = False  # whether its first velocities are normal, not uniform

    @property
    def path(self) -> Path:
        """As in Gymnasium, a bare name is one of its own."""
        is_own = isinstance(self.xml_file, str) and not self.xml_file.startswith((".", "~"))
        return _MODELS / self.xml_file if is_own else super().path

    def definition(self) -> tuple[list[bytes], object]:
        """Gymnasium's own files may be reworded by its next release."""
        words, options = super().definition()
        return [] if self.path.is_relative_to(_MODELS) else words, options

    def start(self, key: Key) -> tuple[Tensor, Tensor]:
        qpos, qvel = super().start(key)
        if self._spins_normally:
            qvel = self.reset_noise_scale * random.normal(random.fold_in(key, 0), qvel.shape)
        return qpos, qvel


class _Moving(_Task):
    """Its first one or two positions say where it is, which the task doesn't depend on."""

    exclude_current_positions_from_observation = True
    ctrl_cost_weight = 0.1
    _axes = "x"

    def observation(self, data: Data) -> Tensor:
        hidden = len(self._axes) * self.exclude_current_positions_from_observation
        return torch.cat([data.qpos[hidden:], *(x.flatten() for x in self._sensed(data))])

    def info(self, state: Data) -> Mapping[str, object]:
        place = state.qpos[: len(self._axes)]
        found = {f"{axis}_position": x for axis, x in zip(self._axes, place, strict=True)}
        if isinstance(self, _Upright | HumanoidStandup):
            found["z_distance_from_origin"] = (state.qpos - self.at_rest.qpos)[len(self._axes)]
        return {**found, **super().info(state)}

    def _sensed(self, data: Data) -> list[Tensor]:
        return [data.qvel]


class _Running(_Moving):
    forward_reward_weight = 1.0

    def reward(self, data: Data, action: Tensor) -> Terms:
        return {
            "reward_forward": self.forward_reward_weight * self._velocity(data)[0],
            "reward_ctrl": -self.ctrl_cost_weight * data.ctrl.square().sum(),
        }

    def info(self, state: Data) -> Mapping[str, object]:
        speeds = zip(self._axes, self._velocity(state), strict=True)
        found = {f"{axis}_velocity": x for axis, x in speeds}
        found |= {"distance_from_origin": state.qpos[:2].norm()} if self._axes == "xy" else {}
        return {**found, **super().info(state)}

    def _velocity(self, data: Data) -> Tensor:
        return (self._place(data) - self._place(data.previous))[: len(self._axes)] / self.dt

    def _place(self, data: Data) -> Tensor:
        return data.qpos


class _Mortal(_Running):
    healthy_reward = 1.0
    terminate_when_unhealthy = True
    healthy_z_range = (-math.inf, math.inf)

    def reward(self, data: Data, action: Tensor) -> Terms:
        survival = self.healthy_reward * self._is_healthy(data).double()
        return super().reward(data, action) | {"reward_survive": survival}

    def terminated(self, data: Data) -> Tensor:
        return ~self._is_healthy(data) & self.terminate_when_unhealthy

    def _is_healthy(self, data: Data) -> Tensor:
        return _within(data.qpos[len(self._axes)], self.healthy_z_range)


class HalfCheetah(_Running):
    """A cat in a plane runs forward."""

    xml_file, reset_noise_scale, _spins_normally = "half_cheetah.xml", 0.1, True


class Swimmer(_Running):
    """Three links swim through a thick fluid."""

    xml_file, frame_skip, reset_noise_scale, ctrl_cost_weight = "swimmer.xml", 4, 0.1, 1e-4
    _axes = "xy"


class _Upright(_Mortal):
    frame_skip, reset_noise_scale, ctrl_cost_weight = 4, 0.005, 1e-3
    healthy_angle_range = (-1.0, 1.0)

    def _sensed(self, data: Data) -> list[Tensor]:
        return [data.qvel.clamp(-_FASTEST_SEEN, _FASTEST_SEEN)]

    def _is_healthy(self, data: Data) -> Tensor:
        return super()._is_healthy(data) & _within(data.qpos[2], self.healthy_angle_range)


class Walker2d(_Upright):
    """Two legs in a plane walk forward."""

    xml_file, healthy_z_range = "walker2d_v5.xml", (0.8, 2.0)


class Hopper(_Upright):
    """One leg in a plane hops forward."""

    xml_file, healthy_z_range, healthy_angle_range = "hopper.xml", (0.7, math.inf), (-0.2, 0.2)
    healthy_state_range = (-100.0, 100.0)

    def _is_healthy(self, data: Data) -> Tensor:
        state = torch.cat([data.qpos[2:], data.qvel])
        return super()._is_healthy(data) & _within(state, self.healthy_state_range).all()


class Ant(_Mortal):
    """Four legs walk forward."""

    xml_file, reset_noise_scale, healthy_z_range = "ant.xml", 0.1, (0.2, 1.0)
    ctrl_cost_weight, contact_cost_weight, contact_force_range = 0.5, 5e-4, (-1.0, 1.0)
    main_body: int | str = 1
    include_cfrc_ext_in_observation = True
    _axes, _spins_normally = "xy", True

    def reward(self, data: Data, action: Tensor) -> Terms:
        cost = self.contact_cost_weight * self._contacts(data).square().sum()
        return super().reward(data, action) | {"reward_contact": -cost}

    def _contacts(self, data: Data) -> Tensor:
        return _forces(data).clamp(*self.contact_force_range)

    def _sensed(self, data: Data) -> list[Tensor]:
        return [data.qvel, *[self._contacts(data)[1:]] * self.include_cfrc_ext_in_observation]

    def _place(self, data: Data) -> Tensor:
        return data.xpos[self.model.body(self.main_body).id]

    def _is_healthy(self, data: Data) -> Tensor:
        return data.qpos[2] == data.qpos[2].clamp(*self.healthy_z_range)


class _Human(_Moving):
    include_cinert_in_observation = include_cvel_in_observation = True
    include_qfrc_actuator_in_observation = include_cfrc_ext_in_observation = True
    _axes = "xy"

    def _sensed(self, data: Data) -> list[Tensor]:
        return [
            data.qvel,
            *[data.cinert[1:]] * self.include_cinert_in_observation,
            *[data.cvel[1:]] * self.include_cvel_in_observation,
            *[data.qfrc_actuator[6:]] * self.include_qfrc_actuator_in_observation,
            *[_forces(data)[1:]] * self.include_cfrc_ext_in_observation,
        ]


class Humanoid(_Human, _Mortal):
    """A person walks forward."""

    xml_file, healthy_z_range = "humanoid.xml", (1.0, 2.0)
    forward_reward_weight, healthy_reward = 1.25, 5.0
    contact_cost_weight, contact_cost_range = 5e-7, (-math.inf, 10.0)

    def reward(self, data: Data, action: Tensor) -> Terms:
        cost = (self.contact_cost_weight * data.cfrc_ext.square().sum()).clamp(
            *self.contact_cost_range
        )
        return super().reward(data, action) | {"reward_contact": -cost}

    def _place(self, data: Data) -> Tensor:
        masses = self.hyper["mass_scale"] * self._simulator.masses
        return (masses[:, None] * data.xipos).sum(0) / masses.sum()


class HumanoidStandup(_Human):
    """A person who lies on the floor gets up."""

    xml_file, impact_cost_weight, impact_cost_range = "humanoidstandup.xml", 5e-7, (-math.inf, 10.0)

    def reward(self, data: Data, action: Tensor) -> Terms:
        cost = (self.impact_cost_weight * data.cfrc_ext.square().sum()).clamp(
            *self.impact_cost_range
        )
        return {
            "reward_linup": data.qpos[2] * (self.frame_skip / self.dt),
            "reward_quadctrl": -self.ctrl_cost_weight * data.ctrl.square().sum(),
            "reward_impact": -cost,
            "reward_survive": torch.ones_like(cost),
        }


class InvertedPendulum(_Task):
    """A cart balances a pole."""

    xml_file, frame_skip = "inverted_pendulum.xml", 2

    def observation(self, data: Data) -> Tensor:
        return torch.cat([data.qpos, data.qvel])

    def reward(self, data: Data, action: Tensor) -> Terms:
        return {"reward_survive": (~self.terminated(data)).double()}

    def terminated(self, data: Data) -> Tensor:
        return data.qpos[1].abs() > 0.2


class InvertedDoublePendulum(_Task):
    """A cart balances a pole with a joint in its middle."""

    xml_file, reset_noise_scale, healthy_reward = "inverted_double_pendulum.xml", 0.1, 10.0
    _spins_normally = True

    def observation(self, data: Data) -> Tensor:
        cart, angles = data.qpos[:1], data.qpos[1:]
        rest = torch.cat([data.qvel, data.qfrc_constraint[:1]]).clamp(-_FASTEST_SEEN, _FASTEST_SEEN)
        return torch.cat([cart, angles.sin(), angles.cos(), rest])

    def reward(self, data: Data, action: Tensor) -> Terms:
        (aside, _, height), spins = data.site_xpos[0], data.qvel.square()
        return {
            "reward_survive": self.healthy_reward * (~self.terminated(data)).double(),
            "distance_penalty": -0.01 * aside.square() - (height - 2).square(),
            "velocity_penalty": -0.001 * spins[1] - 0.005 * spins[2],
        }

    def terminated(self, data: Data) -> Tensor:
        return data.site_xpos[0, 2] <= 1


class _Arm(_Task):
    """The last positions of its model are those of things on the table."""

    reset_noise_scale, reward_dist_weight, reward_control_weight = None, 1.0, 1.0

    def _terms(self, data: Data, gap: Tensor) -> Terms:
        return {
            "reward_dist": -self.reward_dist_weight * gap.norm(),
            "reward_ctrl": -self.reward_control_weight * data.ctrl.square().sum(),
        }

    def _at(self, data: Data, body: str) -> Tensor:
        return data.xpos[self.model.body(body).id]

    def _with_things(self, key: Key, joints: Tensor, things: Tensor) -> tuple[Tensor, Tensor]:
        spins = random.uniform(key, (self.model.nv - len(things),), -0.005, 0.005)
        return torch.cat([joints, things]), torch.cat([spins, torch.zeros_like(things)])


class Reacher(_Arm):
    """An arm with two joints reaches for a target."""

    xml_file, frame_skip, max_episode_steps = "reacher.xml", 2, 50

    def start(self, key: Key) -> tuple[Tensor, Tensor]:
        of_joints, of_target, of_spins = random.split(key, 3)
        joints, (area, turn) = self.at_rest.qpos[:-2], random.uniform(of_target, (2,))
        angle = math.tau * turn
        target = 0.2 * area.sqrt() * torch.stack([angle.cos(), angle.sin()])  # anywhere in a disc
        joints = joints + random.uniform(of_joints, joints.shape, -0.1, 0.1)
        return self._with_things(of_spins, joints, target)

    def observation(self, data: Data) -> Tensor:
        angles, gap = data.qpos[:2], self._at(data, "fingertip") - self._at(data, "target")
        return torch.cat([angles.cos(), angles.sin(), data.qpos[2:], data.qvel[:2], gap[:2]])

    def reward(self, data: Data, action: Tensor) -> Terms:
        return self._terms(data, self._at(data, "fingertip") - self._at(data, "target"))


class Pusher(_Arm):
    """An arm with seven joints pushes a cylinder to a goal."""

    xml_file, max_episode_steps = "pusher_v5.xml", 100
    reward_near_weight, reward_control_weight = 0.5, 0.1

    def start(self, key: Key) -> tuple[Tensor, Tensor]:
        of_places, of_spins = random.split(key)
        # The first that isn't near the goal. All are near in one start of 10**13.
        low, high = torch.tensor([-0.3, -0.2]), torch.tensor([0.0, 0.2])
        places = random.uniform(of_places, (32, 2), low, high)
        cylinder = places[(places.norm(dim=1) > 0.17).long().argmax()]
        things = torch.cat([cylinder, torch.zeros(2)])
        return self._with_things(of_spins, self.at_rest.qpos[:-4], things)

    def observation(self, data: Data) -> Tensor:
        bodies = (self._at(data, body) for body in ("tips_arm", "object", "goal"))
        return torch.cat([data.qpos[:7], data.qvel[:7], *bodies])

    def reward(self, data: Data, action: Tensor) -> Terms:
        tip, cylinder, goal = (self._at(data, body) for body in ("tips_arm", "object", "goal"))
        near = -self.reward_near_weight * (cylinder - tip).norm()
        return self._terms(data, cylinder - goal) | {"reward_near": near}


def _within(value: Tensor, bounds: tuple[float, float]) -> Tensor:
    return (bounds[0] < value) & (value < bounds[1])


def _forces(data: Data) -> Tensor:
    """Gymnasium computes them only after a step."""
    return data.cfrc_ext * (data.time > 0)


TASKS = (
    *(Ant, HalfCheetah, Hopper, Humanoid, HumanoidStandup, InvertedDoublePendulum),
    *(InvertedPendulum, Pusher, Reacher, Swimmer, Walker2d),
)
