"""`precision="bfloat16"`: what is rounded, what isn't, and that runs still hold together."""

import threading

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._torch.precision import networks_in_bfloat16
from trl_agents._torch.tree import by_path

from helpers import (
    KEY,
    TASKS,
    assert_close,
    assert_same,
    batch_for,
    last_checkpoint,
    quick,
    small,
    stored,
)
from pure_envs import Walk

ROUNDED = {"precision": "bfloat16"}
CARTPOLE = "pure/CartPole-v1"


@pytest.fixture(autouse=True)
def _as_if_the_processor_had_it(monkeypatch):
    found = dict(torch.cpu.get_capabilities())
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found | {"bf16": True})


class Products(TorchDispatchMode):
    """Notes the type of each matrix product and convolution."""

    def __init__(self):
        super().__init__()
        self.kinds = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"):
            self.kinds.append(args[1].dtype)
        return func(*args, **kwargs or {})


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        return torch.einsum("bik,bjk->bij", x @ self.weight, x)


def rounded(x):
    return x.bfloat16().float()


def outputs_and_gradients(module, x):
    x = x.clone().requires_grad_()
    y = module(x)
    y = (y[0] if isinstance(y, tuple) else y).float()
    slopes = torch.linspace(-1, 1, y.numel()).reshape(y.shape)
    return [y, *torch.autograd.grad(y, [x, *module.parameters()], slopes)]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(6, 5, bias=False), (3, 2, 6)),
        (lambda: nn.Conv1d(3, 4, 2, bias=False), (2, 3, 6)),
        (lambda: nn.Conv2d(4, 6, 3, 2, groups=2, bias=False), (2, 4, 7, 7)),
        (lambda: nn.ConvTranspose2d(3, 4, 3, 2, bias=False), (2, 3, 4, 4)),
    ],
)
def test_a_layer_and_its_gradients_are_those_of_autocast(make, shape):
    layer, x = make(), torch.randn(shape)
    with networks_in_bfloat16():
        found = outputs_and_gradients(layer, x)
    with torch.autocast("cpu", torch.bfloat16):
        expected = outputs_and_gradients(layer, x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not torch.equal(found[0], layer(x))


@pytest.mark.parametrize(
    "make",
    [
        Attention,
        lambda: nn.GRU(6, 4),
        lambda: nn.Conv1d(3, 4, 2),
        lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0),
    ],
)
def test_other_networks_round_every_product_and_give_float32(make):
    network, x = make(), torch.randn(2, 3, 6)
    with networks_in_bfloat16(), Products() as seen:
        found = outputs_and_gradients(network, x)
    assert set(seen.kinds) == {torch.bfloat16}
    torch.testing.assert_close(found, outputs_and_gradients(network, x), rtol=0.1, atol=0.1)


def test_a_network_in_a_scan_or_a_jit_is_rounded_only_while_that_is_asked():
    class Twice(nn.Linear):
        def forward(self, x):
            return ta.scan(lambda x, _: (layer(x), None), x, length=2)[0]

    def formula(x):
        return rounded(rounded(x) @ rounded(layer.weight).T) + layer.bias

    layer, x, elsewhere = nn.Linear(4, 4).requires_grad_(False), torch.randn(3, 4), []
    jitted = ta.jit(lambda x: layer(x), "traced")
    plain = jitted(x)
    with networks_in_bfloat16():
        looped, once = Twice(1, 1)(x), jitted(x)
        thread = threading.Thread(target=lambda: elsewhere.append(layer(x)))
        thread.start()
        thread.join()
    torch.testing.assert_close([once, looped], [formula(x), formula(formula(x))])
    torch.testing.assert_close([jitted(x), layer(x), *elsewhere], [plain] * 3)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_nothing_stays_rounded_after_a_network_raises(error):
    class Failing(nn.Linear):
        def forward(self, x):
            raise error

    with pytest.raises(error), networks_in_bfloat16():
        Failing(1, 1)(torch.ones(1))
    assert torch.tensor([[1.001]]) @ torch.ones(1, 1) == 1.001


