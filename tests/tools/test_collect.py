"""`trl-agents collect`, and Minari's data sets, with Minari itself as the judge."""

import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from torchrl.envs import GymEnv

import trl_agents as ta
from trl_agents._settings.presets import Preset

from helpers import small, stored

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

SHORT = {"max_episode_steps": 6}
OFFLINE = "--steps 4 --batch-size 8 --hidden 8 --eval-episodes 1 --backend eager"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("collect") / "run"
    ta.train(small("sac"), "Pendulum-v1", env_kwargs=SHORT, steps=4, out=out, backend="eager")
    return out


@pytest.fixture
def recorded(cli, trained, tmp_path):
    assert "3 episodes, 18 steps" in cli("collect --episodes 3 --out set", trained)[1]
    return tmp_path / "set"


def episodes_in(folder):
    return list(minari.MinariDataset(folder / "data").iterate_episodes())


def test_minari_opens_it_and_the_environment_agrees(cli, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert "name-v0" in cli("collect --out set", trained)[2]
    assert cli("collect --episodes 3 --out group/set-v1", trained)[0] == 0
    assert list(minari.list_local_datasets()) == ["group/set-v1"]
    data = minari.load_dataset("group/set-v1")
    env, policy = data.recover_environment(), ta.load_agent(trained).policy(ta.load(trained))
    assert (data.total_episodes, data.total_steps) == (3, 18)
    for episode in data:
        assert episode.truncations.tolist() == [False] * 5 + [True]
        greedy = policy(observation=torch.tensor(episode.observations[:-1]))
        np.testing.assert_allclose(episode.actions, greedy[-1].detach(), atol=1e-5)
        env.reset()
        cos, sin, speed = episode.observations[0]
        env.unwrapped.state = np.array([np.arctan2(sin, cos), speed])
        for step, action in enumerate(episode.actions):
            seen, reward = env.step(action)[:2]
            np.testing.assert_allclose(seen, episode.observations[step + 1], atol=1e-4)
            assert reward == pytest.approx(episode.rewards[step], abs=1e-3)


@pytest.mark.slow
def test_each_policy_plays_its_own_way_and_a_seed_repeats(cli, trained, tmp_path):
    actions = []
    for number, policy in enumerate(["greedy", "exploring", "random", "random"]):
        assert cli(f"collect --episodes 9 --out {number} --policy {policy}", trained)[0] == 0
        actions.append(np.stack([x.actions for x in episodes_in(tmp_path / str(number))]))
    assert len({x.tobytes() for x in actions}) == 3
    assert actions[2].min() < -1.5 < 1.5 < actions[2].max() <= 2


@pytest.mark.slow(but=["Blackjack-v1"])
@pytest.mark.parametrize("env", ["pure/CartPole-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_what_is_recorded_is_what_is_read(env, cli, tmp_path):
    assert cli(f"train dqn {env} --steps 2 --eval-every 0 --backend eager --out run")[0] == 0
    assert cli("collect run --episodes 5 --policy random --out set")[0] == 0
    actions = np.concatenate([x.actions for x in episodes_in(tmp_path / "set")])
    run = ta.train(small("dqn", env), env, data="set", online=True, steps=1, backend="eager")
    rows = stored(run)[: len(actions)]
    assert rows["action"].tolist() == actions.tolist()
    assert rows["next", "done"].sum() == 5


@pytest.mark.slow
def test_an_offline_run_is_evaluated_resumed_and_exported(cli, recorded, tmp_path):
    assert cli(f"train iql Pendulum-v1 --data set set --out run {OFFLINE}")[0] == 0
    assert cli("resume run --steps 6")[0] == 0
    assert "mean return" in cli("eval run --episodes 1")[1]
    assert cli("export run --out policy.pt2")[0] == 0
    assert cli("plot run --out plot.png")[0] == 0
    assert cli(f"train iql Pendulum-v1 --data set --online --from run --out on {OFFLINE}")[0] == 0
    assert ta.load(tmp_path / "on")["counters", "updates"] == 10


def test_a_data_set_that_minari_wrote_is_read_by_its_id(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, rewards = gym.make("Pendulum-v1"), [1.0, 2.0, 3.0]
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.zeros((4, 3), np.float32),
        actions=np.zeros((3, 1), np.float32),
        rewards=rewards,
        terminations=[False] * 3,
        truncations=[False, False, True],
    )
    minari.create_dataset_from_buffers("group/swing-v0", [episode], env)
    run = ta.train(small("td3"), env, data="group/swing-v0", online=True, steps=1, backend="eager")
    assert stored(run)["next", "reward"][:3, 0].tolist() == rewards


def test_an_opened_data_set_gives_its_chosen_episodes_to_a_torchrl_environment(recorded):
    data = minari.MinariDataset(recorded / "data").filter_episodes(lambda x: x.id == 1)
    env = GymEnv("Pendulum-v1")
    run = ta.train(small("td3", env), env, data=data, online=True, steps=1, backend="eager")
    assert stored(run)["action"][:-1].tolist() == episodes_in(recorded)[1].actions.tolist()


@pytest.mark.slow
def test_a_preset_does_not_make_an_online_run_wait(cli, recorded, tmp_path, monkeypatch):
    preset = Preset("Pendulum-v1", {"warmup": 500, "n_step": 2})
    monkeypatch.setattr(ta.td3, "preset", lambda *task: preset)
    assert cli(f"train td3 Pendulum-v1 --data set --out off {OFFLINE}")[2] == ""
    assert cli(f"train td3 Pendulum-v1 --data set --online --out on {OFFLINE}")[0] == 0
    assert ta.load(tmp_path / "on")["counters", "updates"] == 4


def cut_file(folder):
    file = folder / "data" / "main_data.hdf5"
    file.write_bytes(file.read_bytes()[:5_000])


def lose_an_episode(folder):
    with pytest.importorskip("h5py").File(folder / "data" / "main_data.hdf5", "a") as file:
        del file["episode_2"]


def edit(column, value):
    def spoil(folder):
        with pytest.importorskip("h5py").File(folder / "data" / "main_data.hdf5", "a") as file:
            file["episode_1"][column][-1] = value

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_file, "damaged or incomplete"),
        (lose_an_episode, "incomplete"),
        (edit("rewards", np.nan), "nan for 'next.reward' in row 11"),
        (edit("actions", 3.0), "3.0 for 'action' in row 11"),
        (edit("truncations", False), "'truncations' set in row 11"),
    ],
)
def test_a_spoiled_data_set_is_refused(spoil, message, cli, recorded):
    spoil(recorded)
    status, _, errors = cli(f"train iql Pendulum-v1 --data set {OFFLINE}")
    assert status != 0
    assert message in errors


