"""`MuJoCo`: a pure environment from a model file, with its task written in torch."""

import abc
import codecs
import copy
import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from torch import Tensor

from trl_agents import random
from trl_agents._base.errors import InputError, location, suggestion, summary
from trl_agents._envs.physics.simulator import SIMULATORS, STEP, key_of, simulator_of
from trl_agents._envs.pure import hyper
from trl_agents._envs.pure.env import Env, Frame
from trl_agents._envs.spaces import AnySpace
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import STEPS_IN_A_ROW
from trl_agents.random import Key

_INCLUDED = re.compile(rb"<include\s+file\s*=\s*[\"']([^\"']+)")


@dataclasses.dataclass(frozen=True)
class Data:
    """A simulation at one time. Its attributes, such as `qpos`, are those of `mjData`, in float64.

    As in MuJoCo, a step leaves what follows from the positions, such as `xpos`, one substep behind.
    """

    values: Tensor
    earlier: Tensor
    action: Tensor  # that led here, if `MuJoCo.step` took it, and otherwise NaN
    model: str

    @property
    def previous(self) -> "Data":
        """As it was before the last step. After a reset, that is the same."""
        return dataclasses.replace(self, values=self.earlier)

    def __getattr__(self, name: str) -> Tensor:
        places = SIMULATORS[int(self.model)].places if "model" in vars(self) else {}
        if name not in places:
            raise AttributeError(f"MuJoCo's '{name}' isn't kept here. {suggestion(name, places)}")
        start, shape = places[name]
        return self.values[start : start + math.prod(shape)].reshape(shape)


