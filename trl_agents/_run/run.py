"""`Run`, which training gives back, and `save`, which writes one with the user's edits."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tensordict import TensorDictBase
from torchrl.data import TensorDictReplayBuffer

from trl_agents._agent.agent import Agent, State, check_is_state
from trl_agents._agent.hyperparameters import label, numbers, rate_lengths
from trl_agents._base.errors import InputError
from trl_agents._run.population import Member
from trl_agents._settings.config import Config
from trl_agents._store.best import best_scores, best_state
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._store.folder import RunFolder
from trl_agents._store.metrics import Row, write_metrics
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest


@dataclass(frozen=True, eq=False)
class Run:
    """A finished run.

    Attributes:
        agent: The agent that was trained.
        state: The latest state. A population's has a leading axis, and `state[k]` is member k's.
        best: Like `state`, at each member's best evaluation. None if there was no evaluation.
        replay: Every member's transitions. None for an on-policy agent.
        metrics: The rows of `metrics.csv`, as dicts.
        members: Each member's `seed`, and its values of the varied `settings`.
        diverged: What went wrong, for each member that diverged, by its index.
        steps: Environment steps for each member.
        backend: The one that was used.
        out: The run folder, if there is one.
        config, checkpoint: What `ta.save` writes. Their contents may change between releases.
    """

    agent: Agent = field(repr=False)
    state: State = field(repr=False)
    best: State | None = field(repr=False)
    replay: TensorDictReplayBuffer | None = field(repr=False)
    metrics: list[Row] = field(repr=False)
    members: list[Member]
    diverged: dict[int, str]
    steps: int
    backend: str
    out: Path | None
    config: Config = field(repr=False)
    checkpoint: Checkpoint = field(repr=False)


# Gets a row of metrics for each member, whenever they are logged. Returning True stops the run.
Callback = Callable[[list[Row]], bool | None]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run, after it was saved. `run` is how far it got."""

    def __init__(self, signal: int, run: Run) -> None:
        advice = f" Continue with: trl-agents resume {run.out}" if run.out else ""
        super().__init__(f"Stopped at step {run.steps:,}.{advice}")
        self.signal, self.run = signal, run


def save(what: State | Run, path: str | Path) -> None:
    """Save a state as one file, or a whole run as a folder that `resume` continues."""
    if isinstance(what, Run):
        folder, checkpoint = RunFolder(path), _checkpoint_of(what)
        with folder.locked():
            folder.check_unused()
            before = what.config.provenance
            edited = before.get("edited", {}) | _edited_numbers(what, checkpoint)
            provenance = before | {"edited": edited}
            folder.write_config(dataclasses.replace(what.config, provenance=provenance))
            columns = list(dict.fromkeys(name for row in what.metrics for name in row))
            write_metrics(folder.metrics_file, columns, what.metrics)
            folder.write_checkpoint(checkpoint, keep=0)
    elif isinstance(what, TensorDictBase):
        check_is_state(what)
        Checkpoint({"state": tree.as_nest(what)}, {}).write(Path(path).expanduser())
    else:
        raise InputError(f"save takes a state or a run, then a path, not {type(what).__name__}.")


def _checkpoint_of(run: Run) -> Checkpoint:
    """The replay's rows need no care: `run.replay` and the checkpoint share them."""
    saved = run.checkpoint
    _check_replay(run)
    state, best = saved.tensors["state"], best_state(saved)
    new_state = _stacked(run.state, state, "run.state")
    new_best = best if run.best is None or best is None else _stacked(run.best, best, "run.best")
    if new_state is state and new_best is best:
        return saved
    # The last scores are of the state before the edit, which must not win as the best with them.
    tracker = saved.facts["records"] | {"best_scores": best_scores(saved)}
    return Checkpoint(
        saved.tensors | {"state": new_state, "records": new_best or {}},
        saved.facts | {"records": tracker, "last_scores": None},
    )


def _edited_numbers(run: Run, saved: Checkpoint) -> dict[str, list[object]]:
    """Each member's value of those in which `saved` differs from what the run left."""
    old, new = (numbers(tree.by_path(x.tensors["state"])) for x in (run.checkpoint, saved))
    return {label(path): x.tolist() for path, x in new.items() if not tree.equal(x, old[path])}


def _stacked(given: State, original: Nest, noun: str) -> Nest:
    """`given` in the form of `original`, or that very nest if they are equal."""
    check_is_state(given)
    alone = len(original["counters"]["steps"]) == 1
    old = tree.by_path(original)
    new = {path: x[None] if alone else x for path, x in tree.by_path(given).items()}
    for path in sorted(old.keys() | new.keys()):
        now, was = (list(x[path].shape[alone:]) if path in x else "none" for x in (new, old))
        if now != was:
            raise InputError(
                f"{noun} no longer fits its run: for '{'.'.join(path)}' it has {now}, not {was}. "
                f"To keep it alone, use ta.save({noun}, file)."
            )
    new = {path: x.detach().to(old[path]) for path, x in new.items()} | rate_lengths(old)
    unchanged = all(tree.equal(x, old[path]) for path, x in new.items())
    return original if unchanged else tree.from_paths(new.items())


def _check_replay(run: Run) -> None:
    size = run.checkpoint.facts.get("memory", {}).get("size")
    if run.replay is not None and size is not None and len(run.replay) != size * len(run.members):
        raise InputError(
            f"run.replay has gained or lost rows, and a run's checkpoint holds the {size:,} "
            "that it filled for each member. Keep the two apart, with run.replay.dumps(folder) and "
            "ta.save(run.state, file)."
        )
