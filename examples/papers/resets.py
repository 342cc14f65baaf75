"""SAC with periodic resets (Nikishin et al., 2022): the agent starts over, and its replay stays."""

from dataclasses import dataclass

import tyro
from gymnasium.spaces import Box
from torchrl.objectives import SoftUpdate

import trl_agents as ta


def redraw(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


@dataclass(frozen=True)
class Settings(ta.sac.Settings):
    reset_every: int = ta.setting(8_000, "Updates between resets.", low=1)


@ta.recipe(actions=[Box], run={"batch_size": 128})
def sac_resets(env: ta.Spaces, s: Settings) -> ta.Agent:
    actor = ta.networks.squashed_gaussian_actor(env, s.make_trunk(env))
    critic = ta.networks.q_critic(env, s.make_trunk(env, with_action=True))
    loss = ta.losses.sac_loss(
        actor, critic, env.bounds(), gamma=s.gamma, distance=s.loss, alpha=s.alpha
    )

    if not all(weight.requires_grad for weight in actor.parameters()):
        raise ta.InputError("A reset would draw the frozen weights of this network again.")

    def start_over(state, batch, key):
        actor.apply(redraw)
        for _ in range(2):  # `critic` holds the first of the twins, so each takes a turn there
            critic.apply(redraw)
            for name, twins in state["params"].items():
                if name.startswith("qvalue"):
                    twins.copy_(twins.flip(0))
        for name, target in state["targets"].items():
            target.copy_(state["params", name.removeprefix("target_")])
        state["params", "log_alpha"] = state["hyper", "alpha_init"].log()
        state["optimizers"].zero_()
        return state, batch

    return ta.compose(
        env=env,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        phases=[
            ta.Phase("loss_qvalue", critic, s.make_optimizer(s.critic_lr)),
            ta.Phase("loss_alpha", loss.log_alpha, s.make_optimizer(s.alpha_lr)),
            ta.Phase("loss_actor", actor, s.make_optimizer(s.actor_lr)),
            ta.Stage(start_over, every=s.reset_every),
        ],
        normalize=s.normalize,
        weights="fresh",
    )


def main(env: str = "pure/Pendulum-v1", steps: int = 6_900, seeds: int = 5, backend: str = "auto"):
    from comparing import report  # here, so that the recipe can be copied alone

    # Resets are meant for many updates on few steps.
    settings = {"hidden": (64, 64), "gamma": 0.98, "lr": 2e-3, "tau": 0.02}
    for name, recipe in (("SAC with resets", sac_resets), ("SAC", ta.sac)):
        agent = recipe(env, preset=False, **settings)
        report(name, agent, env, steps=steps, seeds=seeds, backend=backend, updates=4)


if __name__ == "__main__":
    tyro.cli(main)
