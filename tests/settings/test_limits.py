"""Absurd sizes are refused by name, and costs grow no faster than the job. Nothing is timed."""

import contextlib
import importlib
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trl_agents as ta

from helpers import KEY, assert_close, assert_same, small
from toy_envs import Counter

ROOM = 2 * 10**9
DQN, PPO = (f"train {name} CartPole-v1 --no-preset" for name in ("dqn", "ppo"))
SWEEP = 'agent = "dqn"\nenv = "CartPole-v1"\n'


@pytest.fixture
def capped():
    """Should a check be missing, the test fails, and the machine neither fills nor hangs."""
    if sys.platform != "linux":
        pytest.skip("needs a limit on the address space")
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + ROOM
    resource.setrlimit(
        resource.RLIMIT_AS, (cap if limits[1] < 0 else min(cap, limits[1]), limits[1])
    )
    handler = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("It was never refused."))
    signal.alarm(60)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, handler)
    resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.fixture
def refuses(cli, capped):
    def check(command, pattern):
        before = set(Path().iterdir())
        status, _, errors = cli(command)
        assert status == 2
        assert re.search(pattern, errors), errors
        assert set(Path().iterdir()) == before

    return check


def values(count):
    return ",".join(str(k / count) for k in range(1, count + 1))


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"{DQN} --seeds 1e9", "seeds"),
        (f"{DQN} --hidden 1e7", "hidden"),
        (f"{DQN} --threads 1e10", "threads"),
        (f"{PPO} --epochs 1e9", "epochs"),
        (f"{PPO} --minibatches 1e9", "minibatches"),
        ("train pqn CartPole-v1 --epochs 1e9", "epochs"),
        (f"{PPO} --rollout 1e9", "rollout"),
        (f"{DQN} --envs 1e9", "envs"),
        (f"{DQN} --workers 1e9", "workers"),
        (f"{DQN} --batch-size 1e9", "batch_size"),
        (f"{DQN} --updates 1e9", "updates"),
        (f"{DQN} --n-step 1e9", "n_step"),
        (f"{DQN} --eval-episodes 1e12", "eval_episodes"),
        ("train iddpg pure/simple_spread_v4 --env-kwargs N=1000000000", "N"),
        ("train iddpg pure/simple_tag_v4 --env-kwargs num_good=1000000000", "num_good"),
        ("train wgan . --env-kwargs size=1000000", "size"),
        ("benchmark dqn CartPole-v1 --populations 1000000000", "populations"),
    ],
)
def test_an_absurd_size_is_refused_by_name(refuses, command, name):
    refuses(command, rf"\b{name} must be at least \d and at most [\d,]+, not")


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        pytest.param(f"{DQN} --hidden {'8 ' * 5000}", "hidden takes at most 1,000", id="layers"),
        pytest.param(
            f"{DQN} --vary lr={values(999)} gamma={values(999)} tau={values(999)}",
            "at most 100,000 members, and vary gives 997,002,999",
            id="vary",
        ),
        *(
            pytest.param(f"{DQN} --env-kwargs a={'[' * n}{']' * n}", "may go 100 deep", id=str(n))
            for n in (500, 5000)
        ),
        (f"{DQN} --seeds 1e5 --vary lr=1,2", "at most 100,000 members"),
        (f"{DQN} --hidden 1e5 1e5", r"networks of dqn with hidden=\(100000,100000\)"),
        ("train bicnet pure/simple_spread_v4 --hidden 1e5", "networks of bicnet with hidden"),
        (f"{DQN} --seeds 1e5 --hidden 900 900 --buffer-size 9", r"state, for each of 100,000 mem"),
        (f"{DQN} --seeds 1e4", "buffer_size 100,000, for each of 10,000 members"),
        (f"{DQN} --seeds 1e3 --envs 1e5", "envs = 100,000, for each of 1,000 members"),
        (f"{DQN} --seeds 1e3 --buffer-size 9 --eval-episodes 1e6", "eval_episodes = 1,000,000"),
        (f"{DQN} --batch-size 1e7", "batch_size 10,000,000, in layers of 130 units"),
        (f"{PPO} --envs 1e4 --rollout 1e6", "rollout of 1,000,000 steps with envs = 10,000"),
        (f"{PPO} --epochs 1e4 --minibatches 512", "10,000 epochs .* of 512 minibatches"),
        (f"{PPO} --epochs 1e4 --rollout 1e4", "80,000 rows for each of 10,000 epochs"),
    ],
)
def test_sizes_that_are_absurd_together_are_refused_by_name(refuses, command, pattern):
    refuses(command, pattern)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("trials = 1e9\nrandom.lr = { low = 0, high = 1 }", "trials must be .* at most 100,000"),
        ("episodes = 1e12", "episodes must be .* at most"),
        (
            "".join(f"grid.{name} = [{values(1000)}]\n" for name in ("lr", "gamma", "tau")),
            "at most 100,000 trials, and this one's grid has 1,000,000,000 points",
        ),
        (
            f"trials = 1e5\ngrid.tau = [{values(1000)}]\nrandom.lr = {{ low = 0, high = 1 }}",
            "1,000 points, each with 100,000 random trials",
        ),
    ],
    ids=["trials", "episodes", "grid", "both"],
)
def test_an_absurd_sweep_is_refused(refuses, text, pattern):
    Path("sweep.toml").write_text(SWEEP + text)
    refuses("sweep sweep.toml", pattern)