def test_a_data_set_of_another_task_is_refused(cli, recorded):
    errors = cli(f"train iql MountainCarContinuous-v0 --data set {OFFLINE}")[2]
    assert "observation" in errors
    assert "from row 0" in errors


def test_nothing_is_overwritten(cli, recorded, trained):
    assert cli("collect --episodes 1 --out set", trained)[0] != 0
    assert len(episodes_in(recorded)) == 3


@pytest.mark.long
def test_a_data_set_cut_short_by_a_kill_is_not_taken_for_a_whole_one(cli, trained, tmp_path):
    command = ["collect", trained, "--episodes", "100000", "--out", tmp_path / "set"]
    with subprocess.Popen([sys.executable, "-m", "trl_agents", *command]) as process:
        while not any(x.stat().st_size > 50_000 for x in tmp_path.rglob("*.hdf5")):
            assert process.poll() is None
            time.sleep(0.1)
        process.kill()
    (left,) = tmp_path.rglob("*.hdf5")
    assert "no Minari data set" in cli(f"train iql Pendulum-v1 {OFFLINE} --data set")[2]
    assert "incomplete" in cli(f"train iql Pendulum-v1 {OFFLINE} --data", left.parents[1])[2]


def test_exploring_episodes_start_with_noise_of_their_own(cli):
    agent = small("ddpg", noise="ou")
    ta.train(agent, "Pendulum-v1", env_kwargs=SHORT, steps=6, envs=3, out="ou", backend="eager")
    assert "2 episodes, 12 steps" in cli("collect ou --policy exploring --episodes 2 --out set")[1]
