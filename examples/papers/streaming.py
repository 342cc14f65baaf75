"""Streaming Q(λ) (after Elsayed et al., 2024): each transition is learned from once, as it happens.
There is no replay, target network, loss or optimizer: only a stage, with eligibility traces.
The paper's sparse initial weights are left out, and rewards have a fixed scale."""

from dataclasses import dataclass

import torch
import tyro
from gymnasium.spaces import Discrete
from torch.func import functional_call, grad_and_value
from torchrl.modules import QValueActor

import trl_agents as ta


def q_lambda(network, hyper: dict[str, float]) -> ta.Stage:
    def init(key):
        return {name: torch.zeros_like(x) for name, x in network.named_parameters()}

    def taken(weights, step):
        values = functional_call(network, weights, step["observation"])
        return values.gather(0, step["action"][None])[0], values.max()

    def learn(state, batch, key):
        gamma, decay, scale, kappa = (state["hyper", f"learn.{name}"] for name in hyper)

        def from_one(carry, step):
            (weights, traces), after = carry, step["next"]
            slopes, (value, greedy) = grad_and_value(taken, has_aux=True)(weights, step)
            best = functional_call(network, weights, after["observation"]).max()
            error = scale * after["reward"][0] + gamma * best * ~after["terminated"][0] - value
            # Watkins's rule: earlier steps get no credit for what follows an exploring action.
            traces = {n: gamma * decay * (value == greedy) * traces[n] + slopes[n] for n in slopes}
            # The step is 1, unless that might overshoot the target.
            size = sum(z.abs().sum() for z in traces.values())
            rate = 1 / (kappa * error.abs().clamp(min=1) * size).clamp(min=1)
            weights = {n: weights[n] + rate * error * z for n, z in traces.items()}
            return (weights, {n: z * ~after["done"][0] for n, z in traces.items()}), error

        if batch.numel() > batch.shape[-1]:  # a trace must not run on into another environment
            batch["next", "done"][..., -1, :] = True
        carry = dict(network.named_parameters()), state["stages", "learn"].to_dict()
        (weights, state["stages", "learn"]), errors = ta.scan(from_one, carry, batch.reshape(-1))
        for name, weight in network.named_parameters():
            weight.copy_(weights[name])
        return state, batch, {"error": errors.abs().mean()}

    return ta.Stage(learn, init=init, hyper=hyper, prepared=True)


@dataclass(frozen=True)
class Settings:
    hidden: tuple[int, ...] = ta.setting((32, 32), "The hidden layers.")
    gamma: float = ta.setting(0.99, "The discount.", low=0, high=1, vary=True)
    decay: float = ta.setting(0.8, "The traces' λ.", low=0, high=1, vary=True)
    scale: float = ta.setting(
        0.03, "Multiplies rewards, to bring values near 1.", above=0, vary=True
    )
    kappa: float = ta.setting(2.0, "The margin against overshooting.", low=0, vary=True)
    epsilon_steps: int = ta.setting(10_000, "Steps in which epsilon falls to 0.01.", low=1)


@ta.recipe(actions=[Discrete], learns_from="rollouts", run={"envs": 1, "rollout": 1})
def stream_q(env: ta.Spaces, s: Settings) -> ta.Agent:
    if env.keys != ["observation"] or env.masked or len(env.observation_space.shape or ()) != 1:
        raise ta.InputError("The network reads one vector, and no action mask.")
    sizes = *env.observation_space.shape, int(env.action_space.n)
    network = ta.networks.mlp(*sizes, s.hidden, layer_norm=True)
    hyper = {"gamma": s.gamma, "decay": s.decay, "scale": s.scale, "kappa": s.kappa}
    return ta.compose(
        env=env,
        policy=QValueActor(network, action_space="categorical"),
        phases=[q_lambda(network, hyper)],
        explore=ta.explore.epsilon_greedy(ta.schedules.linear(1.0, 0.01, s.epsilon_steps)),
        normalize=True,
        on_policy=True,
        weights="fresh",
    )


def main(env: str = "pure/Acrobot-v1", steps: int = 100_000, seeds: int = 5, backend: str = "auto"):
    from comparing import report  # here, so that the recipe can be copied alone

    for name, decay in (("Q(λ)", 0.8), ("Q(0)", 0.0)):
        report(name, stream_q(env, decay=decay), env, steps=steps, seeds=seeds, backend=backend)


if __name__ == "__main__":
    tyro.cli(main)
