"""The largest sizes and counts that are accepted. docs/settings.md states them.

Each lies well above real use, and is there to catch a slip before it fills the machine.
"""

from collections.abc import Mapping

from trl_agents._base.errors import InputError

MEMBERS = 100_000  # of a population
TRIALS = 100_000  # of a sweep
ROWS = 10_000_000  # of a batch, a rollout or the environments
WIDTH = 1_000_000  # of a layer
LIST = 1_000  # values in one setting, such as layers
NESTING = 100  # of lists and tables in a file or a setting
N_STEP = 10_000
STEPS_IN_A_ROW = 1_000_000  # of an optimizer, with no chance between them to stop or save
EPISODES = 1_000_000  # of an evaluation
PROCESSES = 1_024  # or threads
ENTITIES = 1_000  # of each kind, in a shipped environment
IMAGE_SIDE = 8_192


def check_nesting(name: str, value: object) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        nests = {id(x): x for x in level if isinstance(x, Mapping | list | tuple)}.values()
        level = [
            x for nest in nests for x in (nest.values() if isinstance(nest, Mapping) else nest)
        ]
    if any(isinstance(x, Mapping | list | tuple) for x in level):
        raise too_deep(name)


def too_deep(name: str) -> InputError:
    return InputError(f"{name} is nested too deeply: tables and lists may go {NESTING} deep.")
