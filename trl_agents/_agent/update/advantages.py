"""A rollout's advantages, estimated once for all the minibatches that are cut from it.

A short graph of ours takes the place of a stock estimator whose every option we know.
"""

import dataclasses
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives.value import (
    GAE,
    MultiAgentGAE,
    TD0Estimator,
    TD1Estimator,
    TDLambdaEstimator,
)

from trl_agents import random
from trl_agents._agent.batches import explain_missing_keys
from trl_agents._agent.normalization import COUNTED
from trl_agents._base import streams
from trl_agents._bind.binding import (
    Changes,
    bound,
    in_place_of_forward,
    module_tensors,
    with_values,
)
from trl_agents._bind.inventory import Inventory
from trl_agents._bind.torchrl_patches import is_altered
from trl_agents._torch.context import with_gradients
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.tree import Nest
from trl_agents.losses._stock_facts import advantage_key, only_calls_its_estimator
from trl_agents.optim import Tensors
from trl_agents.returns import gae

_LAMBDAS = {
    GAE: None,
    MultiAgentGAE: None,
    TDLambdaEstimator: None,
    TD0Estimator: 0.0,
    TD1Estimator: 1.0,
}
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
    "agent_dim": -2,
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
        and (COUNTED in rollout or not isinstance(estimator, MultiAgentGAE))  # then it is a group's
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
        for_each_agent = isinstance(estimator, MultiAgentGAE)
        axes = list(range(rollout.ndim if for_each_agent else advantage.ndim))
        advantage = _standardised(advantage, axes, rollout.get(COUNTED, None))
    return result.set(names.advantage, advantage)


def _standardised(advantage: Tensor, axes: list[int], present: Tensor | None) -> Tensor:
    if present is None:  # it is no group's
        return (advantage - advantage.mean()) / advantage.std().clamp(min=1e-4)
    present = present[..., None]
    count = present.sum(axes)
    mean = torch.where(present, advantage, 0.0).sum(axes) / count.clamp(min=1)
    centred = torch.where(present, advantage - mean, 0.0)
    return centred / (centred.square().sum(axes) / (count - 1).clamp(min=1)).sqrt().clamp(min=1e-4)


def _value(estimator: GAE, data: TensorDictBase, params: TensorDictBase | None) -> Tensor:
    critic = estimator.value_network
    swap = (
        nullcontext() if params is None else params.to_module(critic, preserve_module_state=False)
    )
    with swap, torch.no_grad():
        return critic(data.copy())[estimator.tensor_keys.value]


@dataclass
class _LossCall:
    """What a loss did with a rollout.

    Attributes:
        estimates: What each call of its estimator gave.
        reworked: Whether it changed the advantages after that.
        moved: The buffers that it changed, with their new values.
        estimated: Those that its estimator changed, as that left them.
    """

    estimates: list[TensorDictBase] = field(default_factory=list)
    reworked: bool = False
    failed: bool = False
    moved: Tensors = field(default_factory=dict)
    estimated: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class Advantages:
    """For a loss that reads advantages.

    Attributes:
        shared: Whether minibatches or stages need them, besides one call of the loss.
    """

    loss: Any
    inventory: Inventory
    shared: bool

    def __call__(
        self, state: Nest, rollout: TensorDictBase, key: random.Key
    ) -> tuple[Nest, TensorDictBase] | None:
        """The state and the rollout after it. None if the loss is left to estimate for itself."""
        if any(name.startswith("target_critic") for name in self.inventory.sources):
            return None
        rollout = rollout.exclude(advantage_key(self.loss))
        known = can_estimate(self.loss.value_estimator, rollout)
        if known and only_calls_its_estimator(self.loss) and not is_altered(self.loss):
            estimated, moved = self._directly(state, rollout, key)
            if not moved:
                return state, estimated
            known = False  # how often the critic is called then matters
        # Any other loss may first change the rewards, say. So it is run, and its estimator watched.
        first = self._watch_loss(state, rollout, key, known)
        if known and first.estimated:
            first = self._watch_loss(state, rollout, key, known := False)
        if first.failed and not first.estimates:  # it expects a loop to have estimated them
            estimated, moved = self._directly(state, rollout, key)
            return with_values(state, moved), estimated
        if not (known or self.shared or first.failed):
            return None
        if [x.shape for x in first.estimates] != [rollout.shape] or first.reworked:
            return None
        estimated = rollout.copy().update(first.estimates[0])
        second = self._watch_loss(state, estimated, key, known)
        if second.estimates:
            return None
        # Statistics that move only along with an estimate, as `advantage_norm` does, move now.
        moved = {name: x for name, x in first.moved.items() if name not in second.moved}
        return with_values(state, first.estimated | moved), estimated

    def _directly(
        self, state: Nest, rollout: TensorDictBase, key: random.Key
    ) -> tuple[TensorDictBase, Tensors]:
        """Also gives the buffers that the critic has changed."""
        estimator = self.loss.value_estimator
        draws = KeyedRandomness(random.fold_in(key, streams.ADVANTAGES))
        with bound(self.inventory, module_tensors(state)) as read, draws, explain_missing_keys():
            buffers = Changes(read())
            if can_estimate(estimator, rollout):
                return with_advantages(estimator, rollout), buffers.among(read())
            found = estimator(rollout.clone()).select(*self._written, strict=False)
            return rollout.copy().update(found.detach()), buffers.among(read())

    def _watch_loss(
        self, state: Nest, rollout: TensorDictBase, key: random.Key, known: bool
    ) -> _LossCall:
        estimator, name, seen = self.loss.value_estimator, advantage_key(self.loss), _LossCall()
        stock = estimator.forward
        given: list[tuple[TensorDictBase, Changes]] = []

        def watched(data: TensorDictBase, **options: Any) -> TensorDictBase:
            before = Changes(read_buffers())
            plain = options.keys() <= {"params", "target_params"}
            if known and plain and {*data.keys(True, True)} <= {*rollout.keys(True, True)}:
                data.update(with_advantages(estimator, data, **options))
            else:
                data = stock(data, **options)
            seen.estimated |= {n: x.clone() for n, x in before.among(read_buffers()).items()}
            seen.estimates.append(data.select(*self._written, strict=False).detach().clone())
            given.append((data, Changes({"advantage": data[name]})))
            return data

        with with_gradients():  # it may take a gradient itself
            values, rollout = module_tensors(state), rollout.clone()
            copies = {n: x.detach().clone() for n, x in values.items()}
            for weight in (n for n in state["params"] if "." in n):  # its own may change in place
                copies[weight].requires_grad_()
            buffers = Changes({n: copies[n] for n in self.inventory.mutable})
            with bound(self.inventory, copies, copy_buffers=False) as read_buffers:
                try:
                    with in_place_of_forward(estimator, watched), KeyedRandomness(key):
                        self.loss(rollout)
                except Exception:  # a fault that isn't the missing advantages shows in the phases
                    seen.failed = True
                seen.moved = buffers.among(read_buffers())
        seen.reworked = any(name in x and was.among({"advantage": x[name]}) for x, was in given)
        return seen

    @property
    def _written(self) -> list[NestedKey]:
        estimator = self.loss.value_estimator
        return [*estimator.out_keys, estimator.tensor_keys.value, "shifted_valid"]
