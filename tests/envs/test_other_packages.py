"""Data, environments and collectors as other packages make them."""

import json
import zipfile

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.collectors.utils import split_trajectories
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import Compose, GymEnv, InitTracker, MultiStepTransform, TransformedEnv
from torchrl.modules import GRUModule, QValueActor, QValueModule
from torchrl.objectives import DQNLoss, SoftUpdate

import trl_agents as ta

from helpers import KEY, small, transitions

ENV = "CartPole-v1"
QUICK = {"steps": 12, "warmup": 8, "backend": "eager"}
FLAGS = "--steps 9 --warmup 8 --backend eager --eval-every 0 --hidden 8 --out run"


def composed(env, policy):
    loss = DQNLoss(policy, action_space="categorical")
    parts = {"updater": SoftUpdate(loss, tau=0.1), "optimizer": ta.optim.adam(0.1)}
    return ta.compose(env=env, policy=policy, loss=loss, weights="fresh", **parts)


def test_padding_is_left_out():
    rollout = transitions(ENV, 8).set("traj_ids", (torch.arange(8) > 1).long())
    padded = split_trajectories(rollout)
    assert padded["mask"].shape == (2, 6)
    run = ta.train(small("dqn"), ENV, data=padded, online=True, steps=1, backend="eager")
    assert len(run.replay) == 8 + 1
    assert torch.equal(run.replay[:8]["observation"], rollout["observation"])


def test_update_leaves_padding_out_too():
    rollout, agent = transitions(ENV, 8), small("dqn", normalize=True)
    padded = split_trajectories(rollout.clone().set("traj_ids", (torch.arange(8) > 1).long()))
    found, right = (agent.update(agent.init(KEY), batch, KEY) for batch in (padded, rollout))
    torch.testing.assert_close(found[1]["loss"], right[1]["loss"])
    torch.testing.assert_close(found[0]["normalizer"], right[0]["normalizer"])


def test_a_primer_and_slices_of_several_lengths():
    gru = GRUModule(4, 8, in_key="observation", out_key="features")
    head = TensorDictModule(nn.Linear(8, 2), ["features"], ["action_value"])
    policy = TensorDictSequential(gru, head, QValueModule("categorical"))

    def env():
        base = GymEnv(ENV, categorical_action_encoding=True, max_episode_steps=3)
        return TransformedEnv(base, Compose(InitTracker(), gru.make_tensordict_primer()))

    sampler = SliceSampler(slice_len=4, strict_length=False, end_key=("next", "done"))
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(32), sampler=sampler, batch_size=8)
    run = ta.train(composed(env, policy), env, replay=replay, **QUICK)
    rows = replay[:3]
    assert run.state["counters", "updates"] == 4
    assert not rows["recurrent_state"][0].any()
    assert torch.equal(rows["recurrent_state"][1:], rows["next", "recurrent_state"][:-1])
    assert rows["recurrent_state"][1:].all()


def test_n_step_rows_that_the_loss_would_misread_are_refused():
    replay = TensorDictReplayBuffer(
        storage=LazyTensorStorage(32), transform=MultiStepTransform(3, 0.5), batch_size=4
    )
    agent = ta.iql("Pendulum-v1", hidden=(8,))
    with pytest.raises(ta.InputError, match="steps_to_next_obs"):
        ta.train(agent, "Pendulum-v1", replay=replay, **QUICK)
    batch = transitions("Pendulum-v1", 4).set("steps_to_next_obs", torch.full((4, 1), 3))
    with pytest.raises(ta.InputError, match="steps_to_next_obs"):
        agent.update(agent.init(KEY), batch, KEY)


def team_env(played):
    """Only one action is allowed at a time. All finish at step 4, and stay listed."""
    pettingzoo = pytest.importorskip("pettingzoo")

    class Listed(pettingzoo.ParallelEnv):
        possible_agents = agents = ("agent_0", "agent_1")

        def observation_space(self, agent):
            return Box(0, 9, (1,))

        def action_space(self, agent):
            return Discrete(3)

        def each(self, value):
            return dict.fromkeys(self.agents, value)

        def seen(self):
            info = {"action_mask": np.arange(3) == self.time % 3}
            return self.each(np.float32([self.time])), self.each(info)

        def reset(self, seed=None, options=None):
            self.time = 0
            return self.seen()

        def step(self, actions):
            played.extend(action == self.time % 3 for action in actions.values())
            self.time += 1
            seen, infos = self.seen()
            return seen, self.each(1.0), self.each(self.time == 4), self.each(False), infos

    return Listed


def test_masks_in_a_teams_infos_hold_and_listed_agents_may_have_finished():
    env = team_env(allowed := [])
    run = ta.train(ta.iddpg(env, hidden=(8,)), env, batch_size=4, **QUICK)
    assert allowed == [True] * 24
    assert (run.metrics[-1]["episodes"], run.metrics[-1]["length"]) == (3, 4)


def test_an_export_names_its_wrappers(cli):
    wrapper = "gymnasium.wrappers:RescaleAction(0.0, 1.0)"
    assert not cli(f"train ddpg Pendulum-v1 {FLAGS} --wrappers", wrapper)[0]
    assert wrapper in cli("export run --out policy.pt2")[1]
    with zipfile.ZipFile("policy.pt2") as file:
        (name,) = (x for x in file.namelist() if x.endswith("extra/wrappers"))
        assert json.loads(file.read(name)) == [wrapper]


def test_a_data_set_states_the_limit_that_it_was_made_with(cli):
    minari = pytest.importorskip("minari")
    assert not cli(f"train dqn MountainCar-v0 {FLAGS}")[0]
    assert not cli("collect run --episodes 1 --max-steps 7 --out data")[0]
    assert minari.MinariDataset("data/data").env_spec.max_episode_steps == 7


def test_envpool_trains():
    envpool = pytest.importorskip("envpool")
    env = envpool.make_gymnasium(ENV, num_envs=2, max_episode_steps=3)
    run = ta.train(small("dqn", env), env, **QUICK)
    assert (run.metrics[-1]["return"], run.state["counters", "updates"]) == (3, 4)


def test_a_team_as_supersuits_vector_trains():
    supersuit, spread = map(pytest.importorskip, ("supersuit", "mpe2.simple_spread_v4"))
    env = supersuit.pettingzoo_env_to_vec_env_v1(spread.parallel_env(max_cycles=2))
    run = ta.train(small("dqn", env), env, **QUICK)
    rows = run.replay[:].reshape(4, 3)
    assert run.metrics[-1]["length"] == 2
    assert torch.equal(rows["next", "observation"][0], rows["observation"][1])
    assert not torch.equal(rows["next", "observation"][1], rows["observation"][2])


def test_a_collector_of_the_users_own_policy_gets_new_weights():
    policy = QValueActor(layer := nn.Linear(4, 2), action_space="categorical")
    agent, env = composed(ENV, policy), GymEnv(ENV, categorical_action_encoding=True)
    collector, state = Collector(env, policy, frames_per_batch=4), agent.init(KEY)
    collector.update_policy_weights_(trained := agent.policy(state))
    assert torch.equal(layer.weight, next(trained.parameters()))
    batch = collector.next()
    torch.testing.assert_close(batch["action_value"], trained(batch.clone())["action_value"])
    collector.shutdown()


def test_advice_for_a_team_works():
    env = "pure/simple_spread_v4"
    for recipe in (ta.ppo, ta.ddpg):
        with pytest.raises(ta.InputError, match=r"several agents.*ta\.team"):
            recipe(env)
        assert ta.team(env, {"agent": recipe(ta.groups(env)["agent"])}).traits.learners
