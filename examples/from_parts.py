"""DDPG, composed from TorchRL's own modules, loss and updater."""

import tyro
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import MLP
from torchrl.objectives import DDPGLoss, SoftUpdate

import trl_agents as ta

ENV = "Pendulum-v1"


def main(steps: int = 20_000, backend: str = "auto") -> None:
    actor = TensorDictModule(
        nn.Sequential(ta.networks.mlp(3, 1), nn.Tanh(), ta.networks.Bounds(ENV)),
        in_keys=["observation"],
        out_keys=["action"],
    )
    critic = TensorDictModule(
        MLP(3 + 1, 1, num_cells=[64, 64], activation_class=nn.ReLU),
        in_keys=["observation", "action"],
        out_keys=["state_action_value"],
    )
    loss = DDPGLoss(actor, critic, delay_actor=True)
    agent = ta.compose(
        env=ENV,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=0.01),
        phases=[
            ta.Phase("loss_value", critic, ta.optim.adam(1e-3)),
            ta.Phase("loss_actor", actor, ta.optim.adam(1e-3)),
        ],
        explore=ta.explore.ou(sigma=0.2),
        weights="fresh",
    )
    print("Checks passed:", *ta.check(agent, ENV))
    run = ta.train(agent, ENV, steps=steps, backend=backend)
    print(f"Mean return: {ta.evaluate(agent, run.state, ENV).mean():.1f}")


if __name__ == "__main__":
    tyro.cli(main)
