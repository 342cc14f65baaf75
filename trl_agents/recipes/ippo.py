from dataclasses import dataclass

from torchrl.objectives import IPPOLoss

import trl_agents as ta


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.Grouped, ta.ppo.Settings):  # type: ignore[name-defined]
    pass


@ta.recipe(for_groups=True, learns_from="rollouts", run={"rollout": 64})
def ippo(group: ta.Group, s: Settings) -> ta.Agent:
    """Independent PPO (de Witt et al., 2020) on `IPPOLoss`: each agent sees only itself."""
    sigma = s.first_sigma if group.each.any_continuous else 1.0
    actor = ta.networks.stochastic_actor(group.each, s.make_trunk(group.each), first_sigma=sigma)
    critic = ta.networks.value_critic(group.each, s.make_trunk(group.each))
    return ta.compose(
        env=group.direct,
        policy=actor,
        loss=s.make_loss(actor, critic, IPPOLoss),
        phases=[s.make_epochs(s.make_optimizer(s.lr))],
        normalize=s.normalize,
        normalize_returns=s.normalize_returns,
        weights=ta.networks.orthogonal,
    )
