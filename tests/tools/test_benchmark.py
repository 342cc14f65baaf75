"""The benchmark's method. No test here depends on how fast anything is."""

import functools
import importlib.util
import json
import statistics
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchrl.objectives import SoftUpdate

import trl_agents as ta
from trl_agents._cli import benchmark as benchmark_command
from trl_agents._run.machine import cores
from trl_agents._tools.benchmark import (
    baselines3,
    display,
    floor,
    learning,
    rl_tools,
    speed,
    stock_torchrl,
    turns,
    whole_process,
)
from trl_agents._tools.benchmark.contenders import Contender, line_up
from trl_agents._tools.benchmark.workloads import UnsupportedError

from helpers import TASKS, quick, small
from pure_envs import Walk

ONLY_TURNS = ("compile", "process", "score", "floor")
BRIEFLY = {"seconds": 0.01, "rounds": 1, "backend": "traced"}
needs_rltools = pytest.mark.skipif(not importlib.util.find_spec("rltools"), reason="no RLtools")


def workload_of(agent, env, **settings):
    return speed._workload(agent, env, settings)


def multiple(rows, name, peer):
    pairs = zip(rows[name]["rounds"], rows[peer]["rounds"], strict=True)
    return pytest.approx(statistics.median(ours / theirs for ours, theirs in pairs))


@pytest.mark.slow
def test_benchmark(cli):
    pytest.importorskip("matplotlib")
    brief = (
        "--seconds 0.1 --rounds 2 --score-seeds 2 --steps 40 --backend traced --hidden 8 --envs 2"
    )
    status, out, _ = cli(
        f"benchmark a2c CartPole-v1 {brief} --populations 2 --skip compile process "
        "--chart c.png --save r.json"
    )
    (result,) = json.loads(Path("r.json").read_text())["workloads"]
    rows = result["contenders"]
    assert (status, "steps/s" in out, Path("c.png").read_bytes()[1:4]) == (0, True, b"PNG")
    assert {"trl-agents", "trl-agents, 2 seeds", "TorchRL"} <= set(rows)
    assert all(len(row["rounds"]) == 2 and row["peak_megabytes"] > 0 for row in rows.values())
    assert len(rows["TorchRL"]["scores"]) == 2
    for name, curves in result["curves"].items():
        assert (curves["steps"], np.shape(curves["returns"])) == ([10, 20, 30, 40], (2, 4))
        assert (np.diff([0, *curves["seconds"]]) > 0).all()
        assert [row[-1] for row in curves["returns"]] == rows[name]["scores"]
        first = np.argmax(np.mean(curves["returns"], 0) >= result["target_return"])
        assert rows[name]["seconds_to_target"] == curves["seconds"][first]
    gaps = np.subtract(rows["trl-agents"]["scores"], rows["TorchRL"]["scores"])
    assert rows["trl-agents"]["score_difference"]["mean"] == pytest.approx(gaps.mean())
    for name in ("trl-agents", "trl-agents, 2 seeds"):
        ours, stock = rows[name]["rounds"], rows["TorchRL"]["rounds"]
        multiple = (ours[0] / stock[0] + ours[1] / stock[1]) / 2  # the median of two rounds
        assert rows[name]["times_torchrl"] == pytest.approx(multiple)
    # For each step: acting (4 x 8 + 8 x 2), then both networks forwards and backwards.
    assert 2 * 48 < result["floor"]["flops"] < 2 * 48 * 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "ddpg", "td3", "sac", "ppo"])
def test_benchmark_runs_every_agent_in_every_library(name):
    skip = (*ONLY_TURNS, "rltools")
    settings = quick(name) | ({} if name == "ppo" else {"update_every": 20})
    result = ta.benchmark(
        small(name), TASKS[name], seconds=0.01, rounds=1, skip=skip, backend="eager", **settings
    )
    assert {row.get("skipped") for row in result["contenders"].values()} == {None}


def test_a_recurrent_agent_races_stock_torchrl():
    agent, skip = small("ppo", recurrent="gru"), (*ONLY_TURNS, "rltools")
    result = ta.benchmark(agent, "CartPole-v1", skip=skip, **BRIEFLY, **quick("ppo"))
    assert result["workload"] == "recurrent ppo CartPole-v1"
    assert result["contenders"]["trl-agents"]["times_torchrl"] > 0


