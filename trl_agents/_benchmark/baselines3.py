"""Stable-Baselines3, with the networks, batches and update ratio of a shipped agent."""

import numpy as np
from gymnasium.spaces import Dict

from trl_agents._agent.traits import Origin
from trl_agents._benchmark.workloads import Play, Tick, UnsupportedError, Workload
from trl_agents.networks import ACTIVATIONS

_SHARED_AGENTS = ("a2c", "ddpg", "dqn", "ppo", "sac", "td3")
_LACKS = ("normalize", "dueling", "shared", "layer_norm", "network")


def run(workload: Workload, seed: int, tick: Tick) -> Play:
    import stable_baselines3
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    origin, source = workload.agent.traits.origin, workload.source
    if origin is None:
        raise UnsupportedError("it can't run a composed agent")
    recipe, agent_settings = origin.recipe, origin.settings
    if recipe.name not in _SHARED_AGENTS:
        raise UnsupportedError(f"it has no {recipe.name}")
    if extras := [name for name in _LACKS if origin.values.get(name)]:
        raise UnsupportedError(f"it has no '{extras[0]}'")
    if workload.settings.prioritized or isinstance(source.spaces.observation, Dict):
        raise UnsupportedError("it has no priorities, and other networks for Dict observations")
    envs = VecMonitor(DummyVecEnv([source.make] * workload.settings.envs))
    model = getattr(stable_baselines3, recipe.name.upper())(
        "MlpPolicy",
        envs,
        seed=seed,
        device="cpu",
        gamma=agent_settings.gamma,
        policy_kwargs={
            "net_arch": list(agent_settings.hidden),
            "activation_fn": ACTIVATIONS[agent_settings.activation],
        },
        **_options(workload, origin),
    )
    model.learn(_HORIZON, callback=lambda *_: not tick(model.num_timesteps))
    judge = VecMonitor(DummyVecEnv([source.make]))
    judge.seed(0)
    return lambda episodes: [
        float(x) for x in evaluate_policy(model, judge, episodes, return_episode_rewards=True)[0]
    ]


_HORIZON = 10**12


def _options(workload: Workload, origin: Origin) -> dict[str, object]:
    from stable_baselines3.common.noise import NormalActionNoise

    s, name, agent_settings = workload.settings, origin.recipe.name, origin.settings
    if name in ("a2c", "ppo"):
        options: dict[str, object] = {
            "learning_rate": agent_settings.lr,
            "n_steps": s.rollout,
            "gae_lambda": agent_settings.gae_lambda,
            "ent_coef": agent_settings.entropy_coeff,
            "vf_coef": agent_settings.value_coeff,
            "max_grad_norm": agent_settings.max_grad_norm or np.inf,
            "normalize_advantage": agent_settings.normalize_advantage,
        }
        if name == "a2c":
            return options | {"use_rms_prop": agent_settings.optimizer == "rmsprop"}
        batch_size = s.envs * s.rollout // agent_settings.minibatches
        return options | {
            "n_epochs": agent_settings.epochs,
            "batch_size": batch_size,
            "clip_range": agent_settings.clip,
        }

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
            "learning_rate": agent_settings.lr,
            "tau": agent_settings.tau or 1.0,
            "target_update_interval": (1 if agent_settings.tau else agent_settings.target_every)
            * s.update_every
            // s.updates,
            "exploration_fraction": agent_settings.epsilon_steps / _HORIZON,
            "exploration_initial_eps": agent_settings.epsilon_start,
            "exploration_final_eps": agent_settings.epsilon_end,
        }
    options |= {"learning_rate": agent_settings.critic_lr, "tau": agent_settings.tau}
    if name == "sac":
        return options
    zeros = np.zeros(workload.source.spaces.action.shape or ())
    return options | {"action_noise": NormalActionNoise(zeros, zeros + agent_settings.sigma)}
