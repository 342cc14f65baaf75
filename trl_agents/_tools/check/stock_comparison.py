"""Compares an update with the user's own loss, called as an ordinary TorchRL loop calls it."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDictBase
from torch.nn.functional import one_hot

from trl_agents._agent.normalization import COUNTED
from trl_agents._agent.update.learning import Learning
from trl_agents._agent.update.phase_runner import PhaseRunner
from trl_agents._agent.update.stages import StageRunner
from trl_agents._base.errors import notify, summary
from trl_agents._bind.binding import module_tensors, written_in
from trl_agents._jit import using_backend
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.tree import Nest
from trl_agents.losses._stock_facts import estimators, takes_one_hot
from trl_agents.optim import Tensors
from trl_agents.random import Key

_TOLERANCE = 1e-3  # relative to the largest number that is compared


class _Call(NamedTuple):
    """What one call of the loss gave. The first two have an entry for each phase."""

    objectives: list[Tensors]
    gradients: list[Tensors]
    buffers: Tensors


class _OtherNoise(Exception):
    """A stock estimator draws in another order than its stand-in, so the two can't be compared."""


def differences(learning: Learning, state: Nest, batch: TensorDictBase, key: Key) -> Iterator[str]:
    """In losses, gradients and buffers, with the same weights, batch and noise."""
    flat = any(x.phase.sequences is False for x in learning.phases)
    if flat and not (learning.estimating or learning.stages):
        batch = batch.reshape(-1)  # as its minibatches are
    learning = _as_one_call(learning)
    with torch.no_grad():
        start, prepared, _ = learning.opening(state, batch, key)
        found = [
            x.gradients(start, x.arranged(prepared), KeyedRandomness(key)) for x in learning.phases
        ]
        after = module_tensors(learning(state, batch, key)[0])
        # The best comparison leaves the most to TorchRL. Not every loss can do without the rest.
        inputs = [(start, learning.phases[0].arranged(prepared), False)]
        has_absent = not prepared.batch.get(COUNTED, torch.tensor(True)).all()  # unknown to its GAE
        if prepared.estimate and not (has_absent or any(x.stage.prepared for x in learning.stages)):
            before, bare, _ = dataclasses.replace(learning, estimating=None).opening(
                state, batch, key
            )
            inputs = [(before, bare.batch, False), (before, bare.batch, True), *inputs]
    ours = _Call([metrics for _, metrics, _ in found], [x for x, _, _ in found], after)
    # Torch can't vmap its own GRU or LSTM over an ensemble of critics.
    unrollings = [True, False] if learning.recurrence else [True]
    for as_written, (values, rows, estimate_first) in itertools.product(unrollings, inputs):
        try:
            stock = _stock_call(
                learning, module_tensors(values), rows, key, estimate_first, as_written
            )
        except Exception as error:
            cause = summary(error)
        else:
            yield from _compared(ours, stock)
            return
    notify(f"Skipped the comparison with stock TorchRL, where this loss fails ({cause}).")


def _as_one_call(learning: Learning) -> Learning:
    """With one step on the whole batch for each phase, and no stage between them."""
    steps: list[PhaseRunner | StageRunner] = learning.steps[: learning.first_phase]
    for runner in learning.phases:
        once = copy.copy(runner)
        once.phase = dataclasses.replace(
            runner.phase, repeat=1, minibatches=1, every=1, fresh_advantages=False, until=None
        )
        steps.append(once)
    return dataclasses.replace(learning, steps=steps)


def _stock_call(
    learning: Learning,
    values: Tensors,
    batch: TensorDictBase,
    key: Key,
    estimate_first: bool,
    as_written: bool,
) -> _Call:
    loss, weights, draws = learning.loss, learning.inventory.originals, KeyedRandomness(key)
    recurrence = learning.recurrence
    batch, objectives, gradients = _in_declared_form(learning, batch.clone()), [], []
    with (
        written_in(learning.inventory, learning.noise.redrawn(values, key)) as read_buffers,
        learning.noise.switched_on(),
        # Stock recurrent mode pads the next states with zeros, from which a Q target would start.
        recurrence.reading_time(as_written) if recurrence else contextlib.nullcontext(),
        using_backend("eager"),
        _refusing_draws(learning, draws),
        torch.enable_grad(),
        draws,
    ):
        if estimate_first:
            with torch.no_grad():
                batch = estimators(loss)[0](batch)
                batch = batch if recurrence else batch.reshape(-1)
        outputs = loss(batch)
        for runner in learning.phases:
            objectives.append(runner.objectives(outputs))
            total = torch.stack(list(objectives[-1].values())).sum()
            trained = [weights[name] for name in runner.trained]
            slopes = [None] * len(trained)
            if total.requires_grad:
                slopes = torch.autograd.grad(total, trained, retain_graph=True, allow_unused=True)  # type: ignore[assignment]
            pairs = zip(runner.trained, trained, slopes, strict=True)
            gradients.append({n: torch.zeros_like(w) if g is None else g for n, w, g in pairs})
        objectives = [{name: x.detach().clone() for name, x in of.items()} for of in objectives]
        return _Call(objectives, gradients, read_buffers())


def _in_declared_form(learning: Learning, batch: TensorDictBase) -> TensorDictBase:
    actions, expected = learning.batch_format.actions, takes_one_hot(learning.loss)
    count = int(space.n) if actions and isinstance(space := actions.spaces.action, Discrete) else 0
    if actions is None or count < 2 or expected in (None, actions.one_hot):
        return batch
    action = batch["action"].long()
    index = action.argmax(-1) if actions.one_hot else action.reshape(batch.shape)
    return batch.set("action", one_hot(index, count) if expected else index)


@contextlib.contextmanager
def _refusing_draws(learning: Learning, draws: KeyedRandomness) -> Iterator[None]:
    counts: list[int] = []

    def check(*_: object) -> None:
        if draws.draws != counts[-1] and learning.estimating:
            raise _OtherNoise("its critic draws random numbers")

    with contextlib.ExitStack() as stack:
        for estimator in estimators(learning.loss):
            note = estimator.register_forward_pre_hook(lambda *_: counts.append(draws.draws))
            stack.enter_context(note)
            stack.enter_context(estimator.register_forward_hook(check))
        yield


def _compared(ours: _Call, stock: _Call) -> Iterator[str]:
    for found, expected in zip(ours.objectives, stock.objectives, strict=True):
        for name, value in expected.items():
            if differing(found, {name: value}):
                yield f"'{name}' is {found[name]:.5g} here, and {value:.5g} in stock TorchRL."
                return
    for found, expected in zip(ours.gradients, stock.gradients, strict=True):
        if name := differing(found, expected):
            yield f"the gradient of '{name}' differs from that in stock TorchRL."
            return
    for name, value in stock.buffers.items():
        if differing(ours.buffers, {name: value}):
            yield f"the buffer '{name}' differs from what one call of the loss leaves in it."
            return


def differing(found: Tensors, expected: Tensors) -> str:
    """The name of the first tensor that is off by more than rounding, or nothing."""
    sizes = [x.float().nan_to_num(0, 0, 0).abs().max() for x in expected.values() if x.numel()]
    margin = _TOLERANCE * float(max(sizes, default=0.0)) + 1e-5
    for name, value in expected.items():
        ours = found.get(name, torch.zeros_like(value))
        if not torch.allclose(ours.float(), value.float(), 0, margin, equal_nan=True):
            return name
    return ""
