"""What a finished episode is worth."""

import statistics

from trl_agents._agent.agent import Agent
from trl_agents._agent.team import Team
from trl_agents._envs.hosts.base import Envs, Finished
from trl_agents._envs.teams import EPISODE_REWARD


class Scorer:
    """Gives an episode's return and then, if there are several `groups`, that of each.

    A group's is the mean over its agents. The first is the mean over the groups that learn.
    """

    def __init__(self, agent: Agent, envs: Envs | None) -> None:
        self.groups: list[str] = []
        if envs and isinstance(agent, Team) and len(agent.traits.groups) > 1:
            self.groups = list(agent.traits.groups)
            self._judged = list(agent.traits.judged) or self.groups
            self._totals = {n: envs.transition["next", n, EPISODE_REWARD] for n in self.groups}

    def __call__(self, episode: Finished) -> list[float]:
        if not self.groups:
            return [episode.score]
        own = {name: float(totals[episode.slot].mean()) for name, totals in self._totals.items()}
        return [statistics.fmean(own[name] for name in self._judged), *own.values()]
