"""Gradient norms, and the statistics of outputs that aren't single numbers."""

import copy
import csv
import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.modules import QValueActor
from torchrl.objectives import LossModule

import trl_agents as ta
from trl_agents._jit import trace_nested
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._torch import tree

from helpers import KEY, assert_same, batch_for, last_checkpoint, metrics_of, small

ENV = "pure/CartPole-v1"
BOTH = pytest.mark.parametrize("backend", ["eager", "traced"])
QUICK = {"warmup": 4, "batch_size": 4, "buffer_size": 20, "backend": "eager"}


class Regression(LossModule):
    """Fits Q to the reward. `more` gives its other outputs, from the batch and Q."""

    def __init__(self, more):
        super().__init__()
        self.policy = QValueActor(nn.Linear(4, 2), action_space="categorical")
        self.more = more

    def forward(self, batch):
        q = self.policy(batch.select("observation"))["action_value"]
        error = (q - batch["next", "reward"]).square().mean()
        return TensorDict({"loss": error, **self.more(batch, q)}, [])


def agent_with(more=lambda batch, q: {}, *stages, optimizer=None, **options):
    loss = Regression(more)
    phases = [ta.Phase("loss", None, optimizer or ta.optim.sgd(0.1), **options), *stages]
    return ta.compose(env=ENV, policy=loss.policy, loss=loss, phases=phases, weights="keep")


def statistics(name, values):
    values = values.detach().float().numpy()
    return {f"{name}/{word}": getattr(values, word)() for word in ("mean", "std", "min", "max")}


def numbers(metrics):
    return {name: value.item() for name, value in metrics.items()}


@BOTH
@pytest.mark.parametrize("clip", [None, 0.01])
def test_the_norm_is_torchs_before_clipping_and_a_mean_over_epochs(clip, backend):
    agent = agent_with(optimizer=ta.optim.sgd(0.1, max_grad_norm=clip), repeat=3)
    loss, batch, norms = copy.deepcopy(agent.learning.loss), batch_for("dqn"), []
    metrics = ta.jit(agent.update, backend)(agent.init(KEY), batch, KEY)[1]
    optimizer = torch.optim.SGD(loss.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss(batch)["loss"].backward()
        norms.append(nn.utils.clip_grad_norm_(loss.parameters(), clip or math.inf))
        optimizer.step()
    torch.testing.assert_close(metrics["grad_norm/loss"], torch.stack(norms).mean())


@BOTH
def test_outputs_of_every_kind_are_summarised(backend):
    def more(batch, q):
        ended = batch["next", "done"]
        return {"q": q, "ended": ended, "none": q[:0], "in": {"action": batch["action"], "top": 2}}

    def look(state, batch, key):
        return state, batch, {"first": batch["observation"][0, :1]}

    agent, batch = agent_with(more, ta.Stage(look)), batch_for("dqn")
    found = numbers(ta.jit(agent.update, backend)(agent.init(KEY), batch, KEY)[1])
    expected = {
        **statistics("q", agent.learning.loss.policy(batch.clone())["action_value"]),
        **statistics("ended", batch["next", "done"]),
        **statistics("none", torch.tensor([math.nan])),
        **statistics("in/action", batch["action"]),
        **statistics("first", batch["observation"][0, :1]),
        "in/top": 2,
    }
    del found["loss"], found["grad_norm/loss"]
    assert found == pytest.approx(expected, rel=1e-5, nan_ok=True)


def test_a_loss_that_returns_its_batch_reports_only_what_it_added():
    class InPlace(Regression):
        def forward(self, batch):
            q = self.policy(batch.select("observation"))["action_value"]
            return batch.update({"loss": q.square(), "q": q})

    loss = InPlace(None)
    agent = ta.compose(policy=loss.policy, loss=loss, optimizer=ta.optim.sgd(), weights="keep")
    names = agent.update(agent.init(KEY), batch_for("dqn"), KEY)[1].keys()
    assert {name.partition("/")[0] for name in names} == {"loss", "grad_norm", "q"}


@pytest.mark.slow
def test_td3_runs_its_actor_only_when_that_is_due():
    def products(outputs):
        agent = small("td3")
        whole = agent.learning.loss.forward
        agent.learning.loss.forward = lambda batch: outputs(whole(batch))
        run = ta.training(agent, "pure/Pendulum-v1", warmup=4, batch_size=4, buffer_size=8)
        graph = trace_nested(run._process.learner.learn, tree.as_nest(run.init(KEY)))[0]
        return sum("mm" in str(node.target) for node in graph.module.graph.nodes)

    assert products(lambda x: x) == products(lambda x: x.select("loss_actor", "loss_qvalue")) > 0
    row = ta.train(small("td3"), "pure/Pendulum-v1", steps=8, **QUICK).metrics[-1]
    assert row["state_action_value_actor/min"] < row["state_action_value_actor/max"]
    assert min(row["grad_norm/loss_actor"], row["grad_norm/loss_qvalue"], row["pred_value/std"]) > 0


def test_an_output_that_is_nan_or_changes_its_size_is_no_divergence():
    def more(batch, q):
        return {"loss_rows": q * math.nan, "some": q[batch["action"] == 1]}

    run = ta.train(agent_with(more), ENV, steps=24, log_every=1, **QUICK)
    assert math.isnan(run.metrics[-1]["loss_rows/max"])
    assert any(row["some/std"] for row in run.metrics)


def without_the_new_metrics(folder):
    """Leave a run as it was stored before it had any but "loss"."""
    saved = Checkpoint.read(path := last_checkpoint(folder))
    at = saved.facts.pop("tally").index("loss")
    tally = {n: x[:, at : at + 1].clone() for n, x in saved.tensors["tally"].items()}
    del tally["skipped"]
    Checkpoint(saved.tensors | {"tally": tally}, saved.facts).write(path)
    with open(folder / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    with open(folder / "metrics.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, [x for x in rows[0] if "/" not in x], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def test_a_run_from_before_these_metrics_resumes_between_two_rows(tmp_path):
    agent = agent_with(lambda batch, q: {"q": q})
    each = ta.train(agent, ENV, steps=16, log_every=1, **QUICK).metrics
    whole = ta.train(agent, ENV, steps=16, log_every=8, checkpoint_every=12, out=tmp_path, **QUICK)
    last_checkpoint(tmp_path).unlink()
    without_the_new_metrics(tmp_path)
    resumed = ta.resume(tmp_path, agent)
    assert_same(resumed.state, whole.state)
    assert metrics_of(tmp_path)[0]["q/mean"] == ""
    assert resumed.metrics[-1]["loss"] == whole.metrics[-1]["loss"]
    for name in ("q/mean", "grad_norm/loss"):  # of the updates since the checkpoint
        since = sum(row[name] for row in each[12:]) / 4
        assert resumed.metrics[-1][name] == pytest.approx(since, rel=1e-4)
