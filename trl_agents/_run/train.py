"""`train`: from its arguments to a run."""

import dataclasses
from pathlib import Path

from torchrl.data import TensorDictReplayBuffer

from trl_agents._agent.agent import Agent, State
from trl_agents._base.errors import InputError
from trl_agents._base.versions import naming_untested_torch
from trl_agents._datasets.source import DataLike
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.source import EnvLike
from trl_agents._run.engine import Revise
from trl_agents._run.launch import Given, Launch
from trl_agents._run.loggers import Logger
from trl_agents._run.run import Callback, Run
from trl_agents._run.warm_start import WarmStart
from trl_agents._settings.fields import by_proper_name
from trl_agents._settings.run import CHECKPOINTS, RunSettings, refuse_idle
from trl_agents._store.folder import RunFolder
from trl_agents._training import assembly, stored_data
from trl_agents._training.stored_data import Stored
from trl_agents.memory import Memory, _user_replay


@naming_untested_torch()
def train(
    agent: Agent,
    env: EnvLike | DataLike,
    *,
    out: str | Path | None = None,
    name: str | None = None,
    callback: Callback | None = None,
    logger: Logger | None = None,
    progress: bool = True,
    memory: Memory | None = None,
    data: Stored | None = None,
    replay: TensorDictReplayBuffer | None = None,
    state: State | None = None,
    weights_only: bool = False,
    revise: Revise | None = None,
    **settings: object,
) -> Run:
    """Train `agent`, or a population of it.

    Args:
        env: An id, a `ta.Env`, a `gymnasium.Env`, a vector environment, a TorchRL `EnvBase`, a
            PettingZoo parallel environment, or a factory. For an agent that was made without one,
            its data.
        out: A folder for the configuration, metrics and checkpoints. Without one, nothing is
            written, and nothing is evaluated unless `eval_every` is given.
        name: What plots and comparisons call the agent. Runs with one name and equal settings are
            seeds of one experiment, even if their agent was composed in code.
        callback: Gets a row of metrics for each member whenever they are logged. Returning True
            ends the run there.
        logger: A TorchRL `Logger`, which gets the settings and each metric. It is left open.
        progress: Show a bar in a terminal or a notebook, and otherwise a line every half minute.
        memory: Takes the place of the replay or rollout that the settings describe.
        data: Transitions to learn from, offline unless `online` is set: a TensorDict, a TorchRL
            replay buffer, the path or id of a local Minari data set, or a list of those.
        replay: Your own buffer, which the run fills and samples. That leaves the compiled step.
        state: Start from this state: one member's for all, or a population's for one each. The
            agent's numbers hold, but for those that were edited in the state.
        weights_only: Take only its weights and statistics, with new optimizers and counters.
        revise: `revise(state, scores, key)` gives the population's state after each evaluation.
        settings: By the names of the flags: `steps`, `seed`, `seeds`, `vary`, `envs`,
            `batch_size`, `warmup`, `backend`, and so on.

    Raises:
        KeyboardInterrupt: After saving, on Ctrl-C or SIGTERM. Its `run` is the run so far.

    Example:
        >>> run = ta.train(ta.dqn("CartPole-v1"), "CartPole-v1", steps=100, warmup=50, seeds=2)
        >>> run.state.shape
        torch.Size([2])
    """
    settings |= stored_data.as_settings(data)
    chosen = assembly.run_settings(agent, settings, memory, **({} if out else {"eval_every": 0}))
    named = by_proper_name(settings, RunSettings.names())
    if out is None:
        refuse_idle(named, CHECKPOINTS, "nothing is written without `out`")
    if replay is not None:
        _user_replay.check_settings(replay, chosen, named)
    source = assembly.open_source(agent.traits.experience, env, chosen)
    count = source.num_envs if isinstance(source, EnvSource) else None
    if count not in (None, chosen.envs) and "envs" in settings:
        raise InputError(f"envs is {chosen.envs}, but the vector environment has {count}.")
    stored_data.check_one_scale(source, chosen)
    if weights_only and state is None:
        raise InputError("weights_only needs a `state` to take them from.")
    envs = count or chosen.envs
    agent = assembly.with_preset_fitted(agent, dataclasses.replace(chosen, envs=envs))
    start = None if state is None else WarmStart(state, weights_only)
    given = Given(memory, data, replay, revise)
    launch = Launch(agent, source, chosen, callback, logger, progress, given, start)
    launch.must_evaluate = "eval_every" in named or "eval_episodes" in named
    if name is not None:
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise InputError(f"name must be a line of text, not {name!r}.")
        launch.provenance = {"name": name.strip()}
    if out is None:
        return launch.run(None)
    folder = RunFolder(out)
    with folder.locked():
        folder.check_unused()
        return launch.run(folder)
