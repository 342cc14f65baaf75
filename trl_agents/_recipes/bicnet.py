from trl_agents._agent.agent import Agent
from trl_agents._envs.teams import Group
from trl_agents._recipes.recipe import recipe
from trl_agents._recipes.team_modules import Actor, Bidirectional, Critic, team_ddpg
from trl_agents._settings.agents import BiCNetSettings


@recipe
def bicnet(group: Group, s: BiCNetSettings) -> Agent:
    """A bidirectionally coordinated network: actor and critic run an LSTM across the agents."""
    return team_ddpg(group, s, Actor(group, Bidirectional, s), Critic(group, Bidirectional, s))
