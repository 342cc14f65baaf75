"""A MuJoCo model's step as an operator, from one vector of doubles to the next.

The vector has all that MuJoCo integrates, the solver's warm start too, and then `RESULTS`. The
operator runs from Python here, and `step.cpp` does the same in machine code.
"""

import atexit
import ctypes
import functools
import hashlib
import math
import operator
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_agents._base.errors import InputError, require, summary
from trl_agents._envs.spaces import Array
from trl_agents._jit import built_library, in_machine_code
from trl_agents._python_state.code_names import untraced

# Stored states have these fields of `mjData`, in this order. Every step computes them all.
RESULTS = (
    *("xpos", "xquat", "xmat", "xipos", "geom_xpos", "site_xpos", "site_xmat", "subtree_com"),
    *("cinert", "cvel", "cfrc_ext", "qacc", "qfrc_actuator", "qfrc_constraint", "actuator_force"),
    *("ten_length", "ten_velocity", "sensordata"),
)
# The fields of `mjModel` in which each environment has values of its own.
NUMBERS = ("opt.gravity", "body_mass", "body_inertia", "geom_friction", "pair_friction")
_SIDE = 480  # of a picture
_DRAWING_FAILED: list[str] = []  # why. A second attempt would end the process.
_INTEGRATED = ("time", "qpos", "qvel", "act", "ctrl", "mocap_pos", "mocap_quat")

_LIBRARY = torch.library.Library("trl_agents", "FRAGMENT")
_LIBRARY.define(
    "mujoco(int model, int steps, Tensor state, Tensor control, Tensor numbers) -> Tensor",
    tags=[torch.Tag.needs_contiguous_strides],
)
STEP = torch.ops.trl_agents.mujoco.default  # with no steps, it only computes the results
SIMULATORS: dict[int, "Simulator"] = {}  # by their keys, as an operator can't take an object


def simulator_of(file: Path) -> "Simulator":
    mujoco = require("mujoco", "mujoco")
    if not file.is_file():
        raise InputError(f"There is no model file {file.absolute()}.")
    try:
        model = mujoco.MjModel.from_xml_path(str(file))
        require("mujoco.batch", "mujoco").Batch(model, 1, 1)  # refuses what a vector can't hold
    except ValueError as error:
        raise InputError(f"MuJoCo can't use {file}: {' '.join(str(error).split())}") from None
    if model.nplugin:
        raise InputError(f"{file} has plugins, which may keep state that a pure step would lose.")
    return _registered(model)


def _registered(model: Any) -> "Simulator":
    key = key_of(model)
    return SIMULATORS.get(key) or SIMULATORS.setdefault(key, Simulator(key, model))


def key_of(model: Any) -> int:
    return int.from_bytes(hashlib.sha256(model.__getstate__()).digest()[:7])


