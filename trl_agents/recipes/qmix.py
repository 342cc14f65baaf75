import functools
from dataclasses import dataclass

import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.modules import QMixer
from torchrl.objectives import QMixerLoss, SoftUpdate

import trl_agents as ta

fraction = functools.partial(ta.setting, low=0, high=1, vary=True)


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.Grouped, ta.settings.Reinforcement):
    max_grad_norm: float = 10.0
    lr: float = ta.setting(1e-3, "The learning rate.", low=0, vary=True)
    tau: float = fraction(0.005, "The share by which targets move at each update.")
    mixer_size: int = ta.setting(32, "The width of the mixer's hidden layer.", low=1)
    epsilon_start: float = fraction(1.0, "An agent's first chance of a random action.")
    epsilon_end: float = fraction(0.05, "Its last chance of a random action.")
    epsilon_steps: int = ta.setting(10_000, "How long epsilon takes to fall.", low=1, vary=True)


@ta.recipe(for_groups=True, learns_from="replay", run={"batch_size": 128})
def qmix(group: ta.Group, s: Settings) -> ta.Agent:
    """QMIX (Rashid et al., 2018) on `QMixerLoss`: a group's Q rises with each agent's."""
    if not isinstance(space := group.each.action_space, Discrete):
        raise ta.InputError(f"qmix can't act in {space}, only in a Discrete.")
    policy = ta.networks.q_actor(group.each, s.make_trunk(group.each))
    mixer = Mixer((group.state,), s.mixer_size, group.size, "cpu")
    mixing = TensorDictModule(mixer, ["chosen_action_value", "present", "state"], ["group_value"])
    loss = QMixerLoss(policy, mixing, action_space="categorical")
    values = {"local_value": "chosen_action_value", "global_value": "group_value"}
    loss.set_keys(action="action", action_value="action_value", **values)
    loss.make_value_estimator(gamma=s.gamma)
    epsilon = ta.schedules.linear(s.epsilon_start, s.epsilon_end, s.epsilon_steps)
    return ta.compose(
        env=group.direct,
        policy=policy,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        phases=[ta.Stage(as_one, prepared=True), ta.Phase(None, None, s.make_optimizer(s.lr))],
        explore=ta.explore.epsilon_greedy(epsilon),
        normalize=s.normalize,
        weights="fresh",
    )


def as_one(state: TensorDict, batch: TensorDict, key: Tensor) -> tuple[TensorDict, TensorDict]:
    """The group gets its agents' mean reward, and goes on while any of them does."""
    after = batch["next"]
    over = ~(batch["present"].bool().any(-2) & after["present"].bool().any(-2))
    after.update({"reward": after["reward"].mean(-2), "terminated": over, "done": over})
    if "priority_weight" in batch:
        batch["priority_weight"] = batch["priority_weight"].amax(-1)
    return state, batch


class Mixer(QMixer):
    """Absent agents add nothing, and a group that is absent has no value to learn."""

    def forward(self, values: Tensor, present: Tensor, state: Tensor) -> Tensor:
        values = torch.where(present.bool(), values, 0.0).contiguous()
        return super().forward(values, state[..., 0, :].contiguous()) * present.bool().any(-2)
