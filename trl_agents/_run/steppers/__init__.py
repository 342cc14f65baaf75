"""Takes a pure step for a whole population, and writes the results back into its state."""

from trl_agents._envs.hosts.base import HostBatch
from trl_agents._run.steppers.base import Stepper
from trl_agents._run.steppers.host import HostStepper
from trl_agents._run.steppers.user_replay import UserReplayStepper
from trl_agents._torch.tree import Nest
from trl_agents._training.collecting import Collecting
from trl_agents._training.offline import Offline
from trl_agents._training.online import Online
from trl_agents.memory._user_replay import UserReplay

__all__ = ["Stepper", "stepper"]


def stepper(process: Collecting | Offline, state: Nest) -> Stepper:
    if isinstance(process, Collecting) and isinstance(process.envs, HostBatch):
        found: Stepper = HostStepper(process, process.envs, state)
    else:
        found = Stepper(process, state)
    if isinstance(process, Online) and isinstance(process.memory, UserReplay):
        return UserReplayStepper(process, process.memory, found)
    return found
