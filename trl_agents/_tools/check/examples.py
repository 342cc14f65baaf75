"""The states and real batches that `check` tries an agent on."""

import contextlib
import math

import torch
from tensordict import TensorDict

from trl_agents import random
from trl_agents._agent.agent import Agent, State
from trl_agents._agent.composed import Composed, composed
from trl_agents._agent.teams.team import Team
from trl_agents._base.errors import InputError, RunError
from trl_agents._datasets.source import DataSource
from trl_agents._envs.batch import Batch, EnvError, EnvSource, Seeds
from trl_agents._envs.spaces import in_space
from trl_agents._run.steppers import stepper
from trl_agents._torch import tables, tree
from trl_agents._torch.threads import ThreadPool
from trl_agents._torch.tree import Nest
from trl_agents._training.collecting import Choice, Collecting, with_carry
from trl_agents.memory import Dataset

_ENVS, _ROLLOUT = 2, 16


class CheckError(InputError, AssertionError):
    """An agent failed `check`."""


def learners_with_batches(
    agent: Agent, source: EnvSource | DataSource
) -> dict[str, tuple[Composed, State, TensorDict]]:
    """By the words that tell them apart in a message: a team has one for each group that learns."""
    key = random.key(0)
    if isinstance(source, DataSource):
        rows = Dataset(source, math.lcm(_ENVS * _ROLLOUT, agent.traits.minibatches))
        return {"": (composed(agent, "check"), agent.init(key), rows.sample({}, key, {}))}
    state, batch = _played(agent, source)
    if not isinstance(agent, Team):
        return {"": (composed(agent, "check"), state, batch)}
    return {
        f" in '{name}'": (composed(learner, "check"), state["groups", name], rows)
        for name, (learner, rows) in agent.shares(state, batch, key).items()
    }


class _Keeping(Collecting):
    """Keeps every step in a list, so it runs only eagerly."""

    def __init__(self, agent: Agent, envs: Batch) -> None:
        super().__init__(agent, envs)
        self.steps: list[TensorDict] = []

    def act(self, state: Nest) -> Choice:
        choice, space = super().act(state), self.envs.spaces.action
        taken = (self.envs.spaces.unpacked(row.numpy(), in_space) for row in choice.action)
        if not (self.actions.continuous or all(map(space.contains, taken))):
            raise CheckError(f"The agent's actions {choice.action.tolist()} leave {space}.")
        return choice

    def absorb(self, state: Nest, taken: Nest, outcome: Nest) -> Nest:
        self.steps.append(self.transitions(taken, outcome).clone())
        return state


def _played(agent: Agent, source: EnvSource) -> tuple[State, TensorDict]:
    """A state, and a batch of real transitions, as training would store them."""
    traits, key = agent.traits, random.key(0)
    # Minibatches of whole sequences need as many of those, so the time axis is cut into them.
    count = source.at_once(_ENVS)
    pieces = traits.minibatches // math.gcd(traits.minibatches, count)
    pieces = pieces if traits.experience.on_policy else 1
    with contextlib.closing(source.open(Seeds((0,), count))) as envs:
        keeping = _Keeping(agent, envs)
        first = keeping.start(tree.as_nest(agent.init(key)), key)
        playing = stepper(keeping, tree.map_leaves(tables.stacked, first))
        try:
            playing.start()
            playing.prepare("eager", 1, ThreadPool(1))
            for _ in range(math.lcm(_ROLLOUT, traits.minibatches, 4 * pieces)):
                playing.step()
            playing.check()
        except EnvError as error:
            raise RunError(f"{error}.") from error
    batch = torch.stack(keeping.steps, 1)
    state = TensorDict(tree.first_row(with_carry(playing.state)), [])
    if not (traits.experience.on_policy or traits.in_sequences):
        return state, batch.reshape(-1)
    return state, batch.reshape(len(batch) * pieces, -1)
