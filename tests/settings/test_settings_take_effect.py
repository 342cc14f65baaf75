"""Every setting has its effect or is refused, and the numbers that come out are the task's."""

import dataclasses
import json
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.wrappers import ClipReward, NormalizeObservation
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torchrl.envs import GymEnv, GymWrapper, RewardClipping, RewardScaling, RewardSum
from torchrl.objectives import A2CLoss, ClipPPOLoss

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._envs.source import source_of

from helpers import assert_same, config_of, metrics_of, small, transitions

ENV = "CartPole-v1"
QUICK = {"steps": 9, "warmup": 8, "batch_size": 4, "backend": "eager"}
FLAGS = "--steps 9 --warmup 8 --batch-size 4 --backend eager --eval-every 0"


@pytest.mark.slow
def test_python_and_the_command_line_train_the_same_agent(cli):
    flags = "--steps 16 --envs 2 --rollout 4 --backend eager --eval-every 0"
    assert not cli(f"train ppo Pendulum-v1 {flags} --out command")[0]
    given = {"steps": 16, "envs": 2, "rollout": 4, "backend": "eager", "eval_every": 0}
    ta.train(ta.ppo("Pendulum-v1"), "Pendulum-v1", out="python", **given)
    assert config_of("python") == config_of("command")
    assert_same(ta.load("python"), ta.load("command"))
    assert ta.ppo(lambda: gym.make("Pendulum-v1")).traits.origin.settings.gamma == 0.97
    assert ta.ppo("Pendulum-v1", preset=False).traits.origin.settings.gamma == 0.99


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer rmsprop --betas 0.9 0.999",
        "--priority-alpha 0.5",
        "--tau 0.1 --target-every 5",
        "--recurrent-size 8",
        "--rollout 4",
        "--eval-episodes 2",
        "--no-preset --lr-end-fraction 0.5",
    ],
)
def test_a_setting_with_no_effect_is_refused(flags, cli):
    name = flags.rpartition("--")[2].split()[0].replace("-", "_")
    assert f"{name} would have no effect" in cli(f"train dqn {ENV} {FLAGS} {flags}")[2]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("recipe", "off", "idle"),
    [
        (ta.ppo, {"epochs": 1}, {"max_kl": 0.1}),
        (ta.ppo, {"epochs": 1}, {"fresh_advantages": True}),
        (ta.td3, {"target_noise": 0}, {"target_noise_clip": 0.1}),
        (ta.ddpg, {"sigma": 0}, {"noise_steps": 10}),
    ],
)
def test_a_setting_that_another_switches_off_is_refused(recipe, off, idle):
    recipe("Pendulum-v1", **off), recipe("Pendulum-v1", **idle)
    with pytest.raises(ta.InputError, match=f"{next(iter(idle))} would have no effect"):
        recipe("Pendulum-v1", **off, **idle)


def test_a_runs_own_file_still_trains(cli):
    assert not cli(f"train dqn {ENV} {FLAGS} --tau 0.1 --optimizer sgd --out first")[0]
    assert not cli(f"train dqn {ENV} --config first/config.toml --out second")[0]
    assert config_of("first") == config_of("second")


def test_a_users_recipe_is_held_to_the_same():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Settings(ta.settings.Reinforcement):
        late: float = 0.0

    @ta.recipe
    def mine(env, s: Settings):
        policy = ta.networks.q_actor(env, s.make_trunk(env))
        stage = ta.Stage(lambda state, batch, key: (state, batch, {"late": s.late}))
        phases = [stage, ta.Phase(None, None, s.make_optimizer(1e-3))]
        loss = ta.losses.dqn_loss(policy)
        return ta.compose(env=env, policy=policy, loss=loss, phases=phases, weights="fresh")

    with pytest.raises(ta.InputError, match="normalize would have no effect"):
        mine(ENV, normalize=True)
    assert ta.train(mine(ENV, late=2), ENV, **QUICK).metrics[-1]["late"] == 2