def test_an_update_of_dqn_follows_the_formula():
    agent = small("dqn", hidden=(16,), optimizer="sgd", lr=0.5, double=False)
    state, batch = agent.init(KEY), batch_for("dqn")
    weights = {name: x.clone().requires_grad_() for name, x in state["params"].items()}
    w1, b1, w2, b2 = (
        next(x for x in weights.values() if x.shape == shape)
        for shape in ((16, 4), (16,), (2, 16), (2,))
    )

    def q(x):
        hidden = ((x.bfloat16() @ w1.bfloat16().T).float() + b1).relu()
        return (hidden.bfloat16() @ w2.bfloat16().T).float() + b2

    after = batch["next"]
    best = q(after["observation"]).detach().amax(1, keepdim=True)
    target = after["reward"] + 0.99 * best * ~after["terminated"]
    loss = (q(batch["observation"]).gather(1, batch["action"][:, None]) - target).square().mean()
    loss.backward()
    expected = {name: (x - 0.5 * x.grad).detach() for name, x in weights.items()}

    new, metrics = agent.in_bfloat16().update(state, batch, KEY)
    assert_close(new["params"], expected, atol=1e-7)
    torch.testing.assert_close(metrics["loss"], loss.detach())
    assert (agent.update(state, batch, KEY)[1]["loss"] - loss).abs() > 1e-5


@pytest.mark.parametrize("name", TASKS)
def test_every_product_of_a_shipped_agent_is_rounded(name):
    agent, batch = small(name).in_bfloat16(), batch_for(name)
    state = agent.init(KEY)
    with Products() as seen:
        agent.act(state, batch.select("observation"), KEY)
        new, metrics = agent.update(state, batch, KEY)
    assert set(seen.kinds) == {torch.bfloat16}
    assert torch.bfloat16 not in {x.dtype for x in [*by_path(new).values(), *metrics.values()]}


@pytest.mark.slow
def test_the_products_of_a_loss_a_stage_an_optimizer_and_an_environment_are_exact():
    def exactly(x):  # bfloat16 would make this 1
        return (torch.full((1, 1), 1.001) @ torch.ones(1, 1)).sum() + 0 * x.detach().sum()

    class Weightless(nn.Module):
        def forward(self, x):
            return exactly(x)

    class Loss(nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.policy, self.helper = policy, Weightless()

        def forward(self, batch):
            q = self.policy(batch.select("observation"))["action_value"]
            return TensorDict(loss=q.mean(), of_loss=exactly(q), of_helper=self.helper(q))

    class Optimizer:
        def init(self, weights):
            return torch.zeros(())

        def update(self, weights, gradients, state, hyper):
            return weights, exactly(state)

    class Env(Walk):
        def step(self, state, action, key):
            state, observation, _, terminated = super().step(state, action, key)
            return (
                state,
                observation,
                exactly(layer(torch.ones(1))) * layer(torch.ones(1))[0],
                terminated,
            )

    def stage(state, batch, key):
        return state, batch, {"of_stage": exactly(batch["observation"])}

    layer = nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(1.001)
    policy = ta.networks.q_actor(Env(), ta.networks.Trunk(Env(), (4,)))
    phases = [ta.Stage(stage), ta.Phase("loss", None, Optimizer())]
    agent = ta.compose(env=Env(), policy=policy, loss=Loss(policy), phases=phases, weights="fresh")
    run = ta.train(agent, Env(), steps=4, warmup=2, batch_size=2, backend="traced", **ROUNDED)
    (kept,) = (x for x in by_path(run.state["optimizers"]).values() if x.is_floating_point())
    found = [run.metrics[-1][f"of_{part}"] for part in ("loss", "helper", "stage")]
    assert [*found, kept.item()] == pytest.approx([1.001] * 4, abs=1e-5)
    assert stored(run)["next", "reward"].flatten().tolist() == pytest.approx([1.001**2] * 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("dqn", "traced"),
        ("dqn", "compiled"),
        pytest.param("sac", "compiled", marks=pytest.mark.long),
    ],
)
def test_a_member_on_any_backend_learns_what_it_would_alone_and_eagerly(name, backend):
    agent, env = small(name, optimizer="sgd", lr=0.01), f"pure/{TASKS[name]}"
    settings = {"steps": 16, **quick(name)}
    run = ta.train(agent, env, seeds=2, backend=backend, **settings, **ROUNDED)
    alone = ta.train(agent, env, seed=1, backend="eager", **settings, **ROUNDED)
    plain = ta.train(agent, env, seed=1, backend="eager", **settings)
    # Kernels differ in float32's last place, which now and then tips a rounding to bfloat16.
    atol = 1e-6 if backend == "traced" else 3e-3
    assert_close(run.state[1]["params"], alone.state["params"], atol=atol)
    assert plain.metrics[-1]["loss" if name == "dqn" else "loss_qvalue"] != pytest.approx(
        alone.metrics[-1]["loss" if name == "dqn" else "loss_qvalue"], rel=1e-5
    )


