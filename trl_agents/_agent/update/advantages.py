"""Advantages by a short graph, in place of a stock estimator whose every option we know."""

import dataclasses
from contextlib import nullcontext

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator

from trl_agents._bind.torchrl_patches import is_altered
from trl_agents.returns import gae

_LAMBDAS = {GAE: None, TDLambdaEstimator: None, TD0Estimator: 0.0, TD1Estimator: 1.0}
# These are honoured, or change only how the same numbers are computed.
_HARMLESS = {
    *vars(nn.Module()),
    *("gamma", "lmbda", "average_gae", "value_network", "_tensor_keys", "dep_keys", "_device"),
    *("differentiable", "skip_existing", "_vectorized", "deactivate_vmap", "_vmap_randomness"),
    *("value_chunk_size", "num_chunks", "value_chunk_dim", "shifted_budget"),
}
_KEYS = {
    *("advantage", "value_target", "value", "reward", "done", "terminated"),
    *("steps_to_next_obs", "sample_log_prob"),
}
_OFF = {
    "time_dim": None,
    "group_key": None,
    "shifted": False,
    "average_rewards": False,
    "auto_reset_env": False,
}


def can_estimate(estimator: GAE, rollout: TensorDictBase) -> bool:
    """Whether `with_advantages` gives what the estimator would. Anything unknown means no."""
    if type(estimator) not in _LAMBDAS or is_altered(estimator) or estimator.value_network is None:
        return False
    options = vars(estimator) | dict(estimator.named_buffers()) | dict(estimator.named_children())
    keys = dataclasses.asdict(estimator.tensor_keys)
    return (
        all(n in _HARMLESS or (n in _OFF and x is _OFF[n]) for n, x in options.items())
        and all(name in _KEYS or key is None for name, key in keys.items())
        and not any(key in rollout for key in (keys["steps_to_next_obs"], "shifted_valid"))
        and ("is_init" not in estimator.value_network.in_keys or ("next", "is_init") in rollout)
    )


def with_advantages(
    estimator: GAE,
    rollout: TensorDictBase,
    params: TensorDictBase | None = None,
    target_params: TensorDictBase | None = None,
) -> TensorDictBase:
    """`rollout`, whose last batch dimension is time, with advantages and value targets."""
    names, after = estimator.tensor_keys, rollout["next"]
    value = _value(estimator, rollout, params)
    next_value = _value(estimator, after, params if target_params is None else target_params)
    fixed = _LAMBDAS[type(estimator)]
    ended = after.get(names.terminated, after[names.done])
    outcome = {"reward": after[names.reward], "done": after[names.done], "terminated": ended}
    lmbda = estimator.lmbda if fixed is None else fixed
    advantage = gae(value, next_value, outcome, estimator.gamma, lmbda, rollout.ndim - 1)
    result = rollout.copy().set(names.value, value).set(names.value_target, advantage + value)
    if getattr(estimator, "average_gae", False) and advantage.numel() > 1:  # one has no deviation
        advantage = (advantage - advantage.mean()) / advantage.std().clamp(min=1e-4)
    return result.set(names.advantage, advantage)


def _value(estimator: GAE, data: TensorDictBase, params: TensorDictBase | None) -> Tensor:
    critic = estimator.value_network
    lent = (
        nullcontext() if params is None else params.to_module(critic, preserve_module_state=False)
    )
    with lent, torch.no_grad():
        return critic(data.copy())[estimator.tensor_keys.value]
