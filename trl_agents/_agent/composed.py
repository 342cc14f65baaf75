"""The agent that `compose` returns: one policy, and one loss."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn

from trl_agents import random, schedules
from trl_agents._agent import hyperparameters, weights
from trl_agents._agent.acting import Acting, PlainPolicy, Policy
from trl_agents._agent.agent import Agent, State
from trl_agents._agent.batches import UNCLIPPED
from trl_agents._agent.recurrent.discovery import stateful_modules
from trl_agents._agent.recurrent.recurrence import RECURRENT, Recurrence
from trl_agents._agent.recurrent.unrolling import state_keys
from trl_agents._agent.traits import ScheduleEntry, Traits
from trl_agents._agent.update.learning import Learning
from trl_agents._base.errors import InputError
from trl_agents._bind.binding import bound, evaluating, module_tensors
from trl_agents._settings.experience import DATA, REPLAY, ROLLOUTS
from trl_agents._torch import tree
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.tree import Nest
from trl_agents.optim import Tensors
from trl_agents.random import Key


class Composed(Agent):
    def __init__(
        self,
        policy: TensorDictModuleBase,
        acting: Acting,
        learning: Learning,
        initializer: weights.Initializer,
        greedy_names: dict[str, str],
    ) -> None:
        super().__init__(_traits(policy, acting, learning))
        self.policy_module, self.acting, self.learning = policy, acting, learning
        self._initializer, self._greedy_names = initializer, greedy_names
        self._copy = weights.ModuleCopy(policy, learning.inventory)
        self._written_back: dict[str, Tensor] = {}

    def policy(self, state: State) -> TensorDictModule:
        nest = self.unpacked(state)
        online = self._copy.filled(module_tensors(nest))
        greedy = self._copy.filled(self._greedy_tensors(nest)) if self._greedy_names else None
        return Policy(online, greedy, self._acting_alone, nest)

    def write_back(self, state: State) -> None:
        inventory = self.learning.inventory
        weights.write_back(inventory, module_tensors(self.unpacked(state)))
        self._written_back.update({k: x.detach().clone() for k, x in inventory.originals.items()})

    def read_once(self) -> dict[str, object]:
        origin, learning = self.traits.origin, self.learning
        if origin and origin.recipe.is_shipped and not origin.values.get("network"):
            return {}  # the user has none of its parts
        inventory = learning.inventory
        held = {x.name: getattr(x.owner, x.attribute) for x in inventory.slots if not x.detached}
        tensors, written = inventory.originals | held, self._written_back
        return {
            **{k: x for k, x in tensors.items() if k not in written or not x.equal(written[k])},
            **inventory.holding_modules(),
            **learning.numbers,
            **self._numbers,
        }

    def parts(self) -> tuple[list[object], list[object]]:
        def code_in(modules: Iterable[nn.Module]) -> list[object]:
            held = ([x, type(x), *filter(inspect.isfunction, vars(x).values())] for x in modules)
            return list(itertools.chain(*held))

        learning = self.learning
        exploration = self.acting.exploration
        rest: list[object] = [exploration, *(x.stage.function for x in learning.stages)]
        rest += filter(callable, exploration.hyper.values() if exploration else ())
        rest += [(learning.updater_every, *(x.stage.every for x in learning.stages))]
        for runner in learning.phases:
            phase = runner.phase
            rest += [phase.optimizer, phase.until, (phase.every, phase.repeat, phase.minibatches)]
            rest += filter(callable, runner.optimizer.hyper.values())
        return code_in(self.policy_module.modules()), code_in(learning.inventory.modules) + rest

    def as_plain(self, state: State) -> PlainPolicy:
        actions = self.traits.actions
        assert actions is not None
        policy, recurrence = self.policy(state), self._acting_alone.recurrence
        if recurrence:
            found = [stateful_modules(x, actions.spaces) for x in policy.children()]
            recurrence = dataclasses.replace(recurrence, modules=list(itertools.chain(*found)))
        return PlainPolicy(policy, actions.spaces.fields, [*actions.parts], actions, recurrence)

    def burned_in(
        self, state: State, batch: TensorDictBase, steps: int, key: Key
    ) -> TensorDictBase:
        with torch.no_grad():
            return self.learning.burned_in(self.unpacked(state), batch, steps, key)

    @property
    def _numbers(self) -> dict[str, float]:
        exploration = self.acting.exploration
        return schedules.as_numbers(exploration.hyper, "explore") if exploration else {}

    @property
    def _acting_alone(self) -> Acting:
        """For the policy without the critics."""
        if self.acting.recurrence is None:
            return self.acting
        own = set(state_keys(self.policy_module))
        blanks = {key: x for key, x in self.acting.recurrence.blanks.items() if key in own}
        return dataclasses.replace(
            self.acting,
            out_keys=list(self.policy_module.out_keys),
            recurrence=Recurrence(blanks, {}) if blanks else None,
        )

    def _init(self, key: Key) -> State:
        acting = self.acting
        state = self.learning.init(self._initializer(key), key.cpu())
        for name, number in self._numbers.items():
            state.setdefault("hyper", {})[name] = torch.tensor(float(number))
        if acting.remembers_noise and acting.actions is not None:
            state["noise"] = torch.zeros(acting.actions.shape)
        if acting.recurrence:
            blanks = tree.from_paths(acting.recurrence.blanks.items())
            state[RECURRENT] = tree.map_leaves(torch.clone, blanks)
        state |= tree.from_paths(hyperparameters.checksums(tree.by_path(state)).items())
        return TensorDict(tree.map_leaves(lambda x: x.to(key.device), state), [])

    def _act(
        self, state: State, observation: TensorDictBase, key: Key, explore: bool
    ) -> tuple[State, TensorDictBase]:
        nest, key = self.unpacked(state), _on_its_device(state, key)
        noise = self.learning.noise
        values = noise.redrawn(module_tensors(nest), key) if explore else self._greedy_tensors(nest)

        def run_policy(seen: TensorDictBase) -> TensorDictBase:
            inventory = self.learning.inventory
            with (
                bound(inventory, values),
                evaluating(self.policy_module),
                noise.switched_on() if explore else nullcontext(),
                KeyedRandomness(key),
            ):
                seen = seen.clone()
                for network in self.learning.acting_networks[1:]:  # so that their states keep up
                    with evaluating(network):
                        seen.update(network(seen.copy()).select("next"))
                return self.policy_module(seen)

        with torch.no_grad():
            changes, step = self.acting(run_policy, nest, observation, key, explore)
        return tree.as_tensordict(nest | changes), step

    def _update(self, state: State, batch: TensorDictBase, key: Key) -> tuple[State, TensorDict]:
        with torch.no_grad():
            nest, metrics = self.learning(self.unpacked(state), batch, _on_its_device(state, key))
        return tree.as_tensordict(nest), tree.as_tensordict(metrics)

    def _greedy_tensors(self, state: Nest) -> Tensors:
        values = module_tensors(state)
        return values | {online: values[target] for online, target in self._greedy_names.items()}

    def unpacked(self, state: State) -> Nest:
        nest = super().unpacked(state)
        values = module_tensors(nest)
        for name, original in self.learning.inventory.originals.items():
            if name not in values or values[name].shape != original.shape:
                raise InputError(
                    f"This state is another agent's: it has no '{name}' of shape "
                    f"{list(original.shape)}."
                )
        return nest


def _traits(policy: TensorDictModuleBase, acting: Acting, learning: Learning) -> Traits:
    of_sampling = [UNCLIPPED, *getattr(policy, "log_prob_keys", ()), *_distribution_keys(policy)]
    phases = [runner.phase for runner in learning.phases]
    recurrence = acting.recurrence
    blanks = {(RECURRENT, *key): x for key, x in recurrence.blanks.items()} if recurrence else {}
    stored = [
        *(of_sampling if learning.on_policy else ()),
        *(recurrence.stored if recurrence else ()),
    ]
    return Traits(
        name=type(learning.loss).__name__,
        actions=acting.actions,
        experience=ROLLOUTS if learning.on_policy else REPLAY if acting.actions else DATA,
        objectives=frozenset(name for phase in phases for name in phase.objectives),
        stored=(*(acting.actions.parts if acting.actions else ["action"]), *stored),
        minibatches=math.lcm(*(phase.minibatches for phase in phases)),
        time_axis=learning.time_axis,
        carried=(*[("noise",)] * acting.remembers_noise, *blanks),
        recurrent=blanks,
        schedules=tuple(_schedules(acting, learning)),
        in_sequences=learning.recurrence is not None,
        reads_returns=learning.scales_returns and not learning.on_policy,
        samples=not (policy.in_keys or acting.actions),
    )


def _schedules(acting: Acting, learning: Learning) -> Iterator[ScheduleEntry]:
    clocks = {"step": (("counters", "steps"), None, 1), "update": (("counters", "updates"), 1, 1)}
    parts: list[tuple[str, Mapping[str, schedules.Scalar], tuple[tree.Path, int | None, int]]] = []
    for runner in learning.phases:
        count, phase = ("optimizers", runner.name, "count"), runner.phase
        own = count, phase.repeat * phase.minibatches, phase.every
        parts.append((runner.name, runner.optimizer.hyper, own))
    parts += [("explore", acting.exploration.hyper, clocks["step"])] if acting.exploration else []
    for prefix, scalars, clock in parts:
        for name, x in scalars.items():
            if isinstance(x, schedules.Schedule) or callable(x):
                per = x.per if isinstance(x, schedules.Schedule) else None
                yield ScheduleEntry(
                    x, ("hyper", f"{prefix}.{name}"), *(clocks[per] if per else clock)
                )


def _on_its_device(state: State, key: Key) -> Key:
    """Draws are made on the key's device."""
    return random.check(key).to(state["counters", "steps"].device)


def _distribution_keys(policy: nn.Module) -> list[str | tree.Path]:
    """The outputs that a policy's distribution is made from, for a loss that compares two."""
    samplers = [x for x in policy.modules() if isinstance(x, ProbabilisticTensorDictModule)]
    return [key for sampler in samplers for key in sampler.in_keys if key in policy.out_keys]  # type: ignore[operator]


def composed(agent: Agent, user: str) -> Composed:
    if not isinstance(agent, Composed):
        raise InputError(f"{user} takes an agent from compose or a single-agent recipe.")
    return agent
