"""Pickles a job with its very agent, of which `pickle` would keep only the recipe."""

import io
import pickle
import sys
import types
from typing import Any

import cloudpickle
import torch

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError, summary
from trl_agents._recipe.recipe import Recipe


def dumps(job: object) -> bytes:
    module, file = types.SimpleNamespace(__name__=__name__, Pickler=_Pickler), io.BytesIO()
    try:
        # Unlike a plain pickle, this keeps tensors that share memory tied.
        torch.save(job, file, module, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise InputError(
            f"The benchmark sends the agent and the environment to processes of their own, and "
            f"can't pickle them ({summary(error)}). Make that object in a module that can be "
            "imported, or in the function that uses it."
        ) from error
    return file.getvalue()


def loads(sent: bytes) -> Any:
    return torch.load(io.BytesIO(sent), weights_only=False)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Agent) or (isinstance(value, Recipe) and not _can_be_imported(value)):
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def _can_be_imported(recipe: Recipe) -> bool:
    module = None if recipe.__module__ == "__main__" else sys.modules.get(recipe.__module__)
    return getattr(module, recipe.__reduce__(), None) is recipe
