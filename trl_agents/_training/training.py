"""`training`: a whole run as a pure `init` and `step`."""

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.envs import EnvBase

from trl_agents import random
from trl_agents._agent.agent import Agent, State
from trl_agents._base.errors import InputError
from trl_agents._datasets.source import DataLike
from trl_agents._envs.hosts.source import HostSource
from trl_agents._envs.pure.batch import PureSource, play_randomly
from trl_agents._envs.pure.env import Env
from trl_agents._envs.shipped import SHIPPED
from trl_agents._envs.source import EnvLike, reporting
from trl_agents._jit import jit, scan
from trl_agents._settings.fields import canonical
from trl_agents._settings.ids import PURE
from trl_agents._torch import tables, tree
from trl_agents._torch.tree import Nest
from trl_agents._training import assembly, stored_data
from trl_agents._training.footprint import check_footprint
from trl_agents._training.lengths import Length, check_rates_last, fit_schedules
from trl_agents._training.stored_data import Stored
from trl_agents._training.updates import SUMS
from trl_agents.memory import Memory, _choosing
from trl_agents.random import Key

_SHAPE_A_STEP = (
    "steps",
    "envs",
    "env_kwargs",
    "clip_rewards",
    "info",
    "step_info",
    "online",
    "precision",
    *_choosing.SETTINGS,
)
_TRIAL_STEPS = 200


class Training:
    """Pure functions over the state of a whole run. Made by `training`.

    The state is a TensorDict of tensors only. It has the "agent"'s state, the "envs", the "carry"
    that the agent keeps for each of them, the "memory", the "tally" of metrics, the random "keys",
    and the count of "steps". `ta.jit`, `ta.scan` and `torch.vmap` apply to `step`.

    Attributes:
        memory: The functions for the state's "memory".
    """

    def __init__(self, process: assembly.Process, length: Length | None) -> None:
        self._length = length
        self.memory, self._process = process.memory, process
        self._mappable_step = jit(self._step, "eager")

    def init(self, key: Key) -> State:
        """The state from which `ta.train` starts, for the key of its seed. It can be vmapped."""
        agent = self._process.agent
        state = self._process.start(tree.as_nest(agent.init(key)), key)
        if self._length:
            fit_schedules(agent.traits, state["agent"], self._length, anew=True)
        return TensorDict(tree.as_nest(tree.map_leaves(tables.dense, state)), [])

    def step(self, state: State) -> tuple[State, TensorDict]:
        """Collect a rollout, or one step of each environment for replay, then update if it is due.

        The metrics are this step's: how many "episodes" ended, their mean "return" and "length",
        how many "updates" there were, and the means of the loss's outputs. A mean of nothing is
        NaN. "env_fault" says whether an environment has ever given NaN, or left its space.
        """
        if not isinstance(state, TensorDict) or "tally" not in state:
            raise InputError(
                "Expected a state from training.init. The agent's is only a part of it."
            )
        if state["steps"].ndim:
            raise InputError("This state is a population. Use torch.vmap(training.step).")
        return self._mappable_step(state)

    def _step(self, whole: State) -> tuple[State, TensorDict]:
        process, before = self._process, tree.as_nest(whole)
        sums = {n: torch.zeros_like(x) for n, x in before["tally"].items() if n in SUMS}
        state = before | {"tally": before["tally"] | sums}
        if (period := self.memory.period) == 1:
            state = process.advance(state)
        else:
            state, _ = scan(lambda x, _: (process.advance(x), None), state, length=period)
        return TensorDict(tree.as_nest(state), []), TensorDict(self._metrics(before, state), [])

    def _metrics(self, before: Nest, after: Nest) -> dict[str, Tensor]:
        process, tally = self._process, after["tally"]
        updates = after["agent"]["counters"]["updates"] - before["agent"]["counters"]["updates"]
        metrics = {"updates": updates}
        if process.envs is not None:
            episodes, sums = tally["ended"][0], tally["ended"][1:]
            metrics |= {"episodes": episodes.long(), "env_fault": after["envs"]["faults"].any()}
            metrics |= zip(process.episode_columns, (sums / episodes).float(), strict=True)
        counts = updates - tally["skipped"]
        means = (tally["totals"] / counts.to(tally["totals"].device)).float().to(counts.device)
        for name, mean in zip(process.learner.names, means, strict=True):
            metrics[f"{name}_mean" if name in metrics else name] = mean
        return metrics


def training(
    agent: Agent,
    env: EnvLike | DataLike,
    *,
    memory: Memory | None = None,
    data: Stored | None = None,
    **settings: object,
) -> Training:
    """The run that `ta.train` would make, as pure functions.

    Args:
        env: A `ta.Env` or its id, or a stateless TorchRL environment. For an agent that was made
            without one, its data.
        memory: Takes the place of the one that the settings describe.
        data: Transitions to learn from. Unless `online` is set, `env` only gives the spaces.
        settings: Those of `ta.train` that shape a step, such as `envs`, `rollout` and `warmup`.
            `steps` is the length of which schedules take their shares. Without it, such a learning
            rate stays at its first value.

    Example:
        >>> run = ta.training(ta.a2c("pure/CartPole-v1"), "pure/CartPole-v1", envs=2, rollout=4)
        >>> state, metrics = run.step(run.init(ta.random.key(0)))
        >>> int(state["steps"]), int(metrics["updates"])
        (8, 1)
    """
    named = stored_data.as_settings(data)
    chosen = assembly.run_settings(agent, settings | named, memory, eval_every=0)
    if others := [name for name in settings if canonical(name) not in _SHAPE_A_STEP]:
        raise InputError(
            f"'{others[0]}' is a setting of ta.train, and doesn't shape a step. ta.training takes: "
            f"{', '.join(_SHAPE_A_STEP)}."
        )
    source = assembly.open_source(agent.traits.experience, env, chosen)
    if isinstance(source, HostSource) and not chosen.offline:
        source = reporting(_made_pure(source), chosen.info, chosen.step_info)
    chosen = assembly.fitted(agent, source, chosen)
    agent = assembly.with_preset_fitted(agent, chosen)
    if isinstance(source, PureSource):
        play_randomly(source, _TRIAL_STEPS)  # later, nothing can raise
    example = tree.as_nest(agent.init(random.key(0)))
    check_footprint(agent, source, chosen, memory, 1, example)
    rows = stored_data.loaded(data, agent, chosen)
    process = assembly.assemble(agent, source, chosen, memory, (0,), example, rows)
    if "steps" not in map(canonical, settings):
        return Training(process, None)
    length = Length.of(process, chosen.steps, process.start(example, random.key(0)))
    check_rates_last(agent.traits, example, length)
    return Training(process, length)


def _made_pure(source: HostSource) -> PureSource:
    if isinstance(env := source.unadapted(), EnvBase):
        return PureSource(Env.from_torchrl(env))
    twin = f"{PURE}{str(source.id).rpartition(':')[2]}"
    advice = f"'{twin}'" if twin in SHIPPED else "a ta.Env"
    raise InputError(
        f"This environment lives in Python, so its step can't be part of a pure function. Use "
        f"{advice}, or train on this one with ta.train."
    )
