"""Stock TorchRL losses with the defaults that the papers use, and losses that TorchRL lacks."""

from trl_agents.losses._off_policy import (
    ddpg_loss,
    discrete_sac_loss,
    dqn_loss,
    iql_loss,
    sac_loss,
    target_entropy,
    td3_bc_loss,
    td3_loss,
)
from trl_agents.losses._on_policy import a2c_loss, ppo_loss
from trl_agents.losses._rewriting import RewriteLoss
from trl_agents.losses._teams import TeamDDPGLoss
from trl_agents.losses._wgan import WGANLoss
from trl_agents.losses._xqc import XQCLoss

__all__ = [
    "RewriteLoss",
    "TeamDDPGLoss",
    "WGANLoss",
    "XQCLoss",
    "a2c_loss",
    "ddpg_loss",
    "discrete_sac_loss",
    "dqn_loss",
    "iql_loss",
    "ppo_loss",
    "sac_loss",
    "target_entropy",
    "td3_bc_loss",
    "td3_loss",
]