@pytest.mark.slow
def test_a_pure_environment_races_its_original_and_the_peers_on_that(cli):
    status, out, _ = cli(
        "benchmark a2c pure/CartPole-v1 --seconds 0.02 --rounds 3 --backend traced --hidden 8 "
        "--populations 2 --brief --skip compile sb3 --save r.json"
    )
    (result,) = json.loads(Path("r.json").read_text())["workloads"]
    rows, many = result["contenders"], "trl-agents, pure, 2 seeds"
    if cores() > 1:
        assert rows[f"{many}, 2 threads"]["times_one_thread"] == multiple(
            rows, f"{many}, 2 threads", many
        )
    del rows[f"{many}, 2 threads"]
    assert {name: row["environment"] for name, row in rows.items()} == {
        "trl-agents, pure": "pure",
        "trl-agents": "Gymnasium",
        "TorchRL": "Gymnasium",
        many: "pure",
        "trl-agents, 2 seeds": "Gymnasium",
    }
    assert (status, "trl-agents (pure)" in out, "trl-agents (Gymnasium)" in out) == (0, True, True)
    assert rows[many]["times_torchrl"] == multiple(rows, many, "TorchRL")
    assert rows[many]["times_original"] == multiple(rows, many, "trl-agents, 2 seeds")
    assert result.keys() == {"workload", "machine", "contenders", "floor"}
    for row in rows.values():
        env = 0 if row["environment"] == "pure" else result["floor"]["env"]
        least = result["floor"]["matrix"] + env
        assert row["share_of_floor"] == pytest.approx(least * row["steps_per_second"])


def test_an_environment_without_an_original_gets_our_row_and_reasons():
    result = ta.benchmark(small("dqn", Walk()), Walk(), skip=ONLY_TURNS, **BRIEFLY, **quick("dqn"))
    ours, *peers = result["contenders"].values()
    assert (ours["environment"], ours["steps_per_second"] > 0) == ("pure", True)
    assert peers
    assert all("has no original" in row["skipped"] for row in peers)


@pytest.mark.slow
def test_a_team_races_itself_and_torchrl_on_pettingzoo():
    pytest.importorskip("mpe2")
    env = "pure/simple_spread_v4"
    settings = {"envs": 4, "warmup": 8, "batch_size": 4, "update_every": 100}
    agent = ta.iddpg(env, hidden=(8,))
    rows = ta.benchmark(agent, env, skip=ONLY_TURNS, **BRIEFLY, **settings)["contenders"]
    assert rows["trl-agents"]["environment"] == "PettingZoo"
    assert rows["trl-agents, pure"]["times_original"] == multiple(
        rows, "trl-agents, pure", "trl-agents"
    )
    assert rows["trl-agents"]["times_torchrl"] == multiple(rows, "trl-agents", "TorchRL")


@pytest.mark.slow(but=["qmix"])
@pytest.mark.parametrize("name", ["mappo", "ippo", "qmix", "maddpg"])
def test_the_stock_loop_gives_a_groups_loss_whole_episodes_and_trains_it(name):
    mpe2 = pytest.importorskip("mpe2.simple_spread_v4")
    env = functools.partial(mpe2.parallel_env, max_cycles=4, continuous_actions=name != "qmix")
    passes = {"epochs": 1, "minibatches": 1} if "ppo" in name else {}
    agent = getattr(ta, name)(env, hidden=(8,), preset=False, **passes)
    settings = {"rollout": 50} if passes else {"warmup": 90, "update_every": 10, "batch_size": 100}

    def job():
        (learner,), seen = agent.learners.values(), []
        first = agent.init(ta.random.key(0))["groups", "agent", "params"]
        learner.learning.loss.register_forward_pre_hook(lambda _, x: seen.append(x[0].clone()))
        stock_torchrl.run(workload_of(agent, env, envs=2, **settings), 0, lambda *_: True)
        weights = learner.learning.inventory.originals
        return [x.numpy() for x in seen], [not x.equal(weights[n]) for n, x in first.items()]

    (batch,), moved = turns.once(job, 1)
    after = batch["next"]
    assert all(moved)
    assert (after["reward"] < 0).all()  # a reset's are 0
    assert not after["terminated"].any()
    assert after["reward"].shape == ((100, 1) if name == "qmix" else (100, 3, 1))
    assert name == "qmix" or 0.1 < after["done"].mean() < 0.4


