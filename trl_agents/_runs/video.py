"""Recording an episode as a GIF or an MP4, without a screen."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from trl_agents._base.errors import InputError, install_advice, require
from trl_agents._envs.source import EnvSource, GymEnv
from trl_agents._runs.storage.files import replacing

AddFrame = Callable[[Any], None]

_FASTEST_GIF = 50  # frames a second: viewers slow anything faster right down


@contextlib.contextmanager
def recording(source: EnvSource, path: Path) -> Iterator[EnvSource]:
    """Yields a source whose first episode is written to `path`."""
    write = {".gif": _gif, ".mp4": _mp4}.get(path.suffix.lower())
    if write is None:
        raise InputError(f"A video is a .gif or .mp4 file, not {path}.")
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    if isinstance(source.given, str):
        drawn = source.kwargs | {"render_mode": "rgb_array"}
        source = EnvSource(source.given, drawn, source.mask_from_info)
    with contextlib.ExitStack() as stack:
        env = source.make(borrow=True)
        if not source.is_instance:
            stack.callback(env.close)
        if not isinstance(env, gym.Env) or env.render_mode != "rgb_array":
            raise InputError("A video needs a single environment with render_mode='rgb_array'.")
        partial = stack.enter_context(replacing(path))
        add = stack.enter_context(write(partial, env.metadata.get("render_fps") or 30))
        yield EnvSource(_Camera(env, add))


class _Camera(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: GymEnv, add: AddFrame) -> None:
        super().__init__(env)
        self._add, self._episodes = add, 0

    def reset(self, **kwargs: Any) -> Any:
        self._episodes += 1
        return self._filmed(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._filmed(self.env.step(action))

    def _filmed(self, result: Any) -> Any:
        if self._episodes == 1:
            try:
                frame: Any = self.env.render()
            except gym.error.DependencyNotInstalled as error:
                raise InputError(f"Drawing needs pygame. {install_advice('video')}") from error
            if np.ndim(frame) != 3:
                raise InputError("The environment doesn't draw itself: render() gives no picture.")
            self._add(np.ascontiguousarray(frame[..., :3], np.uint8))
        return result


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

    def add(frame: Any) -> None:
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
