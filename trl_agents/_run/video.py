"""Recording an episode as a GIF or an MP4, without a screen."""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
from PIL import Image
from torch import Tensor

from trl_agents._base.errors import InputError, install_advice, require
from trl_agents._envs.batch import EnvSource, Seeds
from trl_agents._envs.hosts.source import HostSource
from trl_agents._envs.hosts.wrappers import GymWrapper, Step
from trl_agents._envs.pure.batch import PureBatch, PureSource
from trl_agents._envs.pure.env import Env, Frame
from trl_agents._envs.pure.rules import Rules
from trl_agents._envs.source import source_of
from trl_agents._envs.spaces import GymEnv, Info
from trl_agents._store.files import replacing
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest

AddFrame = Callable[[Frame], None]

_FASTEST_GIF = 50  # frames a second: viewers slow anything faster right down


@contextlib.contextmanager
def recording(source: EnvSource, path: Path) -> Iterator[EnvSource]:
    """Yields a source whose first episode is written to `path`."""
    write = {".gif": _gif, ".mp4": _mp4}.get(path.suffix.lower())
    if write is None:
        raise InputError(f"A video is a .gif or .mp4 file, not {path}.")
    with contextlib.ExitStack() as stack:

        def film(rate: float) -> AddFrame:
            return stack.enter_context(write(stack.enter_context(replacing(path)), rate))

        if isinstance(source, PureSource):
            if type(source.env).render is Env.render:
                raise InputError(f"A video needs a method {type(source.env).__name__}.render.")
            yield _FilmedSource(source, film(source.env.render_fps))
        else:
            assert isinstance(source, HostSource)
            env = _drawing(source, stack)
            yield source_of(_Camera(env, film(env.metadata.get("render_fps") or 30)))


def _drawing(source: HostSource, stack: contextlib.ExitStack) -> GymEnv:
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    if isinstance(source.given, str):
        source = copy.copy(source)
        source.kwargs = source.kwargs | {"render_mode": "rgb_array"}
    env = source.make(borrow=True)
    if not source.is_instance:
        stack.callback(env.close)
    if not isinstance(env, gym.Env) or env.render_mode != "rgb_array":
        raise InputError("A video needs a single environment with render_mode='rgb_array'.")
    return env


class _Camera(GymWrapper):
    def __init__(self, env: GymEnv, add: AddFrame) -> None:
        super().__init__(env)
        self._add, self._episodes = add, 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[object, Info]:
        self._episodes += 1
        result = self.env.reset(seed=seed, options=options)
        self._film()
        return result

    def step(self, action: object) -> Step:
        result = self.env.step(action)
        self._film()
        return result

    def _film(self) -> None:
        if self._episodes == 1:
            try:
                self._add(_picture(self.env.render()))
            except gym.error.DependencyNotInstalled as error:
                raise InputError(f"Drawing needs pygame. {install_advice('video')}") from error


class _FilmedSource(PureSource):
    def __init__(self, source: PureSource, add: AddFrame) -> None:
        super().__init__(source.env, source.id, source.time_limit)
        self._add = add

    def open(
        self, seeds: Seeds, *, workers: int = 0, borrow: bool = True, longest: int | None = None
    ) -> PureBatch:
        envs = super().open(seeds, longest=longest)
        return _FilmedBatch(envs.rules, envs.count, envs.longest, self._add)


class _FilmedBatch(PureBatch):
    traceable = False  # drawing needs the values of a state

    def __init__(self, rules: Rules, count: int, longest: int | None, add: AddFrame) -> None:
        super().__init__(rules, count, longest, adapts=False)
        self._add = add

    def step(self, envs: Nest, action: Tensor) -> tuple[Nest, Nest]:
        after, outcome = super().step(envs, action)
        for moment in (envs, outcome) if envs["is_init"][0] else (outcome,):
            parts = moment.get("state", {}), envs.get("hyper", {})
            state, values = (tree.map_leaves(lambda leaf: leaf[0].cpu(), x) for x in parts)
            with self.rules.having(values):
                frame = np.asarray(self.rules.env.render(self.rules.whole(state)))
            if frame.dtype.kind == "f":
                raise InputError(f"{self.rules.name}.render must give bytes, not {frame.dtype}.")
            self._add(_picture(frame))
        return after, outcome


def _picture(frame: object) -> Frame:
    if (array := np.asarray(frame)).ndim != 3:
        raise InputError("The environment doesn't draw itself: render() gives no picture.")
    if array.dtype.kind == "f" and array.max() <= 1:  # as MinAtar and matplotlib have colours
        array = np.rint(array * 255)
    return np.ascontiguousarray(array[..., :3], np.uint8)


@contextlib.contextmanager
def _gif(path: Path, rate: float) -> Iterator[AddFrame]:
    frames: list[Image.Image] = []
    yield lambda frame: frames.append(
        Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE)
    )
    stride = math.ceil(rate / _FASTEST_GIF)
    first, *rest = frames[::stride]
    first.save(
        path, "gif", save_all=True, append_images=rest, duration=1000 * stride / rate, loop=0
    )


@contextlib.contextmanager
def _mp4(path: Path, rate: float) -> Iterator[AddFrame]:
    ffmpeg, encoder = require("imageio_ffmpeg", "video"), None
    path.touch()  # so that a folder which can't be written to is reported as such

    def add(frame: Frame) -> None:
        nonlocal encoder
        if encoder is None:
            options = {"fps": rate, "macro_block_size": 1, "ffmpeg_log_level": "error"}
            # H.264 needs even sides.
            output = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-f", "mp4"]
            encoder = ffmpeg.write_frames(path, frame.shape[1::-1], output_params=output, **options)
            encoder.send(None)
        encoder.send(frame)

    try:
        yield add
    finally:
        if encoder is not None:
            encoder.close()
