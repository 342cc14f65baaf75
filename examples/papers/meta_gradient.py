"""A learning rate tuned by meta-gradient (after Xu et al., 2018): try each update on half of the
environments, and move the rate so that the loss on the other half would be lower afterwards."""

from dataclasses import dataclass, replace

import torch
import tyro

import trl_agents as ta

RATE = ("hyper", "loss.lr")


def held_out_loss(log_rate, plain, state, batch, key):
    """The advantages are those from before the update, so that only the weights differ."""
    if len(batch) < 2:
        raise ta.InputError("A meta-gradient needs two environments or more.")
    tried, held_out = batch.chunk(2)
    after = plain.update(state.clone().set(RATE, log_rate.exp()), tried, key)[0]
    metrics = plain.update(after, held_out, key)[1]
    return metrics["loss_objective"] + metrics["loss_critic"]


@dataclass(frozen=True)
class Settings(ta.a2c.Settings):
    meta_lr: float = ta.setting(0.02, "The step of the rate's logarithm.", low=0, vary=True)


def a2c_with(env, s, *stages):
    actor, critic = s.make_networks(env)
    terms = {"value_coeff": s.value_coeff, "entropy_coeff": s.entropy_coeff}
    advantages = {"gae_lambda": s.gae_lambda, "normalize_advantage": s.normalize_advantage}
    return ta.compose(
        env=env,
        policy=actor,
        loss=ta.losses.a2c_loss(actor, critic, gamma=s.gamma, **terms, **advantages),
        phases=[*stages, ta.Phase(None, None, s.make_optimizer(s.lr))],
        normalize=s.normalize,
        normalize_returns=s.normalize_returns,
        weights=ta.networks.orthogonal,
    )


@ta.recipe(learns_from="rollouts")
def meta_a2c(env: ta.Spaces, s: Settings) -> ta.Agent:
    # The stage gets a normalised batch.
    plain = a2c_with(env, replace(s, normalize=False, normalize_returns=False))

    def tune(state, batch, key):
        log_rate = state[RATE].log()
        slope = torch.func.grad(held_out_loss)(log_rate, plain, state, batch, key)
        # Its size varies with the returns, so each step is measured against the usual one.
        usual = state["stages", "tune"].lerp_(slope.square(), 0.01)
        step = (slope / (usual.sqrt() + 1e-12)).clamp(-3, 3)
        state[RATE] = (log_rate - state["hyper", "tune.meta_lr"] * step).exp()
        return state, batch, {"rate": state[RATE]}

    stage = ta.Stage(
        tune, init=lambda key: torch.zeros(()), hyper={"meta_lr": s.meta_lr}, prepared=True
    )
    return a2c_with(env, s, stage)


def main(
    env: str = "pure/CartPole-v1", steps: int = 100_000, seeds: int = 5, backend: str = "auto"
):
    """Both start from a rate that is far too low."""
    from comparing import report  # here, so that the recipe can be copied alone

    for name, recipe in (("A2C with a tuned rate", meta_a2c), ("A2C", ta.a2c)):
        agent = recipe(env, preset=False, lr=1e-5)
        run = report(name, agent, env, steps=steps, seeds=seeds, backend=backend)
        print("Last rates:", ", ".join(f"{x:.2g}" for x in run.state[RATE].reshape(-1)))


if __name__ == "__main__":
    tyro.cli(main)
