"""Refuses a change, during a run, to something of the user's that the run has its own copy of."""

from torch import Tensor

from trl_agents._agent.agent import WRITTEN_BACK, Agent
from trl_agents._base.errors import InputError
from trl_agents._envs.pure_batch import PureSource
from trl_agents._training.assembly import Source
from trl_agents._transforms import tree
from trl_agents._transforms.locks import LOCK


class ReadOnce:
    def __init__(self, agent: Agent, source: Source) -> None:
        self._agent, self._source = agent, source
        self._before = self._copies()

    def check(self) -> None:
        with LOCK:  # another thread may have bound the modules
            now, before = self._values(), self._before
            changed = [name for name, x in now.items() if not _same(x, before.get(name))]
        if any(name.endswith(WRITTEN_BACK) for name in changed):  # the copy went the other way
            self._before = self._copies()
        elif changed:
            raise InputError(
                f"'{changed[0]}' was changed during the run, which only reads it at its start. "
                "Change an agent's weights and numbers in its state, with a ta.Stage or `revise`. "
                "For another time limit, go on in a new run, with `state=`."
            )

    def _values(self) -> dict[str, object]:
        found, source = self._agent.read_once(), self._source
        if isinstance(source, PureSource):
            found["env.max_episode_steps"] = source.env.max_episode_steps
        return found

    def _copies(self) -> dict[str, object]:
        with LOCK:
            found = self._values().items()
            return {name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in found}


def _same(now: object, before: object) -> bool:
    if isinstance(now, Tensor) and isinstance(before, Tensor):
        return now.equal(before) or (now.shape == before.shape and tree.equal(now, before))
    return bool(now == before)
