"""PPO on rollouts from TorchRL's stock `Collector`."""

import tyro
from torchrl.collectors import Collector
from torchrl.envs import GymEnv

import trl_agents as ta


def main(steps: int = 20_480, rollout: int = 512, backend: str = "auto") -> None:
    env = GymEnv("CartPole-v1")
    agent = ta.ppo(env, preset=False)
    update = ta.jit(agent.update, backend)
    key = ta.random.key(0)
    state = agent.init(key)

    collector = Collector(
        env,
        agent.policy(state),
        frames_per_batch=rollout,
        total_frames=steps,
        auto_register_policy_transforms=True,
    )
    for count, batch in enumerate(collector):
        state, _ = update(state, batch, ta.random.fold_in(key, count))
        collector.update_policy_weights_(agent.policy(state))
    collector.shutdown()
    print(f"Mean return: {ta.evaluate(agent, state, 'CartPole-v1').mean():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
