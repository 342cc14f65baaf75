"""A loop of your own: Gymnasium, a TorchRL replay buffer, and the pure `act` and `update`."""

import gymnasium as gym
import torch
import tyro
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import trl_agents as ta


def main(steps: int = 30_000, warmup: int = 500, backend: str = "auto") -> None:
    env = gym.make("CartPole-v1")
    schedules = {"epsilon_steps": steps // 5, "lr_decay_updates": steps - warmup}
    agent = ta.dqn(env, preset=False, lr=2e-3, target_every=100, **schedules)
    act, update = ta.jit(agent.act, backend), ta.jit(agent.update, backend)
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(steps), batch_size=64)

    key, init_key = ta.random.split(ta.random.key(0))
    state = agent.init(init_key)
    observation, _ = env.reset(seed=0)
    for count in range(steps):
        key, act_key, update_key = ta.random.split(key, 3)
        state, step = act(state, TensorDict(observation=torch.tensor(observation)), act_key)
        observation, reward, terminated, truncated, _ = env.step(step["action"].item())
        step["next"] = {
            "observation": torch.tensor(observation),
            "reward": torch.tensor([float(reward)]),
            "terminated": torch.tensor([terminated]),
            "done": torch.tensor([terminated or truncated]),
        }
        replay.add(step)
        if terminated or truncated:
            observation, _ = env.reset()
        if count >= warmup:
            state, _ = update(state, replay.sample(), update_key)
    print(f"Mean return: {ta.evaluate(agent, state, env).mean():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
