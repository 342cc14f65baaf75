"""Other threads see stock torch and TorchRL, and threads that use us get what they get alone."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, composite_lp_aggregate, set_composite_lp_aggregate
from torch import nn
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.distributions import Categorical, Normal
from torchrl.envs import PendulumEnv
from torchrl.envs.utils import exploration_type
from torchrl.modules import QValueActor, recurrent_mode
from torchrl.objectives import DQNLoss, SoftUpdate, hold_out_net, ppo

import trl_agents as ta
from trl_agents._python_state.code_names import untraced
from trl_agents._torch.precision import networks_in_bfloat16

from helpers import BACKENDS, KEY, assert_same, batch_for, observe, quick, small

PATIENCE = 600  # seconds, after which a thread is taken to be stuck
STOCK_COMPILE = torch.compile


def started(job):
    future = Future()

    def run():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def elsewhere(job):
    return started(job).result(PATIENCE)


def together(*jobs):
    barrier, interval = threading.Barrier(len(jobs)), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        futures = [started(lambda job=job: (barrier.wait(), job())[1]) for job in jobs]
        return [future.result(PATIENCE) for future in futures]
    finally:
        sys.setswitchinterval(interval)


def in_new_process(function, *args, **variables):
    """A crash or a deadlock ends only that one."""
    here = Path(__file__)
    path = os.pathsep.join(map(str, [Path(ta.__file__).parents[1], here.parent, here.parents[1]]))
    program = f"import {here.stem} as tests; tests.{function.__name__}(*{args!r}); print('passed')"
    done = subprocess.run(
        [sys.executable, "-P", "-c", program],
        env=os.environ | {"PYTHONPATH": path} | variables,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    print(done.stderr)  # whole, for the report of a failure
    return done.returncode, done.stdout.strip()


@untraced
class Aside:
    """A function that may keep notes in a trace."""

    def __init__(self, function):
        self.function = function

    def __call__(self):
        self.function()


def agent_that_calls(visit):
    """Its network calls whatever is in the list `visit`."""

    class Network(nn.Linear):
        def forward(self, x):
            for call in visit:
                call()
            return super().forward(x)

    policy = QValueActor(Network(4, 2), in_keys=["observation"], action_space="categorical")
    loss = DQNLoss(policy, action_space="categorical")
    return ta.compose(
        env="CartPole-v1",
        policy=policy,
        loss=loss,
        updater=SoftUpdate(loss, tau=0.1),
        optimizer=ta.optim.adam(1e-3),
        weights="fresh",
    )


def refuses(call):
    with contextlib.suppress(ValueError):
        call()
        return False
    return True


def what_a_thread_sees():
    layer = nn.Linear(1, 1, bias=False, device="meta")
    with hold_out_net(layer):
        held = "weight" in dict(layer.named_parameters()), layer.weight.requires_grad
    return {
        "torch.compile": torch.compile is STOCK_COMPILE,
        "bad scale": refuses(lambda: Normal(0.0, -1.0)),
        "bad sample": refuses(lambda: Categorical(torch.ones(2)).log_prob(torch.tensor(0.5))),
        "compiling": ppo.is_dynamo_compiling(),
        "held out": held,
        "modes": (exploration_type(), recurrent_mode(), composite_lp_aggregate()),
        "hooks": nn.modules.module._has_any_global_hook(),
        "cache": (cache_dir(), os.environ["TORCHINDUCTOR_CACHE_DIR"]),
    }


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_another_thread_sees_stock_behaviour_while_we_act_and_update(backend, precision):
    graphs, runs, seen = [], [], []

    def counting(graph, _):
        graphs.append(graph)
        return lambda *args: (runs.append(1), graph(*args))[1]

    compiled = torch.compile(lambda x: x * 2, backend=counting)

    def look():
        return what_a_thread_sees(), compiled(torch.ones(1)).item()

    def visit():
        with set_composite_lp_aggregate(not composite_lp_aggregate()):  # as a loss may
            seen.append(elsewhere(look))

    before, agent = look(), agent_that_calls(visits := [])
    agent = agent.in_bfloat16() if precision == "bfloat16" else agent
    state = agent.init(KEY)
    visits.append(Aside(visit))
    ta.jit(agent.act, backend)(state, observe([0.0] * 4), KEY)
    ta.jit(agent.update, backend)(state, batch_for("dqn"), KEY)
    assert len(seen) >= 3
    assert [*seen, look()] == [before] * (len(seen) + 1)
    assert (len(graphs), len(runs)) == (1, len(seen) + 2)
    torch._dynamo.reset()


@pytest.mark.slow
def test_stock_code_still_compiles_to_one_graph():
    with networks_in_bfloat16():  # from its first use on, all modules pass through us
        pass
    network = TensorDictModule(nn.Linear(2, 2), ["x"], ["y"])

    def function(x):
        y = network(TensorDict(x=x))["y"]
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        return Normal(y, 1.0).log_prob(x), ppo.is_dynamo_compiling(), recurrent_mode()

    found = torch.compile(function, backend="eager", fullgraph=True)(torch.ones(2))
    torch.testing.assert_close(found[0], function(torch.ones(2))[0])
    assert found[1:] == (True, None)


def test_another_thread_compiles_only_once_our_trace_is_over():
    others = []

    @Aside
    def start_another():
        compiled = torch.compile(lambda x: x.sin() + 1, backend="aot_eager", fullgraph=True)
        others.append(started(lambda: compiled(torch.zeros(2))))
        assert elsewhere(lambda: torch._dynamo.convert_frame.compile_lock.acquire(False)) is False

    def function(x):
        start_another()
        return x + 1

    assert ta.jit(function, "traced")(torch.ones(1)).item() == 2
    assert others[0].result(PATIENCE).tolist() == [1, 1]


@pytest.mark.slow
def test_another_thread_keeps_its_cache_kernels_and_draws_while_we_compile(monkeypatch):
    from torch._inductor import async_compile, codecache, config
    from torch._inductor.graph import GraphLowering

    def look():
        with config.patch(compile_threads=1):
            kernel = async_compile.AsyncCompile().cpp_pybinding([], "")
        return what_a_thread_sees(), codecache.cache_dir(), kernel

    def lowering(graph, *args):
        seen.append(elsewhere(look))
        drawn.append(elsewhere(lambda: torch.rand(2)))
        return stock(graph, *args)

    seen, drawn, stock = [], [], GraphLowering.run
    monkeypatch.setattr(GraphLowering, "run", lowering)
    monkeypatch.setattr(codecache.CppPythonBindingsCodeCache, "load_pybinding", lambda *_: "built")
    before, new = look(), int.from_bytes(os.urandom(3))  # so that no cache has it
    assert ta.jit(lambda x: x + new, "compiled")(torch.tensor([1])).item() == new + 1
    assert [*seen, look()] == [before] * 2
    found = torch.cat([*drawn, torch.rand(2)])
    assert torch.equal(found, torch.rand(4, generator=torch.Generator().manual_seed(0)))


def test_making_an_agent_and_its_weights_leaves_other_threads_their_draws():
    drawn = []

    def initialize(module):
        drawn.append(elsewhere(lambda: torch.rand(())))
        if isinstance(module, nn.Linear):
            module.reset_parameters()

    def state(weights):
        policy = QValueActor(layer, in_keys=["observation"], action_space="categorical")
        loss = DQNLoss(policy, action_space="categorical", delay_value=False)
        parts = {"policy": policy, "loss": loss, "optimizer": ta.optim.adam(1e-3)}
        return ta.compose(env="CartPole-v1", weights=weights, **parts).init(KEY)["params"]

    layer = nn.Linear(4, 2)
    alone = state(lambda module: module.reset_parameters() if type(module) is nn.Linear else None)
    torch.manual_seed(1)
    assert_same(state(initialize), alone)
    found = torch.stack([*drawn, torch.rand(())])
    assert torch.equal(found, torch.rand(len(found), generator=torch.Generator().manual_seed(1)))


def seeding_itself():
    with torch.random.fork_rng([]):
        own = torch.manual_seed(5)
        inner = [torch.rand(3), torch.rand(3, generator=own), torch.tensor(torch.initial_seed())]
    return torch.cat([*map(torch.atleast_1d, inner), torch.rand(3)])


DRAWS = [
    seeding_itself,
    lambda: torch.randn(40),
    lambda: torch.randint(2, 9, (5,)),
    lambda: torch.randperm(7),
    lambda: torch.rand_like(torch.ones(3)),
    lambda: torch.rand(3, out=torch.empty(3)),
    lambda: torch.normal(torch.ones(3), 2.0),
    lambda: torch.empty(5).random_(1, 9),
    lambda: torch.poisson(torch.full((3,), 9.0)),
    lambda: torch.poisson(torch.full((3,), 9.0), torch.Generator().manual_seed(8)),
    lambda: torch.rand(3, generator=torch.default_generator),
    lambda: torch.distributions.Beta(2.0, 3.0).sample((3,)),
    lambda: torch.native_dropout(torch.ones(20), 0.5, True)[0],
    lambda: nn.functional.dropout(torch.ones(20)),
    lambda: nn.functional.rrelu(-torch.ones(5), training=True),
    lambda: nn.init.orthogonal_(torch.empty(3, 3)),
    lambda: nn.init.trunc_normal_(torch.empty(9)),
]


def test_a_private_generator_draws_what_torchs_own_does():
    from trl_agents._torch import generators

    torch.manual_seed(3)
    expected, before = [draw() for draw in DRAWS], torch.get_rng_state()
    with generators.private(3):
        found = [draw() for draw in DRAWS]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_run_keeps_its_count_of_threads_to_itself():
    counts, agent = [], agent_that_calls(visits := [])
    visits.append(
        lambda: counts.append((torch.get_num_threads(), elsewhere(torch.get_num_threads)))
    )
    before = torch.get_num_threads(), elsewhere(torch.get_num_threads)
    ta.train(agent, "CartPole-v1", steps=4, threads=3, backend="eager", **quick("dqn"))
    assert counts[-1] == (3, before[1])
    assert (torch.get_num_threads(), elsewhere(torch.get_num_threads)) == before


def first_calls(backend):
    layer, x = nn.Linear(3, 3).requires_grad_(False), torch.randn(2, 3)

    def function(x):
        for _ in range(20):
            x = layer(x).tanh()
        return x

    one, other = ta.jit(function, backend), ta.jit(lambda x: -function(x), backend)
    found = together(lambda: one(x), lambda: one(2 * x), lambda: other(x))
    torch.testing.assert_close(found, [function(x), function(2 * x), -function(x)])


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_threads_make_the_first_call_of_a_jitted_function(backend, tmp_path):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert in_new_process(first_calls, backend, **cache) == (0, "passed")


def learning(agent, name, backend, seed):
    act, update = ta.jit(agent.act, backend), ta.jit(agent.update, backend)
    state, batch = agent.init(ta.random.key(seed)), batch_for(name, seed)
    for step in range(5):
        state, chosen = act(state, batch.select("observation"), ta.random.key(step))
        state, _ = update(state, batch, ta.random.key(step))
    return {"state": state, "action": chosen["action"]}


def training(agent, name, backend, seed):
    env = {"dqn": "pure/CartPole-v1", "ppo": "CartPole-v1", "sac": "Pendulum-v1"}[name]
    settings = {"seed": seed} | ({"seeds": 2, "threads": 2} if backend == "compiled" else {})
    return ta.train(agent, env, steps=24, backend=backend, **settings, **quick(name)).state


def at_once(work, backend, *names):
    agents = {name: small(name) for name in names}
    jobs = [
        lambda seed=seed, name=name: globals()[work](agents[name], name, backend, seed)
        for seed, name in enumerate(names)
    ]
    before = what_a_thread_sees(), torch.get_rng_state().tolist()
    for found, job in zip(together(*jobs), jobs, strict=True):
        assert_same(found, job())
    assert (what_a_thread_sees(), torch.get_rng_state().tolist()) == before
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


@pytest.mark.slow(but=["eager-training"])
@pytest.mark.parametrize("work", ["learning", "training"])
@pytest.mark.parametrize(
    "backend", ["eager", "traced", pytest.param("compiled", marks=pytest.mark.long)]
)
def test_threads_get_what_they_get_alone_on_one_agent_and_on_two(work, backend, tmp_path):
    names = ("dqn", "dqn", "ppo") if backend != "eager" else ("sac", "sac", "dqn", "ppo")
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert in_new_process(at_once, work, backend, *names, **cache) == (0, "passed")


@pytest.mark.slow
def test_runs_on_torchrl_environments_that_draw_get_what_they_get_alone():
    def run(seed):
        env = PendulumEnv()
        settings = {"steps": 12, "envs": 1, "rollout": 4, "seed": seed, "backend": "eager"}
        return ta.train(small("a2c", env), env, **settings).state

    for seed, found in enumerate(together(lambda: run(0), lambda: run(1))):
        assert_same(found, run(seed))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_process_that_is_forked_while_another_thread_acts_can_act():
    inside, forking, agent = threading.Event(), threading.Event(), agent_that_calls(visits := [])
    state, step = agent.init(KEY), observe([0.0] * 4)
    visits.append(lambda: (inside.set(), forking.wait(PATIENCE)))
    os.register_at_fork(before=forking.set)
    acting = started(lambda: agent.act(state, step, KEY))
    assert inside.wait(PATIENCE)
    fork = multiprocessing.get_context("fork")
    (child := fork.Process(target=agent.act, args=(state, step, KEY), daemon=True)).start()
    child.join(60)
    child.kill()
    acting.result(PATIENCE)
    assert child.exitcode == 0
