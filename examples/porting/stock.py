"""SAC in stock TorchRL. `ported.py` is the same script with a compiled update."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

torch.manual_seed(0)
env = GymEnv("Pendulum-v1")
env.set_seed(0)
layers = {"num_cells": [64, 64], "activation_class": torch.nn.ReLU}
body = torch.nn.Sequential(MLP(3, 2, **layers), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(body, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    spec=env.action_spec,
    distribution_class=TanhNormal,
    distribution_kwargs={"low": -2.0, "high": 2.0},
)
critic = ValueOperator(MLP(4, 1, **layers), ["observation", "action"])
loss = SACLoss(actor, critic, loss_function="l2")
loss.make_value_estimator(gamma=0.98)
updater = SoftUpdate(loss, tau=0.02)
optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)

replay = ReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=128)
collector = Collector(
    env, actor, frames_per_batch=100, total_frames=10_000, auto_register_policy_transforms=False
)
for frames in collector:
    replay.extend(frames)
    for _ in range(len(frames)):
        losses = loss(replay.sample())
        optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimizer.step()
        updater.step()
    collector.update_policy_weights_()

with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
    steps = env.rollout(2_000, actor, break_when_any_done=False)
print(f"Mean return: {steps['next', 'reward'].sum() / 10:.1f}")  # of ten episodes
collector.shutdown()
