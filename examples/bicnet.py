"""BiCNet on cooperative navigation, beside a team that acts at random (extra `multiagent`)."""

import tyro

import trl_agents as ta

ENV = "mpe2:simple_spread_v4"


def main(steps: int = 60_000, episodes: int = 100, backend: str = "auto") -> None:
    agent = ta.bicnet(ENV, preset=False, tau=0.01, noise_steps=steps)
    run = ta.train(agent, ENV, steps=steps, envs=8, update_every=8, backend=backend)
    print({name: run.metrics[-1][name] for name in ("loss_actor", "loss_value", "action_spread")})
    for name, team in (("BiCNet", agent), ("random", ta.team(ENV, {"agent": "random"}))):
        print(f"Mean return, {name}: {ta.evaluate(team, run.state, ENV, episodes).mean():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
