"""Stable-Baselines3, with the networks, batches and update ratio of a shipped agent."""

from typing import Any

import numpy as np
from gymnasium.spaces import Dict
from torch import nn

from trl_agents._benchmark.workloads import Play, Tick, UnsupportedError, Workload

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


def run(workload: Workload, seed: int, tick: Tick) -> Play:
    import stable_baselines3
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    recipe, source = workload.agent.traits.recipe, workload.source
    if recipe is None:
        raise UnsupportedError("it can't run a composed agent")
    own: Any = recipe.settings
    if extras := [x for x in ("normalize", "dueling", "shared") if getattr(own, x, False)]:
        raise UnsupportedError(f"it has no '{extras[0]}'")
    if workload.settings.prioritized or isinstance(source.spaces.observation, Dict):
        raise UnsupportedError("it has no priorities, and other networks for Dict observations")
    envs = VecMonitor(DummyVecEnv([source.make] * workload.settings.envs))
    model = getattr(stable_baselines3, recipe.name.upper())(
        "MlpPolicy",
        envs,
        seed=seed,
        device="cpu",
        gamma=own.gamma,
        policy_kwargs={"net_arch": list(own.hidden), "activation_fn": _ACTIVATIONS[own.activation]},
        **_options(workload, recipe.name, own),
    )
    model.learn(_HORIZON, callback=lambda *_: not tick(model.num_timesteps))
    judge = VecMonitor(DummyVecEnv([source.make]))
    judge.seed(0)
    return lambda episodes: [
        float(x) for x in evaluate_policy(model, judge, episodes, return_episode_rewards=True)[0]
    ]


_HORIZON = 10**12


def _options(workload: Workload, name: str, own: Any) -> dict[str, Any]:
    from stable_baselines3.common.noise import NormalActionNoise

    s = workload.settings
    if workload.on_policy:
        options = {
            "learning_rate": own.lr,
            "n_steps": s.rollout,
            "gae_lambda": own.gae_lambda,
            "ent_coef": own.entropy_coeff,
            "vf_coef": own.value_coeff,
            "max_grad_norm": own.max_grad_norm or np.inf,
            "normalize_advantage": own.normalize_advantage,
        }
        if name == "a2c":
            return options | {"use_rms_prop": own.optimizer == "rmsprop"}
        batch_size = s.envs * s.rollout // own.minibatches
        return options | {"n_epochs": own.epochs, "batch_size": batch_size, "clip_range": own.clip}

    calls = max(1, s.update_every // s.envs)  # it counts steps of the whole batch
    options = {
        "buffer_size": s.buffer_size,
        "batch_size": s.batch_size,
        "learning_starts": s.warmup,
        "train_freq": calls,
        "gradient_steps": round(s.updates * calls * s.envs / s.update_every),
        "n_steps": s.n_step,
    }
    if name == "dqn":
        return options | {
            "learning_rate": own.lr,
            "tau": own.tau or 1.0,
            "target_update_interval": (1 if own.tau else own.target_every)
            * s.update_every
            // s.updates,
            "exploration_fraction": own.epsilon_steps / _HORIZON,
            "exploration_initial_eps": own.epsilon_start,
            "exploration_final_eps": own.epsilon_end,
        }
    options |= {"learning_rate": own.critic_lr, "tau": own.tau}
    if name == "sac":
        return options
    zeros = np.zeros(workload.source.spaces.action.shape or ())
    return options | {"action_noise": NormalActionNoise(zeros, zeros + own.sigma)}
