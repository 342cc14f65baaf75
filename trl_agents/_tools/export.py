"""A greedy policy as a file that runs without this package."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torchrl.envs.utils import ExplorationType, set_exploration_type

from trl_agents._agent.agent import Agent, State
from trl_agents._base.errors import InputError, require, summary
from trl_agents._bind.torchrl_patches import branch_free
from trl_agents._store.files import replacing
from trl_agents._store.loading import StoredRun, one_member
from trl_agents._torch import locks


def export(agent: Agent, state: State, path: str | Path, wrappers: Sequence[str] = ()) -> None:
    """Write the greedy policy as an .onnx or .pt2 file, with its normalisation and scaling.

    It takes a batch of any size for each entry of the observation, in the order of their keys, and
    gives "action" as Gymnasium takes it, or each part of a Dict or Tuple, again by their keys.
    A team gives one action for each group that learns.
    A recurrent policy also takes its states, zeros at an episode's start, and gives the next ones.

    The file's metadata has the names of the `wrappers` that must go around its environment.
    """
    path = Path(path).expanduser()
    if (kind := path.suffix.lower()) not in (".onnx", ".pt2"):
        raise InputError(f"A policy is exported as an .onnx or .pt2 file, not {path}.")
    if kind == ".onnx":
        require("onnxscript", "export")
    if not isinstance(agent, Agent) or agent.traits.spaces is None:
        raise InputError("export takes an agent that acts in an environment, then its state.")
    if not all(
        x.isfinite().all() for x in agent.traits.entries(agent.unpacked(state), "params").values()
    ):
        raise InputError("This policy has diverged. The best checkpoint may hold a sound one.")
    module = agent.as_plain(state.cpu()).eval()
    inputs = {field.key: torch.ones(2, *field.shape, dtype=field.dtype) for field in module.fields}
    inputs |= {key: torch.stack([blank] * 2) for key, blank in module.states.items()}
    outputs = [*module.outputs, *(("next", *key) for key in module.states)]
    examples, rows = tuple(inputs.values()), tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)
    with (
        locks.compiler(),
        _quiet(),
        branch_free(),
        set_exploration_type(ExplorationType.DETERMINISTIC),
        replacing(path) as partial,
    ):
        try:
            program = torch.export.export(module, examples, dynamic_shapes=(rows,))
            program = program.run_decompositions()
            if kind == ".onnx":
                converted = torch.onnx.export(
                    program,
                    input_names=[".".join(key) for key in inputs],
                    output_names=[".".join(key) for key in outputs],
                    verbose=False,
                )
        except Exception as error:
            cause = summary(error.__cause__ or error)
            raise InputError(f"Can't export this policy: {cause}") from error
        if kind == ".onnx":
            assert converted is not None
            model = converted.model_proto
            model.metadata_props.add(key="wrappers", value=json.dumps(list(wrappers)))
            partial.write_bytes(model.SerializeToString())
        else:
            with partial.open("wb") as file:
                torch.export.save(
                    program, file, extra_files={"wrappers": json.dumps(list(wrappers))}
                )


def export_run(
    folder: Path, path: Path, checkpoint: str, member: int | None, changed_code: bool
) -> list[str]:
    """Gives the wrappers that the run had around its environment."""
    stored = StoredRun.open(folder, changed_code=changed_code)
    wrappers = list(stored.settings.wrappers)
    export(stored.agent, one_member(stored.folder, checkpoint, member), path, wrappers)
    return wrappers


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Torch's exporters remark on their own internals, and on packages that we don't need."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