@untraced
class Simulator:
    """One model, which must stay as it is.

    Attributes:
        places: Where each field starts in a state, and its shape.
        blank: The state after `mj_resetData`, without results.
    """

    def __init__(self, key: int, model: Any) -> None:
        self.key, self.model, self._of_thread = key, model, threading.local()
        mujoco = require("mujoco", "mujoco")
        data, self._parts = mujoco.MjData(model), int(mujoco.mjtState.mjSTATE_INTEGRATION)
        self.places: dict[str, tuple[int, tuple[int, ...]]] = {}
        for name in _INTEGRATED:
            before = int(getattr(mujoco.mjtState, f"mjSTATE_{name.upper()}")) - 1
            start = mujoco.mj_stateSize(model, self._parts & before)
            self.places[name] = start, np.shape(getattr(data, name))
        self._integrated = end = mujoco.mj_stateSize(model, self._parts)
        for name in RESULTS:
            self.places[name] = end, getattr(data, name).shape
            end += getattr(data, name).size
        self.blank = torch.zeros(end, dtype=torch.float64, device="cpu")
        mujoco.mj_getState(model, data, self.blank.numpy()[: self._integrated], self._parts)
        self.gravity = strength = math.hypot(*model.opt.gravity)
        down = model.opt.gravity / strength if strength else np.array([0.0, 0.0, -1.0])
        friction = np.concatenate([model.geom_friction.ravel(), model.pair_friction.ravel()])
        own, pairs = np.arange(model.ngeom).repeat(3), (model.pair_geom1, model.pair_geom2)
        geoms = np.stack([np.concatenate([own, x.repeat(5)]) for x in pairs])  # of each friction
        self._down, self.masses, self._inertias, self._friction, self._geoms = (
            torch.tensor(x, device="cpu")
            for x in (down, model.body_mass, model.body_inertia, friction, geoms)
        )

    def numbers(self, gravity: Tensor, mass: Tensor, friction: Tensor) -> Tensor:
        """`NUMBERS` for that gravity and those factors, with NaN for what the step is to refuse."""
        mass = mass.where(mass > 0, torch.nan)
        gravity, friction = (x.where(x >= 0, torch.nan) for x in (gravity, friction))
        # Where two geoms touch, MuJoCo takes the larger friction. So does a listed pair.
        friction = friction[self._geoms].amax(0) * self._friction
        inertias = (mass[:, None] * self._inertias).flatten()
        return torch.cat([gravity * self._down, mass * self.masses, inertias, friction])

    def __reduce__(self) -> tuple[object, ...]:
        return _registered, (self.model,)

    def step(self, steps: int, state: Array, control: Array, numbers: Array) -> Array:
        """One environment's, through MuJoCo's Python interface."""
        mujoco, (model, data) = require("mujoco", "mujoco"), self._loaded(state, numbers)
        data.ctrl, data.warning.number[:] = control, 0
        try:
            mujoco.mj_step(model, data, steps) if steps else mujoco.mj_forward(model, data)
        except mujoco.FatalError as error:
            raise InputError(f"MuJoCo failed: {' '.join(str(error).split())}") from None
        for kind in np.flatnonzero(data.warning.number).tolist():
            cause = mujoco.mju_warningText(kind, data.warning.lastinfo[kind]).rstrip(".")
            raise InputError(f"The simulation broke down: {cause}")
        mujoco.mj_rnePostConstraint(model, data)
        mujoco.mj_getState(model, data, integrated := np.empty(self._integrated), self._parts)
        return np.concatenate([integrated, *(getattr(data, name).ravel() for name in RESULTS)])

    def _loaded(self, state: Array, numbers: Array) -> tuple[Any, Any]:
        """This thread's `mjModel` and `mjData`, with these values."""
        mujoco, own = require("mujoco", "mujoco"), self._of_thread
        if not hasattr(own, "model"):
            own.model, own.data, own.numbers = (
                self.model.__copy__(),
                mujoco.MjData(self.model),
                None,
            )
        if not np.array_equal(own.numbers, numbers):
            if not np.isfinite(numbers).all():
                raise InputError(
                    "mass_scale must be above 0, and gravity and friction_scale 0 or more"
                )
            start = 0
            for field in (operator.attrgetter(name)(own.model) for name in NUMBERS):
                field.flat = numbers[start : (start := start + field.size)]
            mujoco.mj_setConst(own.model, own.data)
            own.numbers = numbers.copy()
        mujoco.mj_setState(own.model, own.data, state[: self._integrated], self._parts)
        return own.model, own.data

    def picture(self, state: Array, numbers: Array) -> Array:
        """From the model's camera "track", as in Gymnasium, or else from its free one."""
        mujoco, (model, data) = require("mujoco", "mujoco"), self._loaded(state, numbers)
        mujoco.mj_forward(model, data)
        if not hasattr(own := self._of_thread, "renderer"):
            model.vis.global_.offwidth = model.vis.global_.offheight = _SIDE
            if not _DRAWING_FAILED:
                try:
                    own.renderer = mujoco.Renderer(model, _SIDE, _SIDE)
                except Exception as error:
                    _DRAWING_FAILED.append(summary(error))
            for cause in _DRAWING_FAILED:
                raise InputError(
                    f"MuJoCo can't draw ({cause}). Without a display, set MUJOCO_GL=egl or osmesa."
                )
            atexit.register(own.renderer.close)
        own.renderer.update_scene(
            data, mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
        )
        return own.renderer.render()


def _in_python(model: int, steps: int, *given: Tensor) -> Tensor:
    arrays = (x.numpy(force=True).reshape(x.shape[:-1].numel(), -1) for x in given)
    found = [
        SIMULATORS[model].step(steps, *map(np.ascontiguousarray, row))
        for row in zip(*arrays, strict=True)
    ]
    return torch.from_numpy(np.stack(found)).view(given[0].shape).to(given[0].device)


def _fake(model: int, steps: int, state: Tensor, *_: Tensor) -> Tensor:
    return state.new_empty(state.shape)


def _mapped(info: Any, axes: tuple[int | None, ...], model: int, steps: int, *given: Tensor) -> Any:
    rows = (
        x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(given, axes[2:], strict=True)
    )
    return STEP(model, steps, *rows), 0


def _routine() -> Any:
    """The C function, which knows every model so far."""
    library, word = _library(), ctypes.c_int64
    for key, x in list(SIMULATORS.items()):
        sizes = (word * len(RESULTS))(*(math.prod(x.places[name][1]) for name in RESULTS))
        model = ctypes.c_void_p(x.model._address)  # noqa: SLF001
        library.add_model(word(key), model, word(len(x.blank)), sizes, len(sizes))
    return library.step


@functools.cache
def _library() -> ctypes.CDLL:
    """Built against the installed package, whose structures change from release to release."""
    folder = Path(str(require("mujoco", "mujoco").__file__)).parent
    linked = next(folder.glob("libmujoco.*"))
    flags = [f"-I{folder / 'include'}", f"-Wl,-rpath,{folder}", "-Wl,--no-as-needed", str(linked)]
    flags.append("-DNUMBERS=" + ",".join(f'"{name}"' for name in NUMBERS))
    flags.append("-DRESULTS=" + ",".join(f"data->{name}" for name in RESULTS))
    return built_library(Path(__file__).with_name("step.cpp").read_text(), flags)


_LIBRARY.impl("mujoco", _in_python, "CompositeExplicitAutograd")
torch.library.register_fake(STEP, _fake, lib=_LIBRARY)
torch.library.register_vmap(STEP, _mapped, lib=_LIBRARY)
in_machine_code(STEP, _routine)
