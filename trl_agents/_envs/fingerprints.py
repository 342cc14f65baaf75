"""Telling whether a call changed anything besides giving its results."""

import contextlib
import hashlib
import io
import random

import cloudpickle
import numpy as np
import torch


def outside_state(owner: object) -> dict[str, bytes]:
    """A fingerprint of each attribute, to any depth, and of the global generators."""
    places = {f"its attribute '{name}'": value for name, value in vars(owner).items()}
    places |= {"NumPy's generator": np.random.get_state(), "Python's generator": random.getstate()}
    found = {}
    for name, value in places.items():
        with contextlib.suppress(Exception):  # what can't be pickled, such as a window
            _ByValue(file := io.BytesIO()).dump(value)
            found[name] = hashlib.sha256(file.getbuffer()).digest()
    return found


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    """A tensor's own pickle holds its address."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            return bytes, (value.numpy(force=True).tobytes(),)
        return super().reducer_override(value)
