"""Builds a model of Stable-Baselines3. As a program it trains one, and imports no more than that.

The program's argument is JSON: a `Model`, with the environment and the steps.
"""

import json
import sys
from collections.abc import Callable
from typing import Any, TypedDict


class Model(TypedDict):
    algorithm: str
    envs: int
    hidden: list[int]
    shared: bool  # whether the policy and the value have one set of hidden layers
    activation: str  # a class in torch.nn
    noise: float | None
    decay: list[float]  # the steps over which the learning rate falls, or 0, and what is left of it
    options: dict[str, Any]


def build(model: Model, make_env: Callable[[], Any]) -> Any:
    import numpy as np
    import stable_baselines3
    import torch
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    torch.set_flush_denormal(True)
    torch.backends.cudnn.allow_tf32 = False  # float32, as ours is
    torch.distributions.Distribution.set_default_validate_args(False)
    envs, options = VecMonitor(DummyVecEnv([make_env] * model["envs"])), dict(model["options"])
    if model["noise"] is not None:
        zeros = np.zeros(envs.action_space.shape)
        options["action_noise"] = NormalActionNoise(zeros, zeros + model["noise"])
    policy = {"net_arch": model["hidden"], "activation_fn": getattr(torch.nn, model["activation"])}
    if model["shared"]:
        policy |= {"net_arch": [], "features_extractor_class": _trunk(**policy)}
    if not options.get("use_rms_prop"):
        policy["optimizer_kwargs"] = {"fused": True}
    rate, (steps, left) = options["learning_rate"], model["decay"]
    if steps:
        built = None  # which already asks for the rate as it is made
        options["learning_rate"] = lambda _: (
            rate * (1 - (1 - left) * min(1, getattr(built, "num_timesteps", 0) / steps))
        )
    built = getattr(stable_baselines3, model["algorithm"])(
        "MlpPolicy", envs, policy_kwargs=policy, **options
    )
    if model["algorithm"] == "SAC":  # its temperature's optimizer takes no options
        built.ent_coef_optimizer = torch.optim.Adam([built.log_ent_coef], rate, fused=True)
    return built


def _trunk(net_arch: Any, activation_fn: Any) -> type:
    """Its policies share only their extractor of features."""
    import torch
    from stable_baselines3.common.torch_layers import FlattenExtractor, create_mlp

    class Trunk(FlattenExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space)
            layers = create_mlp(self.features_dim, 0, net_arch, activation_fn)
            self.flatten: Any = torch.nn.Sequential(self.flatten, *layers)
            self._features_dim = [self.features_dim, *net_arch][-1]

    return Trunk


def _main(given: dict[str, Any]) -> None:
    """Prints its count of updates, in which a rollout is one."""
    import gymnasium
    import torch

    torch.set_num_threads(given["threads"])
    kwargs = {"disable_env_checker": True} | given["env_kwargs"]
    model = build(given["model"], lambda: gymnasium.make(given["env"], **kwargs))
    model.learn(given["steps"])
    print(vars(model)["_n_updates"] // getattr(model, "n_epochs", 1))


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