def test_the_stock_loop_runs_stages_on_its_own_weights():
    def halve(state, batch, key):
        return state.set("params", state["params"] / 2), batch

    policy = ta.networks.q_actor("CartPole-v1", ta.networks.Trunk("CartPole-v1", (8,)))
    phases = [ta.Phase(None, None, ta.optim.sgd(0.0)), ta.Stage(halve, every=2)]
    loss = ta.losses.dqn_loss(policy)
    parts = {"loss": loss, "updater": SoftUpdate(loss, tau=0.1), "phases": phases}
    agent = ta.compose(env="CartPole-v1", policy=policy, weights="fresh", **parts)

    def job():
        stock_torchrl.run(workload_of(agent, "CartPole-v1", warmup=95), 0, lambda *_: True)
        return {x: agent.learning.inventory.originals[x].detach().numpy() for x in expected}

    expected = (agent.init(ta.random.key(0))["params"] / 4).numpy()  # after five updates
    torch.testing.assert_close(turns.once(job, 1), expected)


@pytest.mark.parametrize(
    ("settings", "alone", "many"),
    [({}, 1_000, 250), ({"backend": "eager"}, 100, 100), ({"log_every": 5_000}, 5_000, 5_000)],
)
def test_ours_logs_as_for_a_user(settings, alone, many):
    workload = workload_of(small("dqn"), "CartPole-v1", **settings)
    entries = line_up(workload, [32], (), "log_every" in settings)
    ours = [entries[name].workload.settings for name in ("trl-agents", "trl-agents, 32 seeds")]
    assert [s.log_every for s in ours] == [alone, many]


@pytest.mark.slow(but=["trl_agents._tools.benchmark.baselines3-sac-settings1-100-3"])
@pytest.mark.parametrize(
    ("name", "settings", "steps", "gradient_steps"),
    [
        ("dqn", {"warmup": 80, "update_every": 4}, 100, 5),
        ("sac", {"warmup": 90, "update_every": 10, "updates": 3}, 100, 3),
        ("ppo", {"envs": 2, "rollout": 4}, 16, 2 * 2 * 2),
        ("a2c", {"envs": 2, "rollout": 4}, 16, 2),
    ],
)
@pytest.mark.parametrize("peer", [stock_torchrl, baselines3])
def test_peers_do_our_work_at_their_best(peer, name, settings, steps, gradient_steps):
    pytest.importorskip("stable_baselines3")
    agent = small(name, **{"shared": True} if name == "a2c" else {})
    # Stable-Baselines3 ticks before it learns from a step, and TorchRL after.
    last = steps + (peer is baselines3)

    def job():
        stepped = []
        register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(optimizer))
        peer.run(workload_of(agent, TASKS[name], **settings), 0, lambda now, _: now >= last)
        groups = [group for optimizer in set(stepped) for group in optimizer.param_groups]
        torch.distributions.Normal(0.0, -1.0)  # which a check would refuse
        return {
            "steps": {stepped.count(optimizer) for optimizer in stepped},
            "weights": sum(x.numel() for group in groups for x in group["params"]),
            "fused": {group["fused"] for group in groups},
            "denormal": float(torch.tensor(torch.finfo(torch.float32).tiny) / 2),
        }

    weights = sum(x.numel() for x in agent.init(ta.random.key(0))["params"].values(True, True))
    expected = {"steps": {gradient_steps}, "weights": weights, "fused": {True}, "denormal": 0}
    assert turns.once(job, 1) == expected


@pytest.mark.slow
def test_torchrl_compiles_its_whole_update_and_can_lower_its_precision():
    agent = small("ddpg")
    tensors, loss = agent.learning.inventory, agent.learning.loss

    def job():
        moved, types = set(), set()

        def spy(function, **options):
            def call(*arguments, **keywords):
                before = {name: x.clone() for name, x in tensors.originals.items()}
                result = function(*arguments, **keywords)
                changed = [n for n, x in before.items() if not x.equal(tensors.originals[n])]
                moved.update(tensors.roles[name] for name in changed)
                return result

            return call

        torch.compile = spy
        loss.register_forward_hook(
            lambda *_: types.add((torch.ones(1, 1) @ torch.ones(1, 1)).dtype)
        )
        workload = workload_of(agent, "Pendulum-v1", warmup=97)
        stock_torchrl.run(workload, 0, lambda *_: True, compiled=True, precision="bfloat16")
        return moved, types

    assert turns.once(job, 1) == ({"params", "targets"}, {torch.bfloat16})