def test_absurd_sizes_from_python(capped):
    agent, data = small("dqn"), torch.rand(8, 2)
    for pattern, call in {
        "hidden takes at most": lambda: ta.dqn("CartPole-v1", hidden=range(1, 10**12)),
        "vary gives": lambda: ta.train(agent, "CartPole-v1", vary={"lr": range(10**12)}),
        "episodes must be": lambda: ta.evaluate(agent, agent.init(KEY), "CartPole-v1", 10**12),
        r"epochs \(repeat\)": lambda: ta.Phase(None, None, ta.optim.adam(), repeat=10**9),
        "critic_steps must be": lambda: ta.wgan(data, critic_steps=10**9),
        "with channels=9000": lambda: ta.wgan(torch.rand(2, 1, 64, 64), channels=9000),
        "batch_size 10,000,000": lambda: ta.train(ta.wgan(data), data, batch_size=10**7),
        "envs = 10,000,000": lambda: ta.training(small("a2c"), "pure/CartPole-v1", envs=10**7),
        "rollout of 10,000,000": lambda: ta.train(
            small("a2c"), "CartPole-v1", memory=ta.memory.Rollout(10**7)
        ),
    }.items():
        with pytest.raises(ta.InputError, match=pattern):
            call()


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        f"{DQN} --hidden 2048 1024 --batch-size 1024",
        f"{DQN} --buffer-size 1e7 --n-step 1000 --prioritized",
        "train ppo pure/CartPole-v1 --envs 4096 --rollout 16 --epochs 1",
    ],
)
def test_large_real_sizes_fit_under_the_same_cap(cli, capped, command):
    status, _, errors = cli(f"{command} --steps 1 --backend traced --eval-every 0 --threads 1")
    assert status == 0, errors


def test_the_docs_state_the_limit_of_each_setting():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    rows = re.findall(r"^\|(.*)\| ([\d,]+) \|$", page, re.MULTILINE)
    stated = {(name, most) for names, most in rows for name in re.findall(r"`(\w+)`", names)}
    naming, run, search = (
        importlib.import_module(f"trl_agents.{name}")
        for name in ("_base.naming", "_settings.run", "_tools.sweep.search")
    )
    schemas = [run.RunSettings.schema(), search.SweepSettings.schema()]
    schemas += [getattr(ta, name).schema for name in naming.SHIPPED_RECIPES]
    declared = {
        (name, f"{about.high:,}")
        for schema in schemas
        for name, about in schema.declarations.items()
        if (about.high or 0) > 1
    }
    assert len(declared) > 10
    assert declared - stated == set()


@pytest.mark.slow
def test_the_graph_stops_growing_with_n_step(monkeypatch):
    create, nodes = torch.fx.Graph.create_node, {}

    def counting(*args, **kwargs):
        nodes[steps] = nodes.get(steps, 0) + 1
        return create(*args, **kwargs)

    monkeypatch.setattr(torch.fx.Graph, "create_node", counting)
    for steps in (20, 100):
        ta.train(small("dqn"), "CartPole-v1", steps=1, n_step=steps, backend="traced")
    assert nodes[100] <= 1.05 * nodes[20]


@pytest.mark.parametrize("steps", [9, 10, 17, 30])
def test_a_long_return_is_the_plain_sum(steps):
    replay, gamma, ends = ta.memory.Replay(n_step=steps, batch_size=300), 0.9, (39, 44)

    def row(k):
        after = {"reward": torch.tensor([[k + 1.0]]), "done": torch.tensor([[k in ends]])}
        return TensorDict(next=after, batch_size=[1])

    state = replay.init(row(0))
    for k in range(60):
        state = replay.add(state, row(k))
    batch = replay.sample(state, KEY, {"gamma": torch.tensor(gamma)})
    for first, found in zip(batch["index"].tolist(), batch, strict=True):
        taken = min(steps, *(end + 1 - first for end in (*ends, 59) if end >= first))
        total = sum(gamma**k * (first + k + 1) for k in range(taken))
        assert found["steps_to_next_obs"] == taken
        assert found["next", "reward"].item() == pytest.approx(total, rel=1e-5)