def test_a_run_with_no_update_says_so():
    with pytest.warns(Notice, match="made no update in its 8 steps"):
        ta.train(small("dqn"), ENV, **QUICK | {"steps": 8})


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ClipReward(0, 0.1)", "NormalizeReward"])
def test_scores_and_data_are_in_the_tasks_own_units(wrapper, cli):
    minari = pytest.importorskip("minari")
    flags = f"{FLAGS} --env-kwargs max_episode_steps=4 --out run --wrappers"
    assert not cli(f"train dqn {ENV} {flags}", f"gymnasium.wrappers:{wrapper}")[0]
    assert float(metrics_of(Path("run"))[-1]["return"]) == 4
    assert json.loads(cli("eval run --episodes 1 --json")[1])["members"][0]["returns"] == [4]
    assert not cli("collect run --episodes 1 --out data")[0]
    assert minari.MinariDataset("data/data")[0].rewards.tolist() == [1] * 4


def test_a_factory_that_clips_rewards_learns_from_those_and_reports_the_tasks():
    run = ta.train(
        small("dqn"), lambda: ClipReward(gym.make(ENV, max_episode_steps=4), 0, 0.5), **QUICK
    )
    assert (run.metrics[-1]["return"], run.replay[:]["next", "reward"].max()) == (4, 0.5)


@pytest.mark.parametrize(
    "env",
    [
        lambda: gym.vector.SyncVectorEnv([lambda: ClipReward(gym.make(ENV), 0, 0.1)]),
        lambda: GymWrapper(ClipReward(gym.make(ENV), 0, 0.1)),
        lambda: GymEnv(ENV).append_transform(RewardClipping(0, 0.1)),
        lambda: GymEnv(ENV).append_transform(RewardScaling(0, 0.1)).append_transform(RewardSum()),
    ],
)
def test_changed_rewards_that_nothing_records_are_refused(env):
    with pytest.raises(ta.InputError, match="returns wouldn't be the task's"):
        ta.train(ta.dqn(env, hidden=(8,)), env, **QUICK)


def test_data_and_an_environment_have_one_scale_of_rewards():
    given = {"data": transitions(ENV, 8), "wrappers": ["gymnasium.wrappers:NormalizeReward"]}
    with pytest.raises(ta.InputError, match="and not the data's"):
        ta.train(small("dqn"), ENV, online=True, **given, **QUICK)


def test_statistics_that_are_not_saved_are_refused():
    with pytest.raises(ta.InputError, match=r"NormalizeObservation.*normalize=True"):
        ta.train(small("dqn"), lambda: NormalizeObservation(gym.make(ENV)), **QUICK)


def on_policy(kind, critic=None, **phase):
    spaces = ta.Spaces(*(getattr(gym.make(ENV), f"{x}_space") for x in ("observation", "action")))
    actor = ta.networks.stochastic_actor(spaces, ta.networks.Trunk(spaces, (8,)))
    loss = kind(
        actor, TensorDictModule(critic or nn.Linear(4, 1), ["observation"], ["state_value"])
    )
    phases = [ta.Phase(None, None, ta.optim.adam(1e-3), **phase)]
    return ta.compose(env=ENV, policy=actor, loss=loss, phases=phases, weights="fresh")


@pytest.mark.parametrize(("minibatches", "shape"), [(1, (4, 8)), (2, (2, 8))])
def test_time_stays_whole_for_a_subclass(minibatches, shape):
    shapes = set()

    class Mine(ClipPPOLoss):
        def forward(self, batch):
            shapes.update([tuple(batch.shape)] * ("advantage" in batch))
            return super().forward(batch)

    agent = on_policy(Mine, minibatches=minibatches)
    ta.train(agent, ENV, steps=32, envs=4, rollout=8, backend="eager")
    assert shapes - {(4, 8)} == {shape} - {(4, 8)}
    with pytest.raises(ta.InputError, match="4 sequences don't make 8 minibatches"):
        ta.train(on_policy(Mine, minibatches=8), ENV, steps=32, envs=4, rollout=8, backend="eager")


