from trl_agents._agent.agent import Agent
from trl_agents._envs.teams import Group
from trl_agents._recipes.recipe import recipe
from trl_agents._recipes.team_modules import Actor, Critic, Independent, team_ddpg
from trl_agents._settings.agents import IDDPGSettings


@recipe
def iddpg(group: Group, s: IDDPGSettings) -> Agent:
    """Independent DDPG: each agent has an actor and a critic that see it alone."""
    return team_ddpg(group, s, Actor(group, Independent, s), Critic(group, Independent, s))
