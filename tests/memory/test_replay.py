import collections

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

import trl_agents as ta
from trl_agents._torch.tree import map_leaves

from helpers import KEY, observe, quick, small, stored
from toy_envs import Counter, Walker

GAMMA = {"gamma": torch.tensor(0.5)}


class Filler:
    """A replay whose observations number its rows, from 1."""

    def __init__(self, envs, **settings):
        self.replay, self.envs, self.added = ta.memory.Replay(**settings), envs, 0
        self.state = self.replay.init(self.transitions(False))

    def transitions(self, done):
        numbers = self.added + 1.0 + torch.arange(self.envs)[:, None]
        done = torch.tensor(done).reshape(-1, 1).expand(self.envs, 1)
        after = {"observation": -numbers, "reward": numbers, "done": done, "terminated": done}
        return TensorDict({"observation": numbers, "next": after}, [self.envs])

    def add(self, done=False):
        self.state = self.replay.add(self.state, self.transitions(done))
        self.added += self.envs

    def sample(self):
        return self.replay.sample(self.state, KEY, GAMMA)


def test_a_ring_of_ten_after_four_inserts_of_three():
    run = ta.train(small("dqn"), "CartPole-v1", steps=12, envs=3, buffer_size=10, backend="eager")
    assert isinstance(run.replay, TensorDictReplayBuffer)
    assert len(run.replay) == 10
    flags = {
        ("next", name) for name in ("observation", "reward", "done", "terminated", "truncated")
    }
    assert set(run.replay.sample(5).keys(True, True)) >= {"observation", "action", *flags}
    run.agent.update(run.state, run.replay.sample(5), KEY)


@given(st.integers(1, 4), st.integers(4, 12), st.integers(1, 12), st.integers(1, 2))
def test_the_ring_holds_the_newest_rows(envs, capacity, inserts, members):
    filler = Filler(envs, buffer_size=capacity, batch_size=500)
    for _ in range(inserts):
        filler.add()
    expected = set(collections.deque(range(1, filler.added + 1), capacity))
    state = map_leaves(lambda leaf: torch.stack([leaf] * members), filler.state)
    buffer = filler.replay.as_buffer(state if members > 1 else filler.state)
    assert len(buffer) == members * len(expected)
    for batch in (filler.sample(), buffer.sample(500)):
        assert set(batch["observation"].flatten().tolist()) == expected
        assert torch.equal(batch["observation"], -batch["next", "observation"])


@given(
    st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=15),
    st.integers(2, 4),
    st.integers(4, 13),
)
def test_n_step_returns_match_a_naive_sum(dones, steps, capacity):
    filler = Filler(2, buffer_size=capacity, n_step=steps, batch_size=60)
    for done in dones:
        filler.add(done)
    for row in filler.sample():
        first = last = int(row["observation"])
        total, taken = first, 1
        while taken < steps and not np.ravel(dones)[last - 1] and last + 2 <= filler.added:
            last, total, taken = last + 2, total + 0.5**taken * (last + 2), taken + 1
        after = row["next"]
        assert (after["reward"], after["observation"], row["steps_to_next_obs"]) == (
            total,
            -last,
            taken,
        )
        assert after["terminated"] == np.ravel(dones)[last - 1]


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "value"), [("terminated", 1.75), ("truncated", None)])
def test_n_step_targets_reach_the_loss(ending, value):
    env = Counter(3, ending=ending)
    agent = small("dqn", env, gamma=0.5, lr=0.01, target_every=10**6, lr_decay_updates=400)
    run = ta.train(agent, env, steps=500, warmup=100, n_step=5, backend="traced")
    if value is None:  # the target network never moved, so it still has the first weights
        final = agent.policy(agent.init(KEY))(observe([3.0]))["action_value"]
        chosen = agent.policy(run.state)(observe([3.0]))["action"]
        value = 1.75 + 0.125 * final[0, chosen].item()
    assert agent.policy(run.state)(observe([0.0]))["action_value"][0].tolist() == pytest.approx(
        [value] * 2, abs=0.02
    )


def test_priorities_set_the_shares_and_the_weights():
    filler = Filler(
        1, buffer_size=7, prioritized=True, batch_size=30_000, priority_alpha=0.5, priority_beta=0.5
    )
    for _ in range(4):
        filler.add()
    errors = TensorDict(td_error=torch.tensor([1.0, 2**4, 3**4, torch.nan]))  # squared errors
    filler.state = filler.replay.revised(filler.state, TensorDict(index=torch.arange(4)), errors)
    filler.add()  # a new row gets the highest priority so far
    batch, priorities = filler.sample(), torch.tensor([1.0, 2, 3, 1, 3])
    torch.testing.assert_close(
        batch["index"].bincount() / 30_000, priorities / 10, atol=0.01, rtol=0
    )
    torch.testing.assert_close(batch["priority_weight"], priorities[batch["index"]] ** -0.5)


@pytest.mark.slow(but=["dqn"])
@pytest.mark.parametrize("name", ["dqn", "ddpg", "td3", "sac"])
def test_every_off_policy_agent_takes_both_options(name):
    env = "CartPole-v1" if name == "dqn" else "Pendulum-v1"
    settings = {"steps": 20, "n_step": 3, "prioritized": True, "backend": "eager", **quick(name)}
    run = ta.train(small(name), env, vary={"priority_beta": [0, 1]}, **settings)
    assert (run.state[0]["params"] != run.state[1]["params"]).any()  # the weights reach the loss
    assert len(run.checkpoint.tensors["memory"]["priority"]["0"].unique()) > 5


def test_a_million_transitions_fit_in_260_megabytes():
    run = ta.train(small("ddpg", Walker), Walker, steps=3, buffer_size=1_000_000, backend="eager")
    assert len(stored(run)) == 3
    assert run.replay.storage._storage.bytes() <= 260e6


@pytest.mark.long
def test_memory_stays_flat_over_ten_times_the_replay(tmp_path):
    used = {}
    ta.train(
        small("ddpg", Walker),
        Walker,
        steps=10_000_000,
        buffer_size=1_000_000,
        envs=100,
        update_every=1000,
        log_every=100_000,
        eval_every=500_000,
        checkpoint_every=500_000,
        out=tmp_path,
        callback=lambda rows: used.update({rows[0]["step"]: psutil.Process().memory_info().rss}),
    )
    print({step: round(used[step] / 1e6) for step in (100_000, 1_100_000, 10_000_000)})
    assert used[10_000_000] - used[1_100_000] < 10e6