def test_a_turn_holds_whole_rounds_of_updates(monkeypatch):
    """A step takes a second, and every tenth is followed by 90 seconds of learning."""
    now, sent, asked = 0, [], iter([1, 150, None])
    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: now))

    def contender(tick):
        nonlocal now
        for steps in range(1, 1_000):
            now += 1 + 90 * (steps % 10 == 0)
            if tick(steps, None):
                return

    turns.in_turns(contender, 3, 10)(SimpleNamespace(send=sent.append, recv=asked.__next__))
    assert [rate for rate, _ in sent[1:]] == [0.1, 0.1]


@pytest.mark.slow
def test_a_contender_can_use_threads_after_its_caller_has():
    def work():
        return float(torch.ones(1_000_000).exp().log().sum().round())

    torch.set_num_threads(2)
    try:
        work()
    finally:
        torch.set_num_threads(1)
    process = turns.Apart(lambda _: work(), 2)
    try:
        assert process.pipe.poll(60)
        assert process.answer() == 1_000_000
    finally:
        process.close()


@pytest.mark.parametrize(("quickest", "share"), [(0.25, 0.6), (0.5, None)])
def test_the_floor_is_the_best_of_all_rounds_and_is_withdrawn_if_beaten(quickest, share, capsys):
    contender = Contender("TorchRL", None, workload_of(small("dqn"), "CartPole-v1"), "Gymnasium")
    row = {"rounds": [0.1, 0.2, quickest], "steps_per_second": 0.2, "peak_megabytes": 1}
    result = {"workload": "dqn", "contenders": {"TorchRL": row}}
    bests = [floor.Best(flops=10, rate=5, env=7), floor.Best(flops=10, rate=1, env=1)]
    speed.add_floor(result, {"TorchRL": contender}, bests, threads=1)  # 10 / 5 + 1 seconds
    display.print_table(result)
    assert row.get("share_of_floor") == (share and pytest.approx(share))
    assert ("floor" in result) == ("No floor" not in capsys.readouterr().out) == bool(share)


def test_whole_processes_of_dqn_get_the_same_networks_and_updates():
    tuned = whole_process.with_preset(workload_of(small("dqn"), "pure/CartPole-v1"))
    model = baselines3.model_for(tuned.on_original(), 0, tuned.settings.steps)
    names = ("batch_size", "learning_starts", "train_freq", "gradient_steps", "n_steps")
    assert (tuned.settings.steps, model["hidden"]) == (50_000, [64, 64])
    assert [model["options"][name] for name in names] == [64, 1_000, 2, 1, 10]


@pytest.mark.long
@pytest.mark.parametrize(("name", "updates"), [("dqn", 30), ("ppo", 5)])
def test_whole_processes_count_equal_updates(name, updates):
    pytest.importorskip("stable_baselines3")
    settings = {"steps": 40, "backend": "eager", "eval_every": 0} | quick(name)
    workload = workload_of(small(name), "pure/CartPole-v1", **settings)
    whole = whole_process.measure(workload, tuned=False, with_sb3=True)
    assert (whole["updates"], whole["stable_baselines3_updates"]) == (updates, updates)
    assert whole["hidden"] == [16, 16]
    assert min(whole["cold"], whole["warm"], *whole["pure"].values()) > 0
    assert whole["first_update"].keys() == {"cold", "new_width", "warm"}
    assert 0 < whole["first_update"]["warm"] <= whole["pure"]["warm"]


