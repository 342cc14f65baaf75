"""A rollout's advantages, estimated once for all the minibatches that are cut from it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase

from trl_agents import random
from trl_agents._agent.batches import explain_missing_keys
from trl_agents._agent.update import advantages
from trl_agents._agent.update.phases import module_tensors, with_values
from trl_agents._base import streams
from trl_agents._bind.binding import Changes, bound, in_place_of_forward
from trl_agents._bind.inventory import Inventory
from trl_agents._bind.torchrl_patches import is_altered
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.tree import Nest
from trl_agents.losses._stock_facts import advantage_key, only_calls_its_estimator
from trl_agents.optim import Tensors


@dataclass
class _Rehearsal:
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
class Estimating:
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
        known = advantages.can_estimate(self.loss.value_estimator, rollout)
        if known and only_calls_its_estimator(self.loss) and not is_altered(self.loss):
            estimated, moved = self._directly(state, rollout, key)
            if not moved:
                return state, estimated
            known = False  # how often the critic is called then matters
        # Any other loss may first change the rewards, say. So it is run, and its estimator watched.
        first = self._rehearsed(state, rollout, key, known)
        if known and first.estimated:
            first = self._rehearsed(state, rollout, key, known := False)
        if first.failed and not first.estimates:  # it expects a loop to have estimated them
            estimated, moved = self._directly(state, rollout, key)
            return with_values(state, moved), estimated
        if not (known or self.shared or first.failed):
            return None
        if [x.shape for x in first.estimates] != [rollout.shape] or first.reworked:
            return None
        estimated = rollout.copy().update(first.estimates[0])
        second = self._rehearsed(state, estimated, key, known)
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
            if advantages.can_estimate(estimator, rollout):
                return advantages.with_advantages(estimator, rollout), buffers.among(read())
            found = estimator(rollout.clone()).select(*self._written, strict=False)
            return rollout.copy().update(found.detach()), buffers.among(read())

    def _rehearsed(
        self, state: Nest, rollout: TensorDictBase, key: random.Key, known: bool
    ) -> _Rehearsal:
        estimator, name, seen = self.loss.value_estimator, advantage_key(self.loss), _Rehearsal()
        stock = estimator.forward
        given: list[tuple[TensorDictBase, Changes]] = []

        def watched(data: TensorDictBase, **options: Any) -> TensorDictBase:
            before = Changes(read_buffers())
            plain = options.keys() <= {"params", "target_params"}
            if known and plain and {*data.keys(True, True)} <= {*rollout.keys(True, True)}:
                data.update(advantages.with_advantages(estimator, data, **options))
            else:
                data = stock(data, **options)
            seen.estimated |= {n: x.clone() for n, x in before.among(read_buffers()).items()}
            seen.estimates.append(data.select(*self._written, strict=False).detach().clone())
            given.append((data, Changes({"advantage": data[name]})))
            return data

        with torch.inference_mode(False), torch.enable_grad():  # it may take a gradient itself
            values, rollout = module_tensors(state), rollout.clone()
            lent = {n: x.detach().clone() for n, x in values.items()}
            for weight in (n for n in state["params"] if "." in n):  # its own may change in place
                lent[weight].requires_grad_()
            buffers = Changes({n: lent[n] for n in self.inventory.mutable})
            with bound(self.inventory, lent, copy_buffers=False) as read_buffers:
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
