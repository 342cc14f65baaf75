"""Recurrent agents, against stock TorchRL in recurrent mode."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical
from torchrl.modules import (
    GRUModule,
    LSTMModule,
    ProbabilisticActor,
    QValueModule,
    set_recurrent_mode,
)
from torchrl.objectives import ClipPPOLoss, DQNLoss, SoftUpdate
from torchrl.objectives.value import GAE

import trl_agents as ta
from trl_agents._jit.trace import tracing
from trl_agents._jit.trace.graphs import is_loop
from trl_agents._torch import tree

from helpers import KEY, assert_close, assert_same, small, transitions

ENV = "CartPole-v1"


class Leaky(nn.Module):
    """A memory of the user's own, with a learned first state."""

    def __init__(self):
        super().__init__()
        self.mix, self.first = nn.Linear(4 + 6, 6), nn.Parameter(torch.full((6,), 0.5))

    def forward(self, observation, state, is_init):
        state = self.first if state is None else state
        state = torch.where(is_init, self.first, state)
        state = torch.tanh(self.mix(torch.cat([observation, state], -1)))
        return state, state


class Subclass(GRUModule):
    def forward(self, data):
        data = super().forward(data)
        return data.set(self.out_keys[0], 2 * data[self.out_keys[0]])


def memory(kind, name="", **options):
    states = [f"{name}h", f"{name}c"] if kind is LSTMModule else [f"{name}h"]
    written = [f"{name}features", *(("next", key) for key in states)]
    if kind is Leaky:
        return TensorDictModule(Leaky(), ["observation", *states, "is_init"], written)
    return kind(4, 6, in_keys=["observation", *states], out_keys=written, **options)


def q_network(kind, **options):
    head = TensorDictModule(nn.Linear(6, 2), ["features"], ["action_value"])
    choice = QValueModule(action_space="categorical")
    return TensorDictSequential(memory(kind, **options), head, choice)


def q_agent(kind, **options):
    policy = q_network(kind, **options)
    loss = DQNLoss(policy, action_space="categorical", double_dqn=True, delay_value=True)
    updater = SoftUpdate(loss, tau=0.1)
    stock = copy.deepcopy(loss)
    parts = {"policy": policy, "loss": loss, "updater": updater, "optimizer": ta.optim.sgd(1.0)}
    return ta.compose(env=ENV, weights="keep", **parts), stock, loss


def played(network, sequences=3, length=9):
    """Episodes that end in mid-sequence, with the states that stock single steps give."""
    batch = transitions(ENV, sequences, length)
    done = batch["next", "done"]
    batch["is_init"] = torch.cat([torch.ones_like(done[:, :1]), done[:, :-1]], 1)
    assert batch["is_init"][:, 1:].any()
    after = batch["next", "observation"]
    after[:, :-1] = torch.where(done[:, :-1], after[:, :-1], batch["observation"][:, 1:])
    carried, rows = TensorDict({}, [sequences]), []
    for row in batch.unbind(1):
        with torch.no_grad():
            outputs = network(row.select("observation", "is_init").update(carried))["next"]
        before = (carried if len(carried.keys()) else outputs).clone()
        before[row["is_init"][:, 0]] = 0
        rows.append(row.clone().update(before).update({"next": outputs}))
        carried = outputs
    return torch.stack(rows, 1).contiguous()


def assert_same_step(agent, loss, stock, total, batch, backend="eager"):
    """One step of SGD at rate 1 leaves the gradient as the change in the weights."""
    total.backward()
    state, metrics = ta.jit(agent.update, backend)(agent.init(KEY), batch, KEY)
    agent.write_back(state)
    pairs = zip(loss.parameters(), stock.parameters(), strict=True)
    for ours, theirs in (pair for pair in pairs if pair[1].requires_grad):
        torch.testing.assert_close(theirs - ours, theirs.grad, atol=2e-6, rtol=1e-4)
    return metrics


