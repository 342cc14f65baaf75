"""Revising a population as it trains."""

import pytest
import torch

import trl_agents as ta
from trl_agents._base.errors import Notice

from helpers import last_checkpoint, small

ENV = "Pendulum-v1"
SHORT = {"steps": 8, "warmup": 4, "batch_size": 4, "backend": "eager"}


@pytest.mark.slow
def test_a_member_that_starts_anew_leaves_the_others_metrics_alone():
    def restart(state, scores, key):
        state[0] = agent.init(key)
        return state

    agent, settings = small("ddpg"), SHORT | OFTEN | {"steps": 12, "seeds": 2}
    rows = [ta.train(agent, ENV, revise=x, **settings).metrics[1::2] for x in (restart, None)]
    assert [(x["updates"], x["loss_value"]) for x in rows[0]] == [
        (x["updates"], x["loss_value"]) for x in rows[1]
    ]


OFTEN = {"eval_every": 4, "eval_episodes": 1, "env_kwargs": {"max_episode_steps": 3}}


def test_a_revised_population_resumes_exactly(tmp_path):
    calls = []

    def exploit(state, scores, key):
        calls.append(scores.tolist())
        state[scores.argmin()] = state[scores.argmax()]
        state["hyper", "tau"] *= 1 + torch.rand(2)
        return state

    def start(name, steps):
        settings = SHORT | OFTEN | {"steps": steps, "seeds": 2, "revise": exploit}
        return ta.train(small("ddpg"), ENV, out=tmp_path / name, **settings)

    whole = start("whole", 12)
    scores = [row["eval_return"] for row in whole.metrics]
    assert [x for call in calls for x in call] == pytest.approx(scores[:4])  # not after the last
    assert (whole.state["hyper", "tau"] > 0.005).all()
    start("parts", 8)
    with pytest.raises(ta.InputError, match="Pass it again, as `revise`"):
        ta.resume(tmp_path / "parts", steps=12)
    ta.resume(tmp_path / "parts", steps=12, revise=exploit)
    assert (
        last_checkpoint(tmp_path / "parts").read_bytes() == last_checkpoint(whole.out).read_bytes()
    )


def test_a_diverged_member_can_be_replaced():
    def rescue(state, scores, key):
        return state[torch.where(scores.isinf(), scores.argmax(), torch.arange(2))]

    settings = SHORT | OFTEN | {"steps": 16, "warmup": 0, "vary": {"lr": [1e-3, 1e15]}}
    with pytest.warns(Notice, match="Member 1 .* diverged"):
        run = ta.train(small("ddpg", optimizer="sgd"), ENV, revise=rescue, **settings)
    assert not run.diverged
    assert all(weight.isfinite().all() for weight in run.state["params"].values())


def test_mistakes_with_revise_are_named():
    with pytest.raises(ta.InputError, match="needs eval_every"):
        ta.train(small("ddpg"), ENV, revise=lambda state, *_: state, **SHORT)
    with pytest.raises(ta.InputError, match="revise returns must keep its shape"):
        ta.train(small("ddpg"), ENV, revise=lambda state, *_: state[0], **SHORT, **OFTEN)
