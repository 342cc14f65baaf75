"""SAC, while several asynchronous workers collect into a memory-mapped replay buffer."""

import functools

import tyro
from torchrl.collectors import MultiAsyncCollector
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv

import trl_agents as ta

ENV = "Pendulum-v1"


def main(steps: int = 10_000, workers: int = 2, frames: int = 200, backend: str = "auto") -> None:
    agent = ta.sac(ENV, preset=False, hidden=(64, 64), lr=2e-3, tau=0.02, gamma=0.98)
    update = ta.jit(agent.update, backend)
    key = ta.random.key(0)
    state = agent.init(key)

    replay = TensorDictReplayBuffer(storage=LazyMemmapStorage(steps), batch_size=128)
    makers = [functools.partial(GymEnv, ENV)] * workers
    collector = MultiAsyncCollector(
        makers, agent.policy(state), frames_per_batch=frames, total_frames=steps
    )
    try:
        for batch in collector:
            replay.extend(batch.select("observation", "action", "next"))
            key, *update_keys = ta.random.split(key, 1 + frames)
            for update_key in update_keys:
                state, _ = update(state, replay.sample(), update_key)
            collector.update_policy_weights_(agent.policy(state))
    finally:
        collector.shutdown()
    print(f"Mean return: {ta.evaluate(agent, state, ENV).mean():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