@pytest.mark.slow(but=["GRUModule-options0-eager"])
@pytest.mark.parametrize(
    ("kind", "options", "backend"),
    [
        (GRUModule, {}, "eager"),
        (GRUModule, {}, "compiled"),
        (GRUModule, {"num_layers": 2, "bias": False}, "traced"),
        (GRUModule, {"python_based": True, "default_recurrent_mode": False}, "traced"),
        (LSTMModule, {}, "eager"),
        (LSTMModule, {"num_layers": 2}, "traced"),
        (Subclass, {}, "eager"),
        (Subclass, {}, "traced"),
    ],
)
def test_a_q_loss_and_its_gradients_are_those_of_stock_torchrl(kind, options, backend):
    agent, stock, loss = q_agent(kind, **options)
    batch = played(loss.value_network)
    given = batch.clone().set(("next", "is_init"), batch["is_init"])

    def with_true_next_states(module, args, outputs):
        """Stock recurrent mode pads them with zeros, from which the targets would start."""
        return outputs.update(batch.select(*module.out_keys[1:]))

    stock.value_network[0].register_forward_hook(with_true_next_states)
    with set_recurrent_mode(True):
        expected = stock(given)["loss"]
    metrics = assert_same_step(agent, loss, stock, expected, batch, backend)
    torch.testing.assert_close(metrics["loss"], expected.detach())


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
def test_ppo_with_its_advantages_is_that_of_stock_torchrl(kind, shared):
    body, name = memory(kind), "" if shared else "critic_"
    logits = TensorDictSequential(body, TensorDictModule(nn.Linear(6, 2), ["features"], ["logits"]))
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=Categorical, return_log_prob=True
    )
    head = TensorDictModule(nn.Linear(6, 1), [f"{name}features"], ["state_value"])
    critic = TensorDictSequential(body if shared else memory(kind, name), head)
    loss = ClipPPOLoss(actor, critic)
    loss.make_value_estimator(gamma=0.9, lmbda=0.8)
    agent = ta.compose(
        env=ENV, policy=actor, loss=loss, optimizer=ta.optim.sgd(1.0), weights="keep"
    )
    batch = played(actor).update(played(critic)).set("action_log_prob", torch.full((3, 9), -0.7))

    given = batch.clone().set(("next", "is_init"), torch.zeros_like(batch["is_init"]))
    with set_recurrent_mode(True):
        with torch.no_grad():
            GAE(gamma=0.9, lmbda=0.8, value_network=critic, deactivate_vmap=True)(given)
        outputs = loss(given)
    names = ("loss_objective", "loss_critic", "loss_entropy")
    sum(outputs[name] for name in names).backward()
    weights = list(dict.fromkeys([*actor.parameters(), *critic.parameters()]))
    expected = [(x - x.grad).detach() for x in weights]

    state, metrics = ta.jit(agent.update, "traced")(agent.init(KEY), batch, KEY)
    agent.write_back(state)
    torch.testing.assert_close([x.detach() for x in weights], expected)
    for name in names:
        torch.testing.assert_close(metrics[name], outputs[name].detach())


@pytest.mark.slow
def test_a_module_of_ones_own_gives_the_gradients_of_a_plain_loop():
    agent, stock, loss = q_agent(Leaky)
    batch = played(loss.value_network)
    with stock.value_network_params.to_module(network := stock.value_network):
        state, errors = None, []
        for row in batch.unbind(1):
            features, state = network[0].module(row["observation"], state, row["is_init"])
            q = network[1].module(features).gather(1, row["action"][:, None])
            after = row["next"]
            with torch.no_grad():
                seen = network[0].module(after["observation"], state, torch.tensor([False]))[0]
                best = network[1].module(seen).amax(1, keepdim=True)
            errors.append(q - after["reward"] - 0.99 * best * ~after["terminated"])
    assert_same_step(agent, loss, stock, torch.stack(errors).square().mean(), batch, "traced")


@pytest.mark.parametrize("kind", [GRUModule, LSTMModule, Leaky])
def test_acting_takes_the_steps_of_the_stock_module(kind):
    agent, _, loss = q_agent(kind)
    batch, state = played(loss.value_network), agent.init(KEY)
    for row in batch.unbind(1):
        state, step = agent.act(state, row.select("observation", "is_init"), KEY, explore=False)
        torch.testing.assert_close(step["h"], row["h"])
        torch.testing.assert_close(state["recurrent", "h"], row["next", "h"])


@pytest.mark.parametrize("kind", [GRUModule, LSTMModule, Leaky])
def test_changing_one_episode_changes_no_output_in_the_next(kind):
    agent, _, loss = q_agent(kind)
    batch = played(loss.value_network)
    episode = batch["is_init"][..., 0].cumsum(1)
    changed = batch.clone()
    for key in ("observation", ("next", "observation")):
        changed[key][episode == 1] += 1
    changed["next", "h"][episode == 1] += 1
    before, after = (agent.update(agent.init(KEY), x, KEY)[1]["td_error"] for x in (batch, changed))
    assert torch.equal(before[episode > 1], after[episode > 1])
    assert (before != after)[episode == 1].all()


