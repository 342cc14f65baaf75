from trl_agents._agents.recipe import recipe
from trl_agents._agents.team_modules import Independent, team_ddpg
from trl_agents._compose.agent import Agent
from trl_agents._envs.teams import Group
from trl_agents._settings.agents import IDDPGSettings


@recipe
def iddpg(group: Group, s: IDDPGSettings) -> Agent:
    """Independent DDPG: each agent has an actor and a critic that see it alone."""
    return team_ddpg(group, s, actor_body=Independent, critic_body=Independent)
