"""Finds the modules of an agent that carry a state from step to step, and that state's shape."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_agents._agent.recurrent.unrolling import IS_INIT, state_keys
from trl_agents._base.errors import InputError, summary
from trl_agents._envs.spaces import OF_A_STEP, Spaces
from trl_agents._torch import generators
from trl_agents._torch.tree import Path, path_of


def stateful_modules(network: nn.Module, spaces: Spaces) -> list[TensorDictModuleBase]:
    """The innermost modules that write under "next" a key which they read, and nothing gives."""
    if not isinstance(network, TensorDictModuleBase):
        return []
    read = set(map(path_of, network.in_keys)) - {field.key for field in spaces.fields}
    read = {key for key in read if key[0] not in OF_A_STEP}

    def carries(module: nn.Module) -> bool:
        return isinstance(module, TensorDictModuleBase) and not read.isdisjoint(state_keys(module))

    found = [module for module in network.modules() if carries(module)]
    return [x for x in found if not any(carries(part) for part in list(x.modules())[1:])]


def is_recurrent(network: nn.Module, spaces: Spaces) -> bool:
    """Of a loss's network. A model of how a latent state goes on looks much the same, and isn't."""
    found = stateful_modules(network, spaces)
    if not found:
        return False
    read = set(map(path_of, network.in_keys))  # type: ignore[arg-type]
    return (IS_INIT,) in read or only_observes(network, spaces)


def only_observes(network: nn.Module, spaces: Spaces) -> bool:
    """Whether it reads the observation and its own state, and nothing else."""
    own = {key for module in stateful_modules(network, spaces) for key in state_keys(module)}
    read = set(map(path_of, network.in_keys)) - own - {(IS_INIT,)}  # type: ignore[arg-type]
    return bool(read) and read <= {field.key for field in spaces.fields}


def blank_states(
    network: nn.Module, observations: TensorDictBase, spaces: Spaces
) -> dict[Path, Tensor]:
    """Zeros like the states of one environment. `network` is a copy, which may be tried."""
    blanks: dict[Path, Tensor] = {}
    found = stateful_modules(network, spaces)
    for module in found:
        _check_looks_only_back(module)
        if hasattr(module, "make_tensordict_primer"):
            zeros = module.make_tensordict_primer().primers.zero()
            blanks |= {key: zeros[key].cpu() for key in state_keys(module) if key in zeros}
    if unknown := [key for x in found for key in state_keys(x) if key not in blanks]:
        rows = observations.copy().set(IS_INIT, torch.ones(len(observations), 1, dtype=torch.bool))
        rows.update({key: x.expand(len(rows), *x.shape) for key, x in blanks.items()})
        with _explaining(unknown), generators.private(), torch.no_grad():
            outputs = network.eval()(rows)
            blanks |= {key: torch.zeros_like(outputs["next", *key][0]) for key in unknown}
    return blanks


def check_keys_differ(modules: Sequence[TensorDictModuleBase]) -> None:
    keys = [key for module in modules for key in state_keys(module)]
    if shared := [key for key in keys if keys.count(key) > 1]:
        raise InputError(
            f"Two modules keep their state in '{'.'.join(shared[0])}'. Give each a key of its "
            "own, as with in_keys and out_keys, or use one module in both places."
        )


def _check_looks_only_back(module: nn.Module) -> None:
    if any(getattr(part, "bidirectional", False) for part in module.modules()):
        raise InputError(
            "A bidirectional network would learn from steps that it hasn't seen when it acts. "
            "Make it with bidirectional=False."
        )


@contextlib.contextmanager
def _explaining(keys: list[Path]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"Can't find the shape of the state '{'.'.join(keys[0])}' "
            f"({summary(error.__cause__ or error)}). Its module must take None for a first "
            "state, or have a make_tensordict_primer, as TorchRL's GRUModule does."
        ) from error