@pytest.mark.slow
def test_training_takes_the_steps_of_train():
    agent, settings = small("a2c"), quick("a2c") | ROUNDED
    training = ta.training(agent, CARTPOLE, **settings)
    with Products() as seen:
        state = training.step(training.init(KEY))[0]
    assert set(seen.kinds) == {torch.bfloat16}
    run = ta.train(agent, CARTPOLE, steps=8, backend="eager", **settings)
    assert_same(state["agent", "params"], run.state["params"])


@pytest.mark.slow
def test_a_team_is_rounded():
    env = "pure/simple_spread_v4"
    agent = ta.bicnet(env, preset=False, hidden=(8,))
    training = ta.training(agent, env, warmup=0, batch_size=2, update_every=1, **ROUNDED)
    state = training.init(KEY)
    with Products() as seen:
        metrics = training.step(state)[1]
    assert metrics["updates"] == 1
    assert set(seen.kinds) == {torch.bfloat16}


@pytest.mark.slow
def test_the_flag_is_stored_and_a_resume_is_exact(cli, tmp_path):
    command = "train dqn CartPole-v1 --hidden 8 --warmup 10 --backend traced --eval-every 0"
    command += " --no-preset"  # whose schedules would depend on the steps
    for steps, out in ((30, "whole"), (20, "parts")):
        assert cli(f"{command} --precision bfloat16 --steps {steps} --out {out}")[0] == 0
    assert 'precision = "bfloat16"' in (tmp_path / "parts/config.toml").read_text()
    with pytest.raises(ta.InputError, match="precision"):
        ta.resume("parts", steps=30, precision="float32")
    run = ta.resume("parts", steps=30)
    whole, parts = (last_checkpoint(tmp_path / name).read_bytes() for name in ("whole", "parts"))
    assert whole == parts
    assert cli(f"{command} --steps 30 --out plain")[0] == 0
    assert (ta.load("plain")["params"] != run.state["params"]).any()


def test_another_precision_is_refused():
    with pytest.raises(ta.InputError, match=r"precision.*bfloat16"):
        ta.train(small("dqn"), CARTPOLE, precision="float16")


def test_a_processor_without_the_instructions_honours_it_and_says_so_once(monkeypatch):
    agent, settings = small("dqn"), {"steps": 12, "backend": "eager", **quick("dqn"), **ROUNDED}
    expected = ta.train(agent, CARTPOLE, **settings)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    with pytest.warns(Notice, match="no bfloat16 instructions") as said:
        run = ta.train(agent, CARTPOLE, eval_every=6, eval_episodes=1, **settings)
    assert sum(issubclass(x.category, Notice) for x in said) == 1
    assert_same(run.state, expected.state)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "env", "steps", "least"),
    [("ppo", CARTPOLE, 60_000, 400), ("sac", "pure/Pendulum-v1", 10_000, -300)],
)
def test_it_learns(name, env, steps, least):
    agent = getattr(ta, name)(env)
    run = ta.train(agent, env, steps=steps, **ROUNDED)
    assert ta.evaluate(agent, run.state, env, episodes=20).mean() > least
