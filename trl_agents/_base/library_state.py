"""What a program has set in its libraries, and a clean process would lack."""

import contextlib
import dataclasses
import gc
import multiprocessing
import pickle
import sys
import traceback
import warnings
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec, load_env_creator


class LibraryState:
    """That of this process, to be pickled and applied in another."""

    def __init__(self) -> None:
        self._threshold, self._dtype = gc.get_threshold(), torch.get_default_dtype()
        self._numpy, self._torch = np.random.get_state(), torch.get_rng_state()
        self._key = bytes(multiprocessing.current_process().authkey)  # for managers' proxies
        self._filters = [x for x in warnings.filters if x[2].__module__ == "builtins"]
        self._half_imported = [
            frame.f_globals["__name__"]
            for frame, _ in traceback.walk_stack(None)
            if frame.f_code.co_name == "<module>"
            and frame.f_back
            and frame.f_back.f_code.co_filename.startswith("<frozen importlib")
        ]
        self._registry = {}
        for name, spec in gym.registry.items():
            with contextlib.suppress(Exception):  # most are of no use to the other process
                self._registry[name] = cloudpickle.dumps(_self_contained(spec))

    def apply(self) -> None:
        # Importing a module that is starting workers would start them again, without end.
        sys.modules.update(dict.fromkeys(self._half_imported))  # type: ignore[arg-type]
        multiprocessing.current_process().authkey = self._key
        gc.set_threshold(*self._threshold)
        warnings.filters[:] = self._filters  # type: ignore[index]
        warnings.filterwarnings("ignore", ".*Overriding environment")  # with the same, on import
        specs = {}
        for name, spec in self._registry.items():
            with contextlib.suppress(Exception):
                specs[name] = pickle.loads(spec)
        gym.registry.update(specs)
        torch.set_default_dtype(self._dtype)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)


def _self_contained(spec: EnvSpec) -> EnvSpec:
    """A class of the user's script goes along, since the other process doesn't have that script."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec
