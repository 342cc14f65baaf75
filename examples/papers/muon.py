"""PPO with Muon (Jordan et al., 2024): hidden matrices step along their orthogonalised momentum."""

from dataclasses import dataclass

import torch
import tyro

import trl_agents as ta


def orthogonalised(matrix):
    """Five Newton-Schulz steps, which bring each singular value close to 1."""
    x = matrix.mT if (tall := matrix.shape[-2] > matrix.shape[-1]) else matrix
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        square = x @ x.mT
        x = 3.4445 * x + (-4.775 * square + 2.0315 * square @ square) @ x
    return x.mT if tall else x


class Muon:
    """For the trunks' matrices. `rest` steps the biases and the heads, and clips only those."""

    def __init__(self, lr, rest):
        self.rest, self.hyper = rest, rest.hyper | {"muon_lr": lr, "muon_momentum": 0.95}

    def init(self, weights):
        means = {n: torch.zeros_like(w) for n, w in weights.items() if "trunk" in n and w.ndim == 2}
        rest = {name: weight for name, weight in weights.items() if name not in means}
        return {"means": means, "rest": self.rest.init(rest)}

    def update(self, weights, gradients, state, hyper):
        others = {name: g for name, g in gradients.items() if name not in state["means"]}
        weights, rest = self.rest.update(weights, others, state["rest"], hyper)
        momentum, means = hyper["muon_momentum"], {}
        for name, mean in state["means"].items():
            means[name] = gradients[name].lerp(mean, momentum)
            step = orthogonalised(gradients[name].lerp(means[name], momentum))  # Nesterov's
            rows, columns = step.shape
            weights[name] = weights[name] - hyper["muon_lr"] * max(1, rows / columns) ** 0.5 * step
        return weights, {"means": means, "rest": rest}


@dataclass(frozen=True)
class Settings(ta.ppo.Settings):
    muon_lr: float = ta.setting(3e-3, "The hidden matrices' learning rate.", low=0, vary=True)


@ta.recipe(learns_from="rollouts", run={"rollout": 64})
def ppo_muon(env: ta.Spaces, s: Settings) -> ta.Agent:
    actor, critic = s.make_networks(env)
    optimizer = Muon(s.muon_lr, rest=s.make_optimizer(s.lr))
    return ta.compose(
        env=env,
        policy=actor,
        loss=s.make_loss(actor, critic),
        phases=[s.make_epochs(optimizer)],
        normalize=s.normalize,
        normalize_returns=s.normalize_returns,
        weights=ta.networks.orthogonal,
    )


def main(env: str = "pure/Acrobot-v1", steps: int = 50_000, seeds: int = 5, backend: str = "auto"):
    from comparing import report  # here, so that the recipe can be copied alone

    for name, agent in (
        ("PPO with Muon", ppo_muon(env)),
        ("PPO with Adam", ta.ppo(env, preset=False)),
    ):
        report(name, agent, env, steps=steps, seeds=seeds, backend=backend)


if __name__ == "__main__":
    tyro.cli(main)
