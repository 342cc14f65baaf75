"""From what the user gave to the pure functions of a run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from trl_agents._agent.agent import Agent, check_is_agent
from trl_agents._base.errors import InputError, notify
from trl_agents._datasets.source import DataSource, SampleForm
from trl_agents._envs.batch import EnvSource, Seeds
from trl_agents._envs.source import EnvLike, observe_state, reporting, source_as_set
from trl_agents._envs.spaces import Spaces
from trl_agents._recipe.recipe import origin_of
from trl_agents._settings.experience import Experience
from trl_agents._settings.fields import by_proper_name, canonical
from trl_agents._settings.run import Precision, RunSettings, refuse_idle
from trl_agents._torch.precision import has_bfloat16_instructions
from trl_agents._torch.tree import Nest
from trl_agents._training.collecting import check_fit
from trl_agents._training.offline import Offline
from trl_agents._training.online import Online
from trl_agents.memory import Dataset, Memory, Replay, _choosing

Source = EnvSource | DataSource
Process = Online | Offline

_SEQUENCES = {"sequence_length": 16, "burn_in": 4}  # a recurrent agent's defaults


def run_settings(
    agent: Agent, given: Mapping[str, object], memory: Memory | None, **defaults: object
) -> RunSettings:
    check_is_agent(agent)
    traits, names = agent.traits, [canonical(name) for name in given]
    if misplaced := [n for n in names if traits.origin and n in traits.origin.recipe.schema.names]:
        raise InputError(f"'{misplaced[0]}' is a setting of the agent: pass it where that is made.")
    if traits.in_sequences and not traits.experience.on_policy:
        defaults = {n: x for n, x in _SEQUENCES.items() if n not in traits.run_defaults} | defaults
    defaults = {**traits.run_defaults, **defaults}
    given = by_proper_name(given, RunSettings.names())
    settings = RunSettings.for_agent(traits.experience, defaults, given)
    single_steps = not (traits.experience.on_policy or settings.sequence_length or settings.data)
    if traits.in_sequences and single_steps and memory is None:
        raise InputError(
            "A recurrent agent learns from sequences, and sequence_length is 0. Give one, such as "
            "16 with a burn_in of 4."
        )
    if memory is not None:
        if not isinstance(memory, Memory):
            raise InputError(f"memory must be a ta.memory.Memory, not {type(memory).__name__}.")
        if settings.data and not (settings.online and type(memory) is Replay):
            raise InputError("data takes the place of a memory, or goes online into a Replay.")
        refuse_idle(given, _choosing.SETTINGS, "the memory that was given decides")
    return settings


def open_source(experience: Experience, env: Any, settings: RunSettings) -> Source:
    if not experience.needs_env:
        return DataSource(env, settings.env_kwargs)
    return reporting(source_as_set(env, settings), settings.info, settings.step_info)


def fitted(agent: Agent, source: Source, settings: RunSettings) -> RunSettings:
    """Check that the agent fits. A vector environment brings its own number of environments."""
    if isinstance(source, DataSource):
        return settings
    check_fit(agent, source)
    observe_state(source, agent.traits.global_state)
    envs = 1 if settings.offline else source.num_envs or settings.envs
    return dataclasses.replace(settings, envs=envs)


def assemble(
    agent: Agent,
    source: Source,
    settings: RunSettings,
    memory: Memory | None,
    seeds: tuple[int, ...],
    example: Nest,
    data: DataSource | None = None,
) -> Process:
    """For members with these `seeds`, whose states are like `example`. Close its `envs` after."""
    agent = _in_precision(agent, settings.precision, example["counters"]["steps"].device)
    source = data if data and settings.offline else source
    if isinstance(source, DataSource):
        # Every minibatch of a phase gets `batch_size` fresh rows.
        rows = settings.batch_size * agent.traits.minibatches
        return Offline(agent, memory or Dataset(source, rows), example)
    memory = memory or _choosing.memory_for(agent.traits.experience, source.spaces, settings)
    if settings.step_info and isinstance(memory, Replay) and memory.n_step > 1:
        raise InputError("n_step adds up only rewards, so it can't go with step_info. Set it to 1.")
    envs = source.open(Seeds(seeds, settings.envs), workers=settings.workers)
    try:
        stored = data.rows if data else None
        return Online(agent, envs, memory, settings.clip_rewards, example, len(seeds), stored)
    except BaseException:
        envs.close()
        raise


def _in_precision(agent: Agent, precision: Precision, device: torch.device) -> Agent:
    if precision == "float32":
        return agent
    if not has_bfloat16_instructions(device):
        notify(
            f"This {'processor' if device.type == 'cpu' else 'device'} has no bfloat16 "
            "instructions, so precision bfloat16 will be slow. float32 is faster here."
        )
    return agent.in_bfloat16()


def subject_of(source: Source) -> Spaces | SampleForm:
    return source.form if isinstance(source, DataSource) else source.spaces


def with_preset_fitted(agent: Agent, settings: RunSettings) -> Agent:
    """The agent with as many minibatches as its preset and this run's rollout allow."""
    origin = origin_of(agent)
    if origin is None or not origin.unfitted:
        return agent
    values = origin.recipe.values(
        origin.values | origin.unfitted, settings, agent.traits.experience
    )
    changes = {name: values[name] for name in origin.unfitted}
    return agent if changes.items() <= origin.values.items() else origin.remade(**changes)


def source_for(agent: Agent, env: EnvLike, **given: object) -> EnvSource:
    """`env` as a run of `agent` would make it, with what its recipe or preset gives."""
    check_is_agent(agent)
    given = {name: value for name, value in given.items() if value is not None}
    return source_as_set(env, RunSettings.of({**agent.traits.run_defaults, **given}))
