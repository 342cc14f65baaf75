from trl_agents._agent.agent import Agent
from trl_agents._envs.teams import Group
from trl_agents._recipes.recipe import recipe
from trl_agents._recipes.team_modules import Actor, CentralCritic, Independent, team_ddpg
from trl_agents._settings.agents import MADDPGSettings


@recipe
def maddpg(group: Group, s: MADDPGSettings) -> Agent:
    """Multi-agent DDPG: each agent's critic sees every agent's observation and action."""
    return team_ddpg(group, s, Actor(group, Independent, s), CentralCritic(group, s))