@pytest.mark.parametrize("module", ["baselines3_process", "rl_tools_process"])
def test_a_peers_program_imports_no_torch_through_us(module):
    code = f"import sys, trl_agents._tools.benchmark.{module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("hidden", "settings", "reason"),
    [
        ((16, 8), {}, "one width"),
        ((8, 8), {"update_every": 2}, "one plain update"),
        ((8, 8), {"env_kwargs": {"g": 5}}, "without env_kwargs"),
        ((8, 8), {"device": "cuda"}, "only on a CPU"),
    ],
)
def test_rltools_is_left_out_where_its_work_would_differ(hidden, settings, reason):
    workload = workload_of(small("sac", hidden=hidden), "pure/Pendulum-v1", **settings)
    with pytest.raises(UnsupportedError, match=reason):
        rl_tools.training_for(workload, 0)


@needs_rltools
@pytest.mark.long
def test_rltools_races_in_both_ways_and_learns():
    env, skip = "pure/Pendulum-v1", ("compile", "sb3", "floor", "process")
    agent = ta.sac(env, hidden=(64, 64), gamma=0.98, lr=2e-3, tau=0.02)
    rows = ta.benchmark(agent, env, skip=(*skip, "score"), batch_size=100, **BRIEFLY)["contenders"]
    for ours, peer in (("trl-agents", "RLtools"), ("trl-agents, pure", "RLtools, C++")):
        assert rows[ours]["times_rltools"] == multiple(rows, ours, peer)
    entries = line_up(workload_of(agent, env, batch_size=100, steps=10_000), (), skip, False)
    for peer in ("RLtools", "RLtools, C++"):
        assert (
            learning.learned(entries[peer], 0)[-1].score > -400
        )  # doing nothing scores about -1,200


@pytest.mark.parametrize("env", ["Pendulum-v1", "pure/Pendulum-v1"])
def test_a_standard_workload_has_its_settings_on_either_environment(env):
    task = benchmark_command._named("ppo", env)
    assert (task.env, task.settings["rollout"]) == (env, 1_024)


def test_the_stock_loop_is_left_out_where_it_would_take_fewer_gradient_steps():
    policy = ta.networks.q_actor("CartPole-v1", ta.networks.Trunk("CartPole-v1", (8,)))
    phases = [ta.Phase(None, None, ta.optim.sgd(), repeat=5)]
    loss = ta.losses.dqn_loss(policy)
    parts = {"loss": loss, "updater": SoftUpdate(loss, tau=0.1), "phases": phases}
    agent = ta.compose(env="CartPole-v1", policy=policy, weights="fresh", **parts)
    workload = workload_of(agent, "CartPole-v1")
    with pytest.raises(UnsupportedError, match="epochs only on rollouts"):
        turns.once(lambda: stock_torchrl.run(workload, 0, lambda *_: True), 1)


def test_a_setting_that_only_we_get_is_refused():
    with pytest.raises(ta.InputError, match="would run without 'workers'"):
        ta.benchmark(small("dqn"), "CartPole-v1", envs=2, workers=2)


def test_the_interval_of_a_difference_is_students_for_pairs():
    first, second = np.random.default_rng(0).normal(size=(2, 6))
    found, expected = learning.difference(first, second), stats.ttest_rel(first, second)
    assert (found["low"], found["high"]) == pytest.approx(expected.confidence_interval())
    assert learning.difference([5, 5], [5, 5]) == {"mean": 0, "low": 0, "high": 0}


@pytest.mark.slow
def test_torchrl_goes_without_a_stage_that_needs_our_optimizers_and_says_so():
    def restart(state, batch, key):
        return state.set("optimizers", state["optimizers"].apply(torch.zeros_like)), batch

    policy = ta.networks.q_actor("CartPole-v1", ta.networks.Trunk("CartPole-v1", (8,)))
    phases = [ta.Phase(None, None, ta.optim.adam()), ta.Stage(restart, every=500)]
    loss = ta.losses.dqn_loss(policy)
    parts = {"loss": loss, "updater": SoftUpdate(loss, tau=0.1), "phases": phases}
    agent = ta.compose(env="CartPole-v1", policy=policy, weights="fresh", **parts)
    result = ta.benchmark(agent, "CartPole-v1", skip=ONLY_TURNS, **BRIEFLY, **quick("dqn"))
    assert result["contenders"]["TorchRL"]["without"] == ["its stages"]
    assert result["contenders"]["trl-agents"]["times_torchrl"] > 0


