from trl_agents._agent.agent import Agent
from trl_agents._agent.compose import compose
from trl_agents._agent.phases import Phase
from trl_agents._envs.datasets import SampleForm
from trl_agents._recipes.recipe import optimizer, recipe
from trl_agents._recipes.wgan_modules import generator_and_critic
from trl_agents._settings.agents import WGANSettings
from trl_agents.losses import WGANLoss


@recipe
def wgan(form: SampleForm, s: WGANSettings) -> Agent:
    """A Wasserstein GAN with a gradient penalty. It is made from its data, not an environment."""
    generator, critic = generator_and_critic(form, s)
    return compose(
        policy=generator,
        loss=WGANLoss(generator, critic, penalty=s.penalty, critic_steps=s.critic_steps),
        phases=[
            Phase("loss_critic", critic, optimizer(s, s.critic_lr), minibatches=s.critic_steps),
            Phase("loss_generator", generator, optimizer(s, s.generator_lr)),
        ],
        weights="fresh",
    )
