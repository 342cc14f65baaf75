"""Who is in a run: each member's seed, settings and first state, and what they may differ in."""

import copy
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from trl_agents import random
from trl_agents._agent import hyperparameters
from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError, suggestion
from trl_agents._base.trials import trial
from trl_agents._envs.batch import EnvSource
from trl_agents._jit import TraceError, has_native_loops, trace_nested
from trl_agents._recipe.recipe import check_have_effect, origin_of
from trl_agents._settings.fields import checked, without_none
from trl_agents._settings.run import ENV, RunSettings
from trl_agents._settings.shares import Share
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents._training.assembly import Process, Source
from trl_agents._training.footprint import check_footprint
from trl_agents._training.online import Online
from trl_agents.memory import Memory

# One vmapped call should fit the processor's cache. Measured: larger groups are no faster.
_WEIGHTS_IN_ONE_CALL = 80_000
_WIDEST = 8


@dataclass(frozen=True)
class Member:
    seed: int
    settings: dict[str, float]  # its values of the varied settings

    @property
    def labels(self) -> dict[str, float]:
        return {"seed": self.seed, **self.settings}


def env_values(labels: Mapping[str, object]) -> dict[str, object]:
    """Those of a member's that are of its environment's `hyper`."""
    return {name.removeprefix(ENV): x for name, x in labels.items() if name.startswith(ENV)}


def varied_values(agent: Agent, source: Source, settings: RunSettings) -> dict[str, list[float]]:
    return {name: [_read(agent, source, name, x) for x in xs] for name, xs in settings.vary.items()}


def members_of(agent: Agent, source: Source, settings: RunSettings) -> list[Member]:
    """Each combination of the varied values, with every seed. Seeds change fastest."""
    varied = varied_values(agent, source, settings)
    choices = [[(name, x) for x in xs] for name, xs in varied.items()]
    seeds = range(settings.seed, settings.seed + settings.seeds)
    paired = settings.paired and choices
    combinations = zip(*choices, strict=True) if paired else itertools.product(*choices)
    return [Member(seed, dict(combination)) for combination in combinations for seed in seeds]


def as_built_for(agent: Agent, member: Member) -> Agent:
    """A recipe's agent with the member's settings, which may switch a part of it on."""
    origin, values = origin_of(agent), _agent_values(member)
    return origin.remade(**values) if origin and values else agent


def check_all_matter(
    agent: Agent, members: list[Member], state: Nest, read: set[tree.Path]
) -> None:
    """Refuse to vary a number that neither `act` nor `update` reads."""
    if origin_of(agent):
        check_have_effect(agent, _agent_values(members[0]))
    for name in _agent_values(members[0]) if origin_of(agent) is None else ():
        if read.isdisjoint(("agent", *path) for path in _hyper_entries(agent, state, name)):
            raise InputError(f"Can't vary '{name}': once the agent is made, nothing reads it.")
    for name in members[0].settings.keys() & RunSettings.names():
        if ("memory", name) not in read:
            raise InputError(f"Can't vary '{name}': the replay isn't prioritized.")


def check_capacity(
    agent: Agent,
    source: Source,
    settings: RunSettings,
    memory: Memory | None,
    members: list[Member],
) -> None:
    example = tree.as_nest(agent.init(random.key(members[0].seed)))
    check_footprint(agent, source, settings, memory, len(members), example)


def initial_states(agent: Agent, members: list[Member], device: torch.device) -> list[Nest]:
    """The members' states. Each is what its seed and settings would give alone."""
    states = []
    for _, group in itertools.groupby(members, lambda member: member.settings):
        alike = list(group)
        values, variant = _agent_values(alike[0]), as_built_for(agent, alike[0])
        for member in alike:
            state = tree.as_nest(variant.init(random.key(member.seed)))
            if origin_of(agent) is None:
                leaves = tree.by_path(state)
                for name, value in values.items():
                    for path in _hyper_entries(agent, state, name):
                        leaves[path] = torch.tensor(value).to(leaves[path])
                state = tree.from_paths((leaves | hyperparameters.checksums(leaves)).items())
            states.append(state)
    forms = [{path: x.shape for path, x in tree.by_path(state).items()} for state in states]
    if any(form.keys() == forms[0].keys() and form != forms[0] for form in forms):
        raise InputError(
            f"Can't vary {', '.join(members[0].settings)}: that changes the sizes of tensors, and "
            "members must be built alike. Train each value in a run of its own."
        )
    if any(form != forms[0] for form in forms):
        raise InputError(
            f"Can't vary {', '.join(members[0].settings)} like this: 0 switches a part of the "
            "agent off, and members must be built alike. Train that value in a run of its own."
        )
    return [tree.map_leaves(lambda leaf: leaf.to(device), state) for state in states]


def with_run_values(process: Process, state: Nest, member: Member) -> Nest:
    """A run's state with the member's values of its environment's numbers, and of its memory's."""
    if process.envs:
        state = state | {
            "envs": process.envs.with_values(state["envs"], env_values(member.settings))
        }
    values = {name: x for name, x in member.settings.items() if name in RunSettings.names()}
    if unknown := [name for name in values if name not in state["memory"]]:
        raise InputError(f"Can't vary '{unknown[0]}': this run's memory has no such number.")
    memory = state["memory"]
    varied = {n: torch.tensor(x, device=memory[n].device) for n, x in values.items()}
    return state | {"memory": memory | varied}


