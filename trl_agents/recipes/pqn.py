import functools
from dataclasses import dataclass

import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDictBase
from torchrl.objectives import DQNLoss

import trl_agents as ta

fraction = functools.partial(ta.setting, low=0, high=1, vary=True)


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.Remembering):
    layer_norm: bool = True
    max_grad_norm: float = 10.0
    lr: float = ta.setting(5e-4, "The learning rate.", low=0, vary=True)
    q_lambda: float = fraction(0.65, "The lambda of the returns (0: one-step targets).")
    epochs: int = ta.setting(4, "Passes over each rollout.", low=1, high=10_000)
    minibatches: int = ta.setting(4, "Gradient steps in each pass.", low=1, high=1_000_000)
    epsilon_start: float = fraction(1.0, "The first chance of a random action.")
    epsilon_end: float = fraction(0.05, "The last chance of a random action.")
    epsilon_steps: int = ta.setting(20_000, "How long epsilon takes to fall.", low=1, vary=True)


@ta.recipe(actions=[Discrete], learns_from="rollouts", run={"rollout": 32})
def pqn(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Parallelised Q-learning (Gallici et al., 2025): Q(lambda) with no replay and no target."""
    policy = ta.networks.q_actor(env, s.make_body(env))
    loss = DQNLoss(policy, delay_value=False, action_space=policy.action_space)
    loss.make_value_estimator(gamma=s.gamma)

    def returns(
        state: ta.State, batch: TensorDictBase, key: torch.Tensor
    ) -> tuple[ta.State, TensorDictBase]:
        """The loss regresses on the reward of a last step, so each return is given as one."""
        after, hyper = batch["next"], state["hyper"]
        best = policy(after.copy())["chosen_action_value"]
        targets = ta.returns.lambda_returns(best, after, hyper["gamma"], hyper["returns.q_lambda"])
        ended = torch.ones_like(after["done"])
        after.update({"reward": targets, "terminated": ended, "done": ended})
        return state, batch

    epsilon = ta.schedules.linear(s.epsilon_start, s.epsilon_end, s.epsilon_steps, "step")
    optimizer = s.make_optimizer(s.lr)
    return ta.compose(
        env=env,
        policy=policy,
        loss=loss,
        phases=[
            ta.Stage(returns, hyper={"q_lambda": s.q_lambda}, prepared=True),
            ta.Phase("loss", policy, optimizer, repeat=s.epochs, minibatches=s.minibatches),
        ],
        explore=ta.explore.epsilon_greedy(epsilon),
        normalize=s.normalize,
        on_policy=True,
        weights="fresh",
    )