def test_a_loss_that_fails_on_sequences_gets_no_second_try():
    class Flat(ClipPPOLoss):
        def forward(self, batch):
            (_,) = batch.shape
            return super().forward(batch)

    with pytest.raises(ValueError, match="sequences=False"):
        ta.train(on_policy(Flat, minibatches=2), ENV, steps=8, envs=2, rollout=4, backend="eager")


def test_a_critic_with_spectral_norms_has_the_stock_gradient():
    critic = nn.Sequential(
        spectral_norm(nn.Linear(4, 32)),
        nn.Tanh(),
        spectral_norm(nn.Linear(32, 32)),
        nn.Linear(32, 1),
    )

    def loss(actor, critic):
        made = A2CLoss(actor, critic)
        made.make_value_estimator(deactivate_vmap=True)
        return made

    assert "gradients" in ta.check(on_policy(loss, critic), ENV, backend="eager")


def test_a_logger_gets_the_last_evaluation(tmp_path):
    class Noting(list):
        def log_scalar(self, name, value, step):
            self.append((name, value, step))

    run = ta.train(small("dqn"), ENV, log_every=9, logger=(log := Noting()), out=tmp_path, **QUICK)
    assert log.count(("eval_return", run.metrics[-1]["eval_return"], 9)) == 1
    assert len(set(log)) == len(log)


@pytest.mark.slow
def test_a_winner_is_scored_on_other_episodes_than_those_that_ranked_it(cli):
    lines = ["agent = 'ddpg'", "env = 'Pendulum-v1'", "steps = 9", "warmup = 8", "episodes = 2"]
    lines += ["backend = 'eager'", "eval_every = 0", "env_kwargs = {max_episode_steps = 5}"]
    Path("sweep.toml").write_text("\n".join(lines))
    assert not cli("sweep sweep.toml --out out")[0]
    (result,) = Path("out").glob("*/result.json")
    texts = result.read_text(), cli(f"eval {result.parent} --episodes 2 --json")[1]
    ranked, scored = (set(json.loads(text)["members"][0]["returns"]) for text in texts)
    assert len(ranked | scored) == 4


@pytest.mark.slow
def test_atari_options_are_honoured_and_each_id_has_one_protocol():
    pytest.importorskip("ale_py")

    def made(name, **kwargs):
        env = source_of(name, kwargs).make()
        sticky = env.unwrapped.ale.getFloat("repeat_action_probability")
        return env, (sticky, env.get_wrapper_attr("noop_max"))

    env, protocol = made("ALE/Pong-v5", max_episode_steps=20, terminal_on_life_loss=True)
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(20)] == [False] * 19 + [True]
    assert (env.get_wrapper_attr("terminal_on_life_loss"), protocol) == (True, (0.25, 0))
    assert made("PongNoFrameskip-v4")[1] == (0, 30)
    assert made("PongNoFrameskip-v4", noop_max=0)[1] == (0, 0)
    assert ta.dqn("ALE/Pong-v5", hidden=(8,)).traits.run_defaults["clip_rewards"]


@pytest.mark.long
@pytest.mark.parametrize("name", ["td3_bc", "iql"])
def test_an_offline_preset_keeps_up_with_an_experts_data(name, cli):
    assert not cli("train sac Pendulum-v1 --eval-every 0 --out expert")[0]
    assert not cli("collect expert --episodes 200 --out data")[0]
    assert not cli(f"train {name} Pendulum-v1 --data data --seeds 2 --eval-every 0 --out run")[0]
    returns = ta.evaluate(ta.load_agent("run"), ta.load("run"), "Pendulum-v1", episodes=50).mean(1)
    assert returns.min() > -250  # cloning gets about -150, and a random policy -1,200
