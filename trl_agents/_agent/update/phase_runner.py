"""A phase's gradient steps, on the tensors of one loss."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from trl_agents import random, schedules
from trl_agents._agent.batches import explain_missing_keys
from trl_agents._agent.update import reporting
from trl_agents._agent.update.epochs import PRIORITY, Epochs
from trl_agents._agent.update.phase import Phase, Weights
from trl_agents._agent.update.torch_optimizers import Groups, TorchOptimizer, is_torchs
from trl_agents._base import streams
from trl_agents._base.errors import InputError, suggestion
from trl_agents._bind.binding import bound, module_tensors, with_values
from trl_agents._bind.inventory import Inventory
from trl_agents._bind.noise import KeptNoise
from trl_agents._jit import part
from trl_agents._torch import tree
from trl_agents._torch.context import in_trace, with_gradients
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.tree import Nest
from trl_agents.losses._stock_facts import reports_absolute_error
from trl_agents.optim import BuiltinOptimizer, Tensors, UserOptimizer, as_optimizer, norm_of

Estimate = Callable[[Nest, TensorDictBase], TensorDictBase]  # gives a batch its advantages


class Prepared(NamedTuple):
    """A batch that is ready for the phases.

    Attributes:
        estimate: What gave it its advantages, if we did.
        in_time: Whether the loss may read its last dimension as time.
        recurrent: Whether its networks do.
    """

    batch: TensorDictBase
    estimate: Estimate | None = None
    in_time: bool = False
    recurrent: bool = False


class PhaseRunner:
    """A phase, tied to the tensors of one loss."""

    def __init__(
        self, phase: Phase, name: str, loss: nn.Module, inventory: Inventory, noise: KeptNoise
    ) -> None:
        self.phase, self.name, self.loss, self.inventory = phase, name, loss, inventory
        self.noise = noise
        given: Any = phase.optimizer
        self._stock = stock = TorchOptimizer(given, self._names_of) if is_torchs(given) else None
        self.optimizer: BuiltinOptimizer | UserOptimizer | Groups = (
            stock.pure if stock else as_optimizer(given)
        )
        self.trained = self._select(phase.weights)

    @property
    def numbers(self) -> dict[str, float]:
        """The first values of its entries in "hyper"."""
        if self._stock:
            self._stock.check_unchanged()
        return schedules.as_numbers(self.optimizer.hyper, self.name)

    def __call__(self, state: Nest, prepared: Prepared, key: random.Key) -> tuple[Nest, Tensors]:
        """Its steps, whether or not they are due."""
        phase, estimate = self.phase, prepared.estimate
        if phase.fresh_advantages and estimate is None:
            raise InputError(
                "fresh_advantages needs a loss with a plain GAE or another estimator, with no "
                "target critic, and a batch without advantages."
            )

        def refreshed(state: Nest) -> TensorDictBase:
            assert estimate is not None
            return self.arranged(prepared._replace(batch=estimate(state, prepared.batch)))

        refresh = refreshed if phase.fresh_advantages else None
        once = phase.repeat == phase.minibatches == 1 and not (refresh or phase.until)
        run = (
            self._step
            if once
            else Epochs(self._step, phase.repeat, phase.minibatches, refresh, phase.until)
        )
        try:
            return run(state, self.arranged(prepared), key)
        except (IndexError, RuntimeError, ValueError) as error:
            if self._guesses_time(prepared):
                error.add_note(
                    "The loss got [sequences, time]. If it needs single steps, give its Phase "
                    "sequences=False."
                )
            raise

    def arranged(self, prepared: Prepared) -> TensorDictBase:
        """As the loss gets it. Once it has advantages, it needs no time axis."""
        batch, parts, noun = prepared.batch, self.phase.minibatches, "A batch of {}"
        if self.phase.sequences:
            if batch.ndim < 2:
                raise InputError("sequences needs rollouts, as [environments, time].")
            batch, noun = batch.reshape(-1, batch.shape[-1]), "{} sequences"
        elif prepared.recurrent:
            single = self.phase.sequences is False or batch.numel() % parts
            batch = batch.reshape(-1, 1) if single else _in_sequences(batch, parts)
        elif self._guesses_time(prepared):
            batch = batch.reshape(-1, batch.shape[-1]) if parts > 1 else batch
            if len(batch) % parts:
                raise InputError(
                    f"This loss may read time, and {len(batch)} sequences don't make {parts} "
                    f"minibatches. Use a multiple of {parts} environments, or sequences=False if "
                    "single steps will do."
                )
        elif prepared.estimate is not None or parts > 1:
            batch = batch.reshape(-1)
        if len(batch) % parts:
            raise InputError(
                f"{noun.format(len(batch))} can't be cut into {parts} equal minibatches. "
                "Change batch_size, or envs and rollout."
            )
        return batch

    def _guesses_time(self, prepared: Prepared) -> bool:
        """Whether sequences are kept whole though the phase didn't ask."""
        return self.phase.sequences is None and prepared.in_time and not prepared.recurrent

    def gradients(
        self, state: Nest, batch: TensorDictBase, draws: KeyedRandomness
    ) -> tuple[Tensors, Tensors, Tensors]:
        """The objective's gradients, the metrics, and what the modules may have changed."""
        # A custom backward pass may read the modules' tensors or draw, so it stays inside too.
        with with_gradients():
            # What was made under inference mode can't take part in a backward pass, but a copy can.
            values = {
                n: x.clone() if x.is_inference() else x for n, x in module_tensors(state).items()
            }
            # A loss may clamp a weight of its own in place, such as a temperature.
            loss_weights = {
                name: values[name].clone() for name in state["params"] if "." not in name
            }
            values = self.noise.redrawn(values | loss_weights, draws.key)
            trained = {name: values[name].detach().requires_grad_() for name in self.trained}
            with bound(self.inventory, values | trained) as read_buffers:
                seen = batch.clone()  # a loss may write to its input
                with draws, self.noise.switched_on(), explain_missing_keys():
                    outputs = self.loss(seen)
                    objectives = self.objectives(outputs)
                    total = functools.reduce(torch.add, objectives.values())
                    found = _gradients(total, trained)
                changed = read_buffers() | loss_weights
        for name, weight in () if in_trace() else trained.items():
            if weight.data_ptr() != values[name].data_ptr():
                raise InputError(f"The loss assigns to '{name}.data'. Do that in a ta.Stage.")
        # A loss that returns its input has added its outputs to that.
        left_out = {*objectives, *(batch.keys() if outputs is seen else ())}
        others = {name: x for name, x in outputs.items() if name not in left_out}
        metrics = self._by_products(others, seen) | objectives
        return found, {name: value.detach() for name, value in metrics.items()}, changed

    def _step(self, state: Nest, batch: TensorDictBase, key: random.Key) -> tuple[Nest, Tensors]:
        gradients, metrics, changed = self.gradients(state, batch, KeyedRandomness(key))
        with part(f"the optimizer of the phase '{self.name}'"):
            state, norm = self._optimized(with_values(state, changed), gradients, key)
        return state, reporting.joined(metrics, {reporting.GRAD_NORM + self.name: norm})

    def _optimized(self, state: Nest, gradients: Tensors, key: random.Key) -> tuple[Nest, Tensor]:
        """Also gives the gradients' norm."""
        optimizer, optimizer_state = self.optimizer, state["optimizers"][self.name]
        hyper = schedules.current(
            optimizer.hyper,
            self.name,
            state.get("hyper", {}),
            state["counters"],
            optimizer_state["count"],
        )
        weights = {name: state["params"][name] for name in self.trained}
        norm = norm_of(gradients) if gradients else torch.zeros((), device=key.device)
        with (
            KeyedRandomness(random.fold_in(key, streams.OPTIMIZER))
            if optimizer.may_draw
            else nullcontext()
        ):
            weights, optimizer_state = optimizer.update(
                weights, gradients, optimizer_state, hyper, norm
            )
        changes = {
            "params": state["params"] | weights,
            "optimizers": state["optimizers"] | {self.name: optimizer_state},
        }
        return state | changes, norm

    def objectives(self, outputs: TensorDictBase) -> Tensors:
        if not isinstance(outputs, TensorDictBase | Mapping):
            raise InputError(
                f"A loss must return a TensorDict, such as TensorDict(loss=...), not a "
                f"{type(outputs).__name__}."
            )
        offered = [name for name, _ in outputs.items() if name.startswith("loss")]
        names = self.phase.objectives or sorted(offered)
        if not names:
            raise InputError("The loss has no output whose name starts with 'loss'.")
        for name in names:
            if name not in outputs:
                known = offered or list(outputs.keys())
                raise InputError(f"The loss has no output '{name}'. {suggestion(name, known)}")
        found = {name: outputs[name] for name in names}
        reduced = operator.methodcaller(self.phase.reduction)
        return {
            n: x if isinstance(x, Tensor) and not x.ndim else reduced(x) for n, x in found.items()
        }

    def _by_products(self, outputs: dict[str, object], batch: TensorDictBase) -> Tensors:
        """The loss's other outputs, and each sample's squared error for prioritized replay."""
        found: Tensors = {}
        if outputs:
            leaves, structure = tree.flatten(dict(sorted(outputs.items())))
            found = reporting.as_numbers(zip(structure.paths(), leaves, strict=True))
        error = batch.get(priority_key(self.loss), None)
        if error is not None:
            error = error.square() if reports_absolute_error(self.loss) else error
            error = error.reshape(*batch.batch_size, -1)
            found[PRIORITY] = error.mean(-1) if error.shape[-1] > 1 else error.squeeze(-1)
        return found

    def _select(self, weights: Weights | None) -> list[str]:
        everything = self.inventory.names("params")
        if weights is None:
            chosen = set(self._stock.trained if self._stock else everything)
        else:
            parts = [weights] if isinstance(weights, nn.Module | Tensor) else weights
            tensors = [
                x for p in parts for x in (p.parameters() if isinstance(p, nn.Module) else [p])
            ]
            chosen = set(self._found(tensors)).intersection(everything)
        if chosen.isdisjoint(everything):
            raise InputError(f"The phase '{self.name}' names no trainable weight of this loss.")
        for name in sorted(chosen ^ set(self._stock.trained)) if self._stock else ():
            raise InputError(
                f"The phase '{self.name}' and its optimizer disagree on whether to train "
                f"'{name}'. Give None as the phase's weights, and the optimizer's are trained."
            )
        return [name for name in everything if name in chosen]

    def _found(self, tensors: list[Tensor]) -> list[str]:
        """Their names, or "" for any that is unknown."""
        stacked = {id(x): slot.name for x, slot in self.inventory.ensemble_templates()}
        return [stacked.get(id(x)) or self.inventory.name_of(x) or "" for x in tensors]

    def _names_of(self, weights: list[Tensor]) -> list[str]:
        names = self._found(weights)
        for weight, name in zip(weights, names, strict=True):
            if self.inventory.roles.get(name) != "params":
                raise InputError(
                    f"The optimizer of the phase '{self.name}' has a parameter of shape "
                    f"{list(weight.shape)} that neither the loss nor the policy trains."
                )
        return names


def priority_key(loss: nn.Module) -> NestedKey:
    return getattr(getattr(loss, "tensor_keys", None), "priority", PRIORITY)


def _in_sequences(batch: TensorDictBase, parts: int) -> TensorDictBase:
    """[sequences, time], with as few cuts in time as make the sequences a multiple of `parts`."""
    length = batch.shape[-1]
    sequences = batch.numel() // length
    pieces = parts // math.gcd(sequences, parts)
    return batch.reshape(-1, length // pieces)


def _gradients(total: Tensor, weights: Tensors) -> Tensors:
    if not total.requires_grad:
        return {}
    found = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
    return {name: g for name, g in zip(weights, found, strict=True) if g is not None}