class MuJoCo(Env[Data]):
    """A robot. Subclass it with `observation`, `reward`, and perhaps `terminated` and `start`.

    An action is the model's controls. Every class attribute that is a number, a flag, text or a
    pair may be given to the constructor, and so in `env_kwargs`.

    Attributes:
        xml_file: The model.
        frame_skip: MuJoCo's steps in one of the environment's.
        reset_noise_scale: An episode starts within this of the model's pose, and of rest.
        hyper: The strength of "gravity", and factors for the model's values: "mass_scale" has one
            for each body, and "friction_scale" for each geom.
        model: The `mjModel`, to look things up in: `self.model.body("torso").id`.
    """

    xml_file: str | Path = ""
    frame_skip = 5
    reset_noise_scale: Any = 0.01
    max_episode_steps: int | None = 1_000
    hyper = {"gravity": None, "mass_scale": 1.0, "friction_scale": 1.0}  # None: as in the model
    lazy_reset = on_cpu = True

    def __init__(self, xml_file: str | Path | None = None, **options: object) -> None:
        known, numbers = self._options(), {x: options.pop(x) for x in self.hyper if x in options}
        for name, value in (options | ({} if xml_file is None else {"xml_file": xml_file})).items():
            if name not in known:
                advice = suggestion(name, [*known, *self.hyper])
                raise InputError(f"{type(self).__name__} takes no '{name}'. {advice}")
            setattr(self, name, _like(known[name], name, value))
        self.frame_skip = checked("frame_skip", self.frame_skip, int, low=1, high=STEPS_IN_A_ROW)
        if not self.xml_file:
            raise InputError(f"{type(self).__name__} needs a model: give it an xml_file.")
        self._simulator = simulator_of(self.path)
        self.model = model = copy.copy(self._simulator.model)
        self._given = sorted((name, getattr(self, name)) for name in options)
        self.render_fps = 1 / self.dt
        strength = self._simulator.gravity
        sizes = {"gravity": (), "mass_scale": (model.nbody,), "friction_scale": (model.ngeom,)}
        given = {name: strength if self.hyper[name] is None else self.hyper[name] for name in sizes}
        blank = {name: torch.zeros(size, dtype=torch.float64) for name, size in sizes.items()}
        self.hyper = hyper.changed(self, blank, given)
        self.hyper = hyper.changed(self, hyper.as_tensors(self), numbers) if numbers else {}

    @abc.abstractmethod
    def observation(self, data: Data) -> Tensor | Mapping[str, Tensor]:
        """A tensor, or a dict of them. Its space follows from it."""

    @abc.abstractmethod
    def reward(self, data: Data, action: Tensor) -> Tensor | float | Mapping[str, Tensor | float]:
        """For the step from `data.previous`. A dict's terms are added up, and are its `info`."""

    def terminated(self, data: Data) -> Tensor | bool:
        return False

    def start(self, key: Key) -> tuple[Tensor, Tensor]:
        """An episode's first `qpos` and `qvel`."""
        rest, scale = self.at_rest, self.reset_noise_scale
        first, second = random.split(key)
        return (
            rest.qpos + random.uniform(first, rest.qpos.shape, -scale, scale),
            random.uniform(second, rest.qvel.shape, -scale, scale),
        )

    def reset(self, key: Key) -> tuple[Data, object]:
        data = self.placed(*self.start(key))
        return data, self.observation(data)

    def step(self, state: Data, action: Tensor, key: Key) -> tuple[object, ...]:
        data = dataclasses.replace(self.simulated(state, action), action=action.float())
        reward = self.reward(data, action)
        total = sum(reward.values()) if isinstance(reward, Mapping) else reward
        return data, self.observation(data), total, self.terminated(data)

    def info(self, state: Data) -> Mapping[str, object]:
        if not isinstance(state, Data):
            return {}
        is_whole = np.dtype(self.action_space.dtype).kind != "f"
        terms = self.reward(state, state.action.long() if is_whole else state.action)
        return terms if isinstance(terms, Mapping) else {}

    def placed(self, qpos: Tensor, qvel: Tensor) -> Data:
        """A new simulation with these positions and velocities."""
        self.check_model()
        rest = self.at_rest
        parts = _fitting("qpos", qpos, rest.qpos), _fitting("qvel", qvel, rest.qvel)
        start = self._simulator.places["qpos"][0]  # the velocities come next
        end = start + sum(map(len, parts))
        values = torch.cat([rest.values[:start], *parts, rest.values[end:]])
        values = STEP(self._simulator.key, 0, values, rest.ctrl, self._numbers())
        return Data(values, values, self._no_action(), rest.model)

    def simulated(self, data: Data, ctrl: Tensor) -> Data:
        """`frame_skip` steps later, under these controls."""
        ctrl = _fitting("ctrl", ctrl, data.ctrl)
        values = STEP(self._simulator.key, self.frame_skip, data.values, ctrl, self._numbers())
        return Data(values, data.values, self._no_action(), data.model)

    def render(self, state: Data) -> Frame:
        if not isinstance(state, Data):
            raise InputError(
                "A robot with more state needs a `render` that calls super().render(data)."
            )
        return self._simulator.picture(state.values.numpy(), self._numbers().numpy())

    def check_model(self) -> None:
        if key_of(self.model) != self._simulator.key:
            raise InputError("`model` is only there to be read. Edit its file, or use `hyper`")

    @property
    def dt(self) -> float:
        """The seconds in a step."""
        return self.model.opt.timestep * self.frame_skip

    @property
    def at_rest(self) -> Data:
        """The model's own pose. Only `qpos`, `qvel` and the like have values."""
        blank = self._simulator.blank
        return Data(blank, blank, blank[:0], str(self._simulator.key))

    @property
    def path(self) -> Path:
        return Path(self.xml_file).expanduser()

    @functools.cached_property
    def observation_space(self) -> AnySpace:  # type: ignore[override]
        try:
            with hyper.in_force(self, hyper.as_tensors(self)):
                return _space_of(self.observation(self.at_rest))
        except Exception as error:
            raise InputError(
                f"{type(self).__name__}.observation raised {summary(error)}, in {location(error)}."
            ) from error

    @functools.cached_property
    def action_space(self) -> AnySpace:  # type: ignore[override]
        low, high = self.model.actuator_ctrlrange.T.astype(np.float32)
        if not (len(low) and (low < high).all()):
            raise InputError(f"{self.path} needs actuators, each with a ctrlrange for its actions.")
        return Box(low, high)

    def definition(self) -> tuple[list[bytes], object]:
        """Besides its code, what makes it this task: its options, and the words of its files."""
        files, words = [self.path], []
        for file in files:
            words.append(
                b" ".join((text := file.read_bytes()).removeprefix(codecs.BOM_UTF8).split())
            )
            included = (
                x.parent / name.decode()
                for name in _INCLUDED.findall(text)
                for x in (self.path, file)
            )
            files += [x for x in dict.fromkeys(included) if x.is_file() and x not in files]
        return words, self._given

    def _no_action(self) -> Tensor:
        return torch.full(self.action_space.shape or (), torch.nan)

    def _numbers(self) -> Tensor:
        return self._simulator.numbers(*map(self.hyper.__getitem__, MuJoCo.hyper))

    def _options(self) -> dict[str, Any]:
        kinds = [x for x in type(self).__mro__ if issubclass(x, MuJoCo)]
        names = {name for kind in kinds for name in vars(kind) if not name.startswith("_")}
        found = {name: getattr(type(self), name) for name in names - {"lazy_reset", "on_cpu"}}
        return {n: x for n, x in found.items() if isinstance(x, int | float | str | Path | tuple)}


def _like(default: Any, name: str, value: Any) -> object:
    if isinstance(default, tuple):
        is_range = all(type(x) is float for x in default)
        if not isinstance(value, tuple | list) or (
            default and is_range and len(value) != len(default)
        ):
            raise InputError(f"{name} must be like {default}, not {value!r}.")
        return tuple(_like(default[0], name, x) if default else x for x in value)
    if isinstance(default, str | Path):
        if not isinstance(value, str | Path):
            raise InputError(f"{name} is text, not {value!r}.")
        return value
    is_unlimited = value is None if name == "max_episode_steps" else value in (math.inf, -math.inf)
    if is_unlimited or (name == "main_body" and isinstance(value, str)):
        return value
    return checked(name, value, type(default))


def _fitting(name: str, given: Tensor, like: Tensor) -> Tensor:
    if not isinstance(given, Tensor) or given.shape != like.shape:
        found = f"has shape {list(given.shape)}" if isinstance(given, Tensor) else "is no tensor"
        raise InputError(f"The model's {name} has {len(like)} entries, and this {found}")
    return given.double()


def _space_of(observation: Any) -> AnySpace:
    if isinstance(observation, Mapping):
        return Dict({name: _space_of(x) for name, x in observation.items()})
    return Box(-np.inf, np.inf, tuple(observation.shape))