class Touched(TorchDispatchMode):
    """Counts the numbers that torch reads and writes. Indexing touches only the rows it names."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        touched = {"index.Tensor": result, "index_put_.default": args[1:]}.get(
            func.__name__, () if func.is_view else (args, result)
        )
        self.count += sum(x.numel() for x in tree_leaves(touched) if isinstance(x, torch.Tensor))
        return result


@pytest.mark.slow
def test_a_prioritized_step_costs_about_the_same_in_a_larger_replay():
    def touched(capacity):
        counter, stack = Touched(), contextlib.ExitStack()

        def between_logs(rows):
            return stack.enter_context(counter) if rows[0]["step"] == 10 else stack.close()

        settings = {"steps": 20, "warmup": 4, "log_every": 10, "backend": "traced"}
        with stack:
            ta.train(
                small("dqn"),
                "CartPole-v1",
                buffer_size=capacity,
                prioritized=True,
                callback=between_logs,
                **settings,
            )
        return counter.count

    assert 0 < touched(10_000_000) < 2 * touched(1_000_000) < 4 * touched(100_000)


@pytest.mark.parametrize("capacity", [1, 50, 1_200, 5_000, 1_100_000])
def test_a_key_picks_the_rows_that_plain_running_totals_give(capacity):
    replay = ta.memory.Replay(buffer_size=capacity, prioritized=True, batch_size=500)
    rows = TensorDict(next={"done": torch.zeros(min(capacity, 3_000), 1)}, batch_size=[])
    rows.batch_size = rows["next", "done"].shape[:1]
    state = replay.init(rows)
    for _ in range(2):  # with repeated rows, and in the smaller replays round the ring
        state = replay.add(state, rows)
        index = torch.randint(len(rows), (700,))
        errors = TensorDict(td_error=torch.rand(700) ** 9)
        state = replay.revised(state, TensorDict(index=index), errors)
    side = round(len(state["priority"]) ** 0.5)
    square = state["priority"].double().reshape(side, side)

    def pick(weights, share):
        totals = weights.cumsum(0)
        return int(torch.searchsorted(totals, share * totals[-1]))

    expected = []
    for first, second in (1 - ta.random.uniform(KEY, (2, 500))).T:
        line = pick(square.sum(1), first)
        expected.append(line * side + pick(square[line], second))
    assert replay.sample(state, KEY, {})["index"].tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["traced", pytest.param("compiled", marks=pytest.mark.long)])
def test_priorities_and_long_returns_resume_exactly_and_as_eager_gives(backend, tmp_path):
    def train(steps, **more):
        options = {"prioritized": True, "n_step": 12, "buffer_size": 1_100, "seeds": 2, "envs": 4}
        settings = {"warmup": 40, "update_every": 8, "eval_every": 0, "backend": backend}
        agent = small("dqn")
        return ta.train(agent, "CartPole-v1", steps=steps, **options | settings | more)

    whole = train(120)
    train(80, out=tmp_path)
    assert_same(ta.resume(tmp_path, steps=120).state, whole.state)
    assert_close(whole.state, train(120, backend="eager").state, atol=2e-4)


def test_a_sweep_is_planned_in_line_with_its_trials(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # so it stops where the jobs would start

    def calls(trials):
        Path("s.toml").write_text(f"{SWEEP}trials = {trials}\nrandom.lr = {{low = 0, high = 1}}")
        count = 0

        def note(frame, event, argument):
            nonlocal count
            count += event == "call"

        sys.setprofile(note)
        try:
            errors = cli("sweep s.toml --ray auto")[2]
        finally:
            sys.setprofile(None)
        assert re.search(r"\d+ trials in \d+ runs.*needs ray", errors, re.DOTALL)
        return count

    calls(1)  # which imports
    assert calls(3_000) <= 10 * calls(300)


def test_a_sweep_still_drops_repeated_trials(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    Path("s.toml").write_text(
        f"{SWEEP}[grid]\nhidden = [[8], 8, [8, 8]]\nenv_kwargs = [{{a=[1], b=2}}, {{b=2, a=[1]}}]"
    )
    assert "2 trials in 2 runs" in cli("sweep s.toml --ray auto")[2]


@pytest.mark.slow
def test_a_report_reads_each_row_a_few_times(capsys):
    from trl_agents._cli.report import report

    class Counted(dict):
        reads = 0

        def __getitem__(self, name):
            Counted.reads += 1
            return super().__getitem__(name)

    settings = {"steps": 6, "log_every": 3, "buffer_size": 6, "backend": "traced"}
    run = ta.train(small("dqn", Counter), Counter, seeds=40, **settings)
    run.metrics[:] = (
        Counted(row, **{"return": row["member"] + row["step"]}) for row in run.metrics
    )
    report(run)
    lines = capsys.readouterr().out.splitlines()[1:]
    assert lines == [f"seed {k}: training return {k + 6}.0" for k in range(40)]
    assert Counted.reads <= 3 * len(run.metrics)
