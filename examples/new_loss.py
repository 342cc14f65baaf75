"""A `LossModule` written from scratch: soft Q-learning, whose target takes a soft maximum."""

import torch
import tyro
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictParams
from torchrl.modules import QValueActor
from torchrl.objectives import LossModule, SoftUpdate

import trl_agents as ta

ENV = "CartPole-v1"


class SoftQLoss(LossModule):
    q: TensorDictModule
    q_params: TensorDictParams
    target_q_params: TensorDictParams

    def __init__(self, q: TensorDictModule, gamma: float, temperature: float) -> None:
        super().__init__()
        self.convert_to_functional(q, "q", create_target_params=True)
        # As buffers they become part of the state, so that members can differ in them.
        self.register_buffer("gamma", torch.tensor(gamma))
        self.register_buffer("temperature", torch.tensor(temperature))

    def forward(self, batch: TensorDictBase) -> TensorDict:
        after = batch["next"]
        with self.target_q_params.to_module(self.q, preserve_module_state=False):
            next_values = self.q(after.select("observation"))["action_value"]
        soft_maximum = self.temperature * (next_values / self.temperature).logsumexp(-1, True)
        discount = self.gamma ** batch.get("steps_to_next_obs", 1)  # which n_step adds
        target = after["reward"] + discount * soft_maximum * ~after["terminated"]
        with self.q_params.to_module(self.q, preserve_module_state=False):
            values = self.q(batch.select("observation"))["action_value"]
        taken = values.gather(-1, batch["action"].unsqueeze(-1))
        return TensorDict(loss=(taken - target).square().mean())


def main(steps: int = 30_000, backend: str = "auto") -> None:
    q = QValueActor(ta.networks.mlp(4, 2), action_space="categorical")
    loss = SoftQLoss(q, gamma=0.99, temperature=0.1)
    agent = ta.compose(
        env=ENV,
        policy=q,
        loss=loss,
        updater=SoftUpdate(loss, tau=0.01),
        optimizer=ta.optim.adam(1e-3),
        explore=ta.explore.epsilon_greedy(),
        weights="fresh",
    )
    run = ta.train(agent, ENV, steps=steps, vary={"temperature": [0.01, 1.0]}, backend=backend)
    for member, returns in zip(run.members, ta.evaluate(agent, run.state, ENV), strict=True):
        print(f"Mean return with {member.settings}: {returns.mean():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
