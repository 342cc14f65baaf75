"""Members share one program, so what they differ in must be in their states."""

import copy

from trl_agents import random
from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError
from trl_agents._jit import TraceError, trace_nested
from trl_agents._recipe.recipe import origin_of
from trl_agents._run.population import Member
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents._training.assembly import Process
from trl_agents._training.online import Online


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