def test_states_and_starts_that_a_batch_lacks_are_worked_out():
    agent, _, loss = q_agent(LSTMModule)
    batch, state = played(loss.value_network), agent.init(KEY)
    bare = batch.exclude("h", "c", ("next", "h"), ("next", "c"), "is_init")
    assert_close(agent.update(state, bare, KEY)[0], agent.update(state, batch, KEY)[0])


def test_burn_in_replaces_a_stale_state_and_gets_no_gradient():
    agent, _, loss = q_agent(GRUModule)
    batch, state = played(loss.value_network), agent.init(KEY)
    stale = batch.clone()
    for key in ("h", ("next", "h")):
        stale[key][:, 1:4] += ~batch["is_init"][:, 1:4, None] * 1.0
    found = agent.burned_in(state, stale, 3, KEY)
    assert_close(found, batch[:, 3:])


def test_minibatches_keep_sequences_whole():
    class Watched(DQNLoss):
        def forward(self, batch):
            seen.append(batch["observation"].clone())
            return super().forward(batch)

    policy, seen = q_network(GRUModule), []
    loss = Watched(policy, action_space="categorical", delay_value=False)
    phases = [ta.Phase("loss", None, ta.optim.sgd(0.1), minibatches=2)]
    agent = ta.compose(
        env=ENV, policy=policy, loss=loss, phases=phases, weights="keep", on_policy=True
    )
    batch = played(policy, sequences=4)
    ta.jit(agent.update, "eager")(agent.init(KEY), batch, KEY)
    found, given = torch.cat(seen), batch["observation"]
    assert torch.equal(found[found[:, 0, 0].argsort()], given[given[:, 0, 0].argsort()])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LSTMModule, Leaky])
def test_the_graph_is_as_large_for_long_sequences_as_for_short(kind):
    agent, _, loss = q_agent(kind)
    graphs = [
        tracing.trace_nested(agent.update, agent.init(KEY), played(loss.value_network, 2, n), KEY)
        for n in (16, 256)
    ]
    short, long = (graph.module.graph.nodes for graph, _ in graphs)
    assert len(short) == len(long)
    assert any(map(is_loop, long))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a2c", "lstm"),
        ("dqn", "gru"),
        pytest.param("ppo", "gru", marks=pytest.mark.long),
        pytest.param("sac", "gru", marks=pytest.mark.long),
        pytest.param("td3", "lstm", marks=pytest.mark.long),
        pytest.param("pqn", "lstm", marks=pytest.mark.long),
    ],
)
def test_every_recurrent_recipe_passes_check(name, kind):
    env = "Pendulum-v1" if name in ("sac", "td3") else ENV
    agent = small(name, env, recurrent=kind, recurrent_size=8, normalize=True)
    assert ta.check(agent, env) == ["purity", "backends", "vmap", "gradients", "targets", "actions"]


def test_a_member_draws_its_own_recurrent_weights():
    states = torch.vmap(small("dqn", recurrent="gru").init)(ta.random.split(KEY))
    assert all((x[0] != x[1]).any() for x in tree.by_path(states["params"]).values())


def test_the_modules_are_as_they_were_afterwards():
    agent, _, loss = q_agent(GRUModule)
    batch = played(loss.value_network)
    agent.update(agent.init(KEY), batch, KEY)
    assert "forward" not in vars(loss.value_network[0])
    assert_same(played(loss.value_network), batch)


def test_what_cannot_work_is_refused():
    agent, _, loss = q_agent(GRUModule)
    with pytest.raises(ta.InputError, match="learns from sequences"):
        agent.update(agent.init(KEY), played(loss.value_network).reshape(-1), KEY)
    with pytest.raises(ta.InputError, match="bidirectional"):
        q_agent(GRUModule, bidirectional=True)
    bodies = [ta.networks.Recurrent(ta.networks.Trunk(ENV)) for _ in range(2)]
    actor = ta.networks.stochastic_actor(ENV, bodies[0])
    loss = ClipPPOLoss(actor, ta.networks.value_critic(ENV, bodies[1]))
    with pytest.raises(ta.InputError, match="Two modules keep their state in 'recurrent_state'"):
        ta.compose(env=ENV, policy=actor, loss=loss, optimizer=ta.optim.sgd(1), weights="fresh")