def weight_count(agent: Agent, state: Nest) -> int:
    """Of one member."""
    weights = agent.traits.entries(state, "params").values()
    return sum(weight.numel() for weight in weights) // state["counters"]["steps"].numel()


def can_run_apart(state: Nest, backend: str) -> bool:
    """Whether each member will be machine code of its own, which any thread can run."""
    return backend in ("auto", "compiled") and has_native_loops(state["counters"]["steps"].device)


def call_width(agent: Agent, stacked: Nest) -> int:
    """The most members that one vmapped call takes."""
    steps = stacked["counters"]["steps"]
    if steps.device.type != "cpu" or torch.get_num_threads() > 1:
        return len(steps)
    widest = min(_WIDEST, max(1, _WEIGHTS_IN_ONE_CALL // max(1, weight_count(agent, stacked))))
    return math.ceil(len(steps) / math.ceil(len(steps) / widest))


def _agent_values(member: Member) -> dict[str, float]:
    own = (name for name in member.settings if not name.startswith(ENV))
    return {name: member.settings[name] for name in own if name not in RunSettings.names()}


def _read(agent: Agent, source: Source, name: str, value: object) -> float:
    if name.startswith(ENV):
        if not isinstance(source, EnvSource):
            raise InputError(f"Can't vary '{name}': this agent has no environment.")
        return source.hyper_value(name.removeprefix(ENV), value)
    origin = origin_of(agent)
    if name in RunSettings.names():
        schema, known_to_work = RunSettings.schema(), True
    elif origin:
        schema, known_to_work = origin.recipe.schema, origin.recipe.is_shipped
    else:
        return checked(name, value)
    if name not in schema.names:
        raise InputError(
            f"Can't vary the unknown setting '{name}'. {suggestion(name, schema.names)}"
        )
    # Any number of a user's recipe may be tried: `check_one_program` sees whether it can vary.
    is_number = without_none(schema.kind(name)) in (int, float)
    if not (schema.can_vary(name) if known_to_work else is_number):
        raise InputError(
            f"Can't vary '{name}': it is structural, and the members of a population share one "
            "program. Train each value in a run of its own."
        )
    if isinstance(number := schema.read(name, value), Share | None):
        raise InputError(
            f"Can't vary '{name}' to {str(number).lower()}. Train that value in a run of its own."
        )
    return number


def _hyper_entries(agent: Agent, state: Nest, name: str) -> list[tree.Path]:
    """The entries of a composed agent's `hyper` that `name` stands for, whole or by its end."""
    shares = [x for x in agent.traits.schedules if x.share]
    of_the_run = [x.part(part) for x in shares for part in ("steps", "from")]
    paths = [path for path in agent.traits.entries(state, "hyper") if path not in of_the_run]
    found = [path for path in paths if f".{path[-1]}".endswith(f".{name}")]
    if not found:
        known = {word for *_, entry in paths for word in (entry, entry.rpartition(".")[2])}
        raise InputError(
            f"Can't vary '{name}': it is structural, or unknown. Only the numbers in "
            f"state['hyper'] can differ between members. {suggestion(name, known)}"
        )
    return found


def check_one_program(agent: Agent, members: list[Member], process: Process, example: Nest) -> None:
    """Refuse to vary a setting that a user's recipe builds into its code.

    The first member's agent, which `process` runs, is compared with those at each setting's ends.
    """
    origin, first = origin_of(agent), members[0].settings
    if origin is None or origin.recipe.is_shipped:
        return
    ends = [
        (name, end(member.settings[name] for member in members))
        for name in first
        if name in origin.recipe.schema.names
        for end in (min, max)
    ]
    if not (ends := [(name, value) for name, value in ends if value != first[name]]):
        return
    state = process.start(example, random.key(0, example["counters"]["steps"].device))
    program, constants = _traced(agent, process, state)
    for name, value in ends:
        variant = origin.remade(**{name: value})
        other_program, other_constants = _traced(variant, process, state)
        if other_program != program or not tree.equal(constants, other_constants):
            raise InputError(
                f"Can't vary '{name}': {origin.recipe.name} builds it into its code, and the "
                "members of a population share one program. Keep it in the state, as a Stage's "
                "`hyper` or a module's buffer, or train each value in a run of its own."
            )
        if tree.equal(*(each.init(random.key(0)) for each in (agent, variant))):
            raise InputError(f"Can't vary '{name}': {value} gives the same agent as {first[name]}.")


@trial("Tracing the agent, on tensors that have no values")
def _traced(agent: Agent, process: Process, state: Nest) -> tuple[str, object]:
    """All that `agent` does in a run, as a hash and the tensors that it holds."""
    process, learner = copy.copy(process), copy.copy(process.learner)
    process.agent = learner.agent = agent

    def everything(state: Nest) -> list[object]:
        results: list[object] = [learner.learn(state)]
        if isinstance(process, Online):
            for explores in (True, False):
                process.explores = explores
                results.append(process.act(state)._asdict())
        return results

    try:
        graph = trace_nested(everything, state)[0]
    except TraceError as error:
        raise InputError(
            f"Members can only differ in an agent that can be traced. {error}"
        ) from error
    return graph.digest(), graph.constants
