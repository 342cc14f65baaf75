"""Stable-Baselines3, with the networks, batches and update ratio of a shipped agent."""

import json
import math

from gymnasium.spaces import Discrete

from trl_agents._recipe.recipe import Origin, origin_of
from trl_agents._settings.shares import gradient_steps
from trl_agents._tools.benchmark import baselines3_process
from trl_agents._tools.benchmark.baselines3_process import Model
from trl_agents._tools.benchmark.workloads import Tick, UnsupportedError, Workload
from trl_agents.networks import ACTIVATIONS

_SHARED_AGENTS = ("a2c", "ddpg", "dqn", "ppo", "sac", "td3")
_ENDLESS = 10**12
_PLAIN = {"double": False, "noise": "gaussian", "noise_steps": 0, "weight_decay": 0}


def run(workload: Workload, seed: int, tick: Tick) -> None:
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    def play(episodes: int) -> list[float]:
        judge = VecMonitor(DummyVecEnv([workload.host.make]))
        judge.seed(seed)
        returns = evaluate_policy(model, judge, episodes, return_episode_rewards=True)[0]
        return list(map(float, returns))

    model = baselines3_process.build(model_for(workload, seed, _ENDLESS), workload.host.make)
    late = workload.settings.envs if workload.marks else 0  # it learns from a step after its call
    model.learn(_ENDLESS, callback=lambda *_: not tick(model.num_timesteps - late, play))


def lacks(workload: Workload) -> list[str]:
    """The agent's settings that it goes without, though it does about the same work."""
    origin = origin_of(workload.agent)
    return [name for name, x in _PLAIN.items() if origin and origin.values.get(name, x) != x]


def command(workload: Workload) -> list[str]:
    """Arguments for Python that train the workload's steps, and print the count of updates."""
    s = workload.settings
    given = {"model": model_for(workload, s.seed, s.steps), "env": workload.registered_id()}
    extra = {"env_kwargs": s.env_kwargs, "steps": s.steps, "threads": s.threads}
    return ["-m", baselines3_process.__name__, json.dumps(given | extra)]


def model_for(workload: Workload, seed: int, steps: int) -> Model:
    origin, s = workload.plain_origin(_SHARED_AGENTS), workload.settings
    if origin.recipe.name == "sac" and isinstance(workload.source.spaces.action, Discrete):
        raise UnsupportedError("its SAC has no Discrete actions")
    counts = gradient_steps(origin.values | workload.train_settings())
    decay = s.steps * origin.settings.lr_decay_updates / counts
    common = {"seed": seed, "device": s.device, "gamma": origin.settings.gamma}
    own = _on_policy(workload, origin) if workload.on_policy else _replay(workload, origin, steps)
    return {
        "algorithm": origin.recipe.name.upper(),
        "envs": s.envs,
        "hidden": list(origin.settings.hidden),
        "shared": getattr(origin.settings, "shared", False),
        "activation": ACTIVATIONS[origin.settings.activation].__name__,
        "noise": getattr(origin.settings, "sigma", None),
        "options": common | own,
        "decay": [decay, origin.settings.lr_end_fraction],
    }


def _on_policy(workload: Workload, origin: Origin) -> dict[str, object]:
    s, agent_settings = workload.settings, origin.settings
    options: dict[str, object] = {
        "learning_rate": agent_settings.lr,
        "n_steps": s.rollout,
        "gae_lambda": agent_settings.gae_lambda,
        "ent_coef": agent_settings.entropy_coeff,
        "vf_coef": agent_settings.value_coeff,
        "max_grad_norm": agent_settings.max_grad_norm or math.inf,
        "normalize_advantage": agent_settings.normalize_advantage,
    }
    if origin.recipe.name == "a2c":
        return options | {"use_rms_prop": agent_settings.optimizer == "rmsprop"}
    return options | {
        "n_epochs": agent_settings.epochs,
        "batch_size": s.envs * s.rollout // agent_settings.minibatches,
        "clip_range": agent_settings.clip,
    }


def _replay(workload: Workload, origin: Origin, steps: int) -> dict[str, object]:
    s, name, agent_settings = workload.settings, origin.recipe.name, origin.settings
    calls = max(1, s.update_every // s.envs)  # it counts steps of the whole batch
    options: dict[str, object] = {
        "buffer_size": s.buffer_size,
        "batch_size": s.batch_size,
        "learning_starts": s.warmup,
        "train_freq": calls,
        "gradient_steps": round(s.updates * calls * s.envs / s.update_every),
        "n_steps": s.n_step,
    }
    if name == "dqn":
        copies_every = 1 if agent_settings.tau else agent_settings.target_every
        return options | {
            "learning_rate": agent_settings.lr,
            "tau": agent_settings.tau or 1.0,
            "target_update_interval": copies_every * s.update_every // s.updates,
            "exploration_fraction": agent_settings.epsilon_steps / steps,
            "exploration_initial_eps": agent_settings.epsilon_start,
            "exploration_final_eps": agent_settings.epsilon_end,
        }
    options |= {"learning_rate": agent_settings.critic_lr, "tau": agent_settings.tau}
    return options | ({"policy_delay": agent_settings.policy_delay} if name == "td3" else {})