@pytest.mark.slow(but=["trl_agents._tools.benchmark.stock_torchrl"])
@pytest.mark.parametrize("peer", [stock_torchrl, baselines3])
def test_a_peers_learning_rate_falls_as_ours_does(peer):
    pytest.importorskip("stable_baselines3")
    agent = small("a2c", lr=0.01, lr_decay_updates="100%", lr_end_fraction=0.2)

    def job():
        rates = []
        register_optimizer_step_post_hook(lambda x, *_: rates.append(x.param_groups[0]["lr"]))
        peer.run(
            workload_of(agent, "CartPole-v1", steps=32, **quick("a2c")), 0, lambda n, _: n > 32
        )
        return rates

    # Stable-Baselines3 counts the steps of a rollout before it learns from that.
    expected = [0.01, 0.008, 0.006, 0.004, 0.002][peer is baselines3 :]
    assert turns.once(job, 1) == pytest.approx(expected)


def test_torchrl_normalises_observations_and_is_scored_with_its_statistics():
    def far():
        space = gym.spaces.Box(-1e4, 1e4, (4,))
        return gym.wrappers.TransformObservation(
            gym.make("CartPole-v1"), lambda x: 9 * x + 50, space
        )

    agent = small("a2c", far, normalize=True)

    def job():
        seen, means = [], []
        agent.learning.loss.register_forward_pre_hook(lambda _, x: seen.append(x[0]["observation"]))

        def evaluate(agent, state, *_):
            means.append(state["normalizer", "observation", "mean"].tolist())
            return SimpleNamespace(overall=[0])

        stock_torchrl.evaluate_on = evaluate
        stock_torchrl.run(workload_of(agent, far), 0, lambda _, play: bool(play(1)))
        return float(seen[0].abs().max()), means

    largest, (mean,) = turns.once(job, 1)
    assert (largest <= 10, mean) == (True, pytest.approx([50] * 4, abs=3))


def test_torchrl_plays_clipped_actions_with_running_statistics():
    class Strict(gym.Wrapper):
        def step(self, action):
            assert abs(action) <= 2
            return super().step(action)

    def job():
        for name, settings in (
            ("a2c", {"rollout": 40}),
            ("crossq", {"warmup": 0, "update_every": 50}),
        ):
            workload = workload_of(
                small(name, "Pendulum-v1"), lambda: Strict(gym.make("Pendulum-v1")), **settings
            )
            stock_torchrl.run(workload, 0, lambda *_: True)
        return "played"

    assert turns.once(job, 1) == "played"


def test_a_composed_agents_shares_are_of_the_run_for_torchrl_too():
    policy = ta.networks.q_actor("CartPole-v1", ta.networks.Trunk("CartPole-v1", (8,)))
    loss = ta.losses.dqn_loss(policy)
    parts = {"loss": loss, "updater": SoftUpdate(loss, tau=0.1), "weights": "fresh"}
    parts["optimizer"] = ta.optim.sgd(ta.schedules.linear(0.4, 0, "100%"))
    parts["explore"] = ta.explore.epsilon_greedy(ta.schedules.linear(1.0, 0.1, "50%"))
    agent = ta.compose(env="CartPole-v1", policy=policy, **parts)

    def job():
        rates = []
        register_optimizer_step_post_hook(lambda x, *_: rates.append(x.param_groups[0]["lr"]))
        stock_torchrl.run(
            workload_of(agent, "CartPole-v1", steps=100, warmup=96), 0, lambda *_: True
        )
        return rates

    assert turns.once(job, 1) == pytest.approx([0.4, 0.3, 0.2, 0.1])
    assert stock_torchrl._exploration(agent.acting, 100)[0].annealing_num_steps == 50


def test_scored_runs_go_past_the_warmup_and_stop_where_every_library_can():
    workload = workload_of(ta.dqn("CartPole-v1", preset="torchrl"), "CartPole-v1")
    assert learning.marks_of(workload) == tuple(range(1_400, 14_001, 1_400))
    assert learning.marks_of(
        workload_of(small("dqn"), "CartPole-v1", steps=250, envs=8, warmup=9)
    ) == (96, 192)
    with pytest.raises(ta.InputError, match="Give at least 400"):
        ta.benchmark(small("dqn"), "CartPole-v1", steps=350, warmup=300)
