"""Advantages for on-policy losses. TorchRL's GAE can't be vmapped, so it is only read."""

from tensordict import TensorDictBase
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator

from trl_agents.returns import gae

_LAMBDAS = {GAE: None, TDLambdaEstimator: None, TD0Estimator: 0.0, TD1Estimator: 1.0}


def can_estimate(estimator: object) -> bool:
    """Whether `with_advantages` gives what this stock estimator would."""
    options = ("average_rewards", "auto_reset_env", "time_dim", "group_key")
    plain = not any(getattr(estimator, option, None) for option in options)
    return type(estimator) in _LAMBDAS and plain and estimator.value_network is not None  # type: ignore[attr-defined]


def with_advantages(estimator: GAE, rollout: TensorDictBase) -> TensorDictBase:
    """`rollout`, whose last batch dimension is time, with advantages and value targets."""
    names, after = estimator.tensor_keys, rollout["next"]
    value, next_value = (
        estimator.value_network(data.copy())[names.value] for data in (rollout, after)
    )
    fixed = _LAMBDAS[type(estimator)]
    outcome = {flag: after[getattr(names, flag)] for flag in ("reward", "done", "terminated")}
    lmbda = estimator.lmbda if fixed is None else fixed
    advantage = gae(value, next_value, outcome, estimator.gamma, lmbda, rollout.ndim - 1)
    result = rollout.copy().set(names.value, value).set(names.value_target, advantage + value)
    if getattr(estimator, "average_gae", False):
        advantage = (advantage - advantage.mean()) / advantage.std().clamp(min=1e-4)
    return result.set(names.advantage, advantage)
