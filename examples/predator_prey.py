"""Three BiCNet predators and a DDPG prey learn against each other (extra `multiagent`)."""

import torch
import tyro

import trl_agents as ta

ENV = "mpe2:simple_tag_v4"


def chase(observation: torch.Tensor) -> torch.Tensor:
    """Each predator pushes straight at the prey. An action is (rest, left, right, down, up)."""
    x, y = torch.nn.functional.normalize(observation[..., 12:14], dim=-1).unbind(-1)
    return torch.stack([0 * x, -x, x, -y, y], -1).clamp(min=0)


def main(
    steps: int = 120_000,
    seed: int = 0,
    scripted_predators: bool = False,
    episodes: int = 100,
    out: str | None = None,
    backend: str = "auto",
) -> None:
    groups = ta.groups(ENV)
    shared = {"hidden": (64, 64), "gamma": 0.95, "tau": 0.01, "noise": "gaussian", "sigma": 0.4}
    shared |= {"noise_steps": steps, "noise_end": 0.3}
    # The prey learns more slowly. Otherwise it escapes before the predators know what a catch is.
    prey = ta.ddpg(groups["agent"], actor_lr=1e-4, **shared)
    predators = chase if scripted_predators else ta.bicnet(groups["adversary"], **shared)
    team = ta.team(ENV, {"adversary": predators, "agent": prey})
    settings = {"envs": 8, "update_every": 8, "warmup": min(5_000, steps - 16), "log_every": 5_000}
    run = ta.train(
        team, ENV, steps=steps, seed=seed, eval_every=0, out=out, backend=backend, **settings
    )

    # A predator gets 10 for each step in which any of them touches the prey.
    for name, hunters, hunted in (
        ("trained predators, trained prey", predators, prey),
        ("trained predators, random prey", predators, "random"),
        ("scripted predators, trained prey", chase, prey),
        ("scripted predators, random prey", chase, "random"),
        ("random predators, random prey", "random", "random"),
    )[2 * scripted_predators :]:
        match = ta.team(ENV, {"adversary": hunters, "agent": hunted})
        returns = ta.evaluate(match, run.state, ENV, episodes)
        print(f"Mean return of a predator ({name}): {returns['adversary'].mean():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
