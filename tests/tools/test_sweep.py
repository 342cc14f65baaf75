import csv
import importlib.util
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from filelock import FileLock

import trl_agents as ta
from trl_agents._tools.sweep.optuna_studies import Study
from trl_agents._tools.sweep.packing import pack
from trl_agents._tools.sweep.run import ranked
from trl_agents._tools.sweep.search import read_sweep

from helpers import last_checkpoint

TESTS = Path(__file__).parents[1]
SWEEP = """
agent = ["dqn", "a2c"]
env = "toy_envs:Fatal-v0"
seeds = 2
steps = 120
warmup = 10
update_every = 10
envs = 2
backend = "eager"
eval_every = 0
checkpoint_every = 20
episodes = 3
hidden = [8]
lr_decay_updates = 100
lr_end_fraction = 0.1
epsilon_steps = 50

[grid]
lr = [0.001, 0.1]
"""


def plan(text, tmp_path):
    (tmp_path / "sweep.toml").write_text(text)
    search = read_sweep(tmp_path / "sweep.toml")
    return pack(search.trials, search.settings, tmp_path)


def ranking(folder):
    with open(f"{folder}/results.csv") as file:
        return list(csv.DictReader(file))


def assert_same_sweeps(first, second):
    assert ranking(first) == ranking(second)
    for row in ranking(first):
        one, other = (last_checkpoint(Path(out, row["folder"])) for out in (first, second))
        assert one.read_bytes() == other.read_bytes()


def test_trials_that_differ_only_in_numbers_share_a_population(tmp_path):
    head = 'agent = ["dqn", "a2c"]\nenv = "CartPole-v1"\nseeds = 3\n'
    grid = "[grid]\nlr = [0.1, 0.2]\nhidden = [[8], [4, 4]]\ntau = [0, 0.1, 0.2]"
    jobs = plan(head + grid, tmp_path)
    # a2c has no tau, and a tau of 0 means hard copies.
    assert [(job.trials[0].agent, len(job.trials)) for job in jobs] == [
        *[("dqn", 2), ("dqn", 4)] * 2,
        *[("a2c", 2)] * 2,
    ]
    assert jobs[1].settings["vary"] == {"lr": [0.1, 0.1, 0.2, 0.2], "tau": [0.1, 0.2, 0.1, 0.2]}
    assert len({job.folder for job in jobs}) == 6
    assert max(len(job.trials) for job in plan(f"{head}pack = 7\n{grid}", tmp_path)) == 2


def test_a_random_search_draws_the_same_each_time(tmp_path):
    text = """
        agent = "dqn"
        env = "CartPole-v1"
        trials = 200
        pack = 200
        [random]
        lr = { low = 1e-5, high = 1e-1, log = true }
        target-every = { low = 10, high = 20 }
        gamma = [0.5, 0.9]
    """
    (job,) = plan(text, tmp_path)
    vary = job.settings["vary"]
    assert 1e-5 <= min(vary["lr"]) < max(vary["lr"]) <= 1e-1
    assert 80 < sum(lr < 1e-3 for lr in vary["lr"]) < 120
    assert (set(vary["target_every"]), set(vary["gamma"])) == (set(range(10, 21)), {0.5, 0.9})
    assert plan(text.replace("trials = 200", "trials = 5"), tmp_path)[0].trials == job.trials[:5]


@pytest.mark.slow
def test_a_sweep_survives_a_kill_and_a_failure_and_skips_what_is_finished(cli, monkeypatch):
    Path("s.toml").write_text(SWEEP)
    status, out, _ = cli("sweep s.toml --jobs 2")
    rows = ranking("runs/s")
    assert (status, len(out.splitlines())) == (0, 5)
    assert [row["rank"] for row in rows] == ["1", "2", "3", "4"]
    medians = [float(row["median"]) for row in rows]
    assert medians == sorted(medians, reverse=True)
    row = next(row for row in rows if row["first_member"] == "2")
    members = json.loads(cli(f"eval runs/s/{row['folder']} --episodes 3 --json")[1])["members"]
    assert [member["lr"] for member in members[2:]] == [json.loads(row["settings"])["lr"]] * 2
    ranked = json.loads(Path("runs/s", row["folder"], "result.json").read_text())["members"]
    assert float(row["best"]) == pytest.approx(max(sum(m["returns"]) / 3 for m in ranked[2:]))

    # A shorter sweep, in which a worker is killed and an agent doesn't fit, is then extended.
    Path("kill").touch()
    monkeypatch.setenv("KILL_ONCE", str(Path("kill").resolve()))
    Path("s.toml").write_text(SWEEP.replace("120", "80").replace('"a2c"]', '"ddpg", "a2c"]'))
    status, out, errors = cli("sweep s.toml --out again --jobs 1")
    assert not Path("kill").exists()
    assert (status, len(out.splitlines())) == (2, 5)
    assert "1 of 3 runs failed" in errors
    assert "ddpg can't act in Discrete" in errors
    Path("s.toml").write_text(SWEEP)
    assert cli("sweep s.toml --out again")[0] == 0
    assert_same_sweeps("runs/s", "again")

    written = {path: path.stat().st_mtime_ns for path in Path("again").glob("*/**/*")}
    assert "2 finished" in cli("sweep s.toml --out again")[2]
    assert written == {path: path.stat().st_mtime_ns for path in written}


@pytest.mark.slow
def test_three_shards_give_one_sweeps_results_though_one_is_killed(cli):
    Path("s.toml").write_text(SWEEP.replace("seeds = 2", "seeds = 2\npack = 2"))
    assert cli("sweep s.toml --out whole")[0] == 0
    listed = [cli(f"sweep s.toml --out parts --dry-run --shard {k}/3")[1] for k in range(3)]
    folders = [[line.split()[0] for line in text.splitlines()[1:]] for text in listed]
    assert ([*map(len, folders)], Path("parts").exists()) == ([2, 1, 1], False)

    def start(shard):
        paths = Path("s.toml").resolve(), "--out", Path("parts").resolve(), "--shard", shard
        command = [sys.executable, "-m", "trl_agents", "sweep", *paths, "--jobs", "1"]
        return subprocess.Popen(command, cwd=TESTS, start_new_session=True)

    first, *others = (start(f"{k}/3") for k in range(3))
    while not any(any(Path("parts", x).glob("checkpoints/step-*")) for x in folders[0]):
        assert first.poll() is None
        time.sleep(0.01)
    os.killpg(first.pid, signal.SIGKILL)
    assert [process.wait(120) for process in (first, *others)] == [-signal.SIGKILL, 0, 0]
    assert not Path("parts/results.csv").exists()
    assert cli("sweep s.toml --out parts --dry-run --shard 1/3")[1].split()[8] == "finished"
    assert cli("sweep s.toml --out parts --shard 0/3")[0] == 0
    assert_same_sweeps("whole", "parts")


@pytest.mark.parametrize(
    ("flags", "table", "words"),
    [("--shard 3/3", "grid", "from 0 to N - 1"), ("--shard 0/2", "optuna", "has no shards")],
)
def test_a_shard_that_cannot_be_is_refused(cli, flags, table, words):
    Path("s.toml").write_text(SWEEP.replace("grid", table))
    status, _, errors = cli(f"sweep s.toml {flags}")
    assert (status, words in errors) == (2, True)


def test_a_sweep_takes_a_preset_by_name(tmp_path):
    (job,) = plan('agent = "dqn"\nenv = "Acrobot-v1"\npreset = "torchrl"', tmp_path)
    assert (job.settings["steps"], job.settings["updates"]) == (500_000, 100)


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob("*-*/**/*")}


def test_adding_a_trial_trains_only_that_one(cli):
    text = SWEEP.replace('["dqn", "a2c"]', '"dqn"')
    Path("s.toml").write_text(text)
    cli("sweep s.toml")
    before, written = ranking("runs/s"), stamps("runs/s")
    Path("s.toml").write_text(text.replace("[0.001, 0.1]", "[0.01, 0.1]"))
    assert "2 trials in 2 runs, 1 finished" in cli("sweep s.toml")[2]
    assert stamps("runs/s").items() >= written.items()
    rows = {json.loads(row["settings"])["lr"]: row | {"rank": 0} for row in ranking("runs/s")}
    assert set(rows) == {0.01, 0.1}
    assert rows[0.1] in [row | {"rank": 0} for row in before]
    assert ta.load(Path("runs/s", rows[0.01]["folder"])).shape == (2,)


def test_ranking_by_the_worst_seed():
    scores = {"steady": (5, 4), "erratic": (9, 1), "diverged": (9, 9)}
    rows = [
        {"env": "a", "agent": name, "median": median, "worst": worst, "diverged": worst == 9}
        | {"settings": {}}
        for name, (median, worst) in scores.items()
    ]
    assert [row["agent"] for row in ranked(rows, "median")] == ["erratic", "steady", "diverged"]
    assert [row["agent"] for row in ranked(rows, "worst")] == ["steady", "erratic", "diverged"]


OPTUNA = """
agent = "a2c"
env = "CartPole-v1"
seeds = 2
steps = 120
envs = 2
hidden = [8]
backend = "eager"
eval_every = 0
checkpoint_every = 20
episodes = 3
trials = 6
ask = 2
rank_by = "worst"

[optuna]
lr = { low = 1e-3, high = 0.3, log = true }
gamma = [0.5, 0.99]
"""


@pytest.mark.slow
def test_an_optuna_sweep_that_is_killed_loses_and_repeats_no_finished_trial(cli):
    pytest.importorskip("optuna")
    Path("s.toml").write_text(OPTUNA)
    assert cli("sweep s.toml --out whole")[0] == 0
    process = subprocess.Popen([sys.executable, "-m", "trl_agents", "sweep", "s.toml"])
    while len(list(Path("runs/s").glob("*/metrics.csv"))) < 2:
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    process.wait()
    for folder in Path("runs/s").glob("*-*"):
        with FileLock(folder / ".lock", timeout=60):
            pass
    finished = [result.parent for result in Path("runs/s").glob("*/result.json")]
    assert 1 <= len(finished) < 3
    written = {path: x for path, x in stamps("runs/s").items() if path.parents[-4] in finished}

    assert cli("sweep s.toml")[0] == 0
    assert stamps("runs/s").items() >= written.items() != set()
    assert (len(ranking("runs/s")), len(list(Path("runs/s").glob("*-*")))) == (6, 3)
    assert_same_sweeps("whole", "runs/s")

    written = stamps("runs/s")
    Path("s.toml").write_text(OPTUNA.replace("trials = 6", "trials = 7"))
    assert cli("sweep s.toml")[0] == 0
    assert (stamps("runs/s").items() >= written.items(), len(ranking("runs/s"))) == (True, 7)


def test_optuna_learns_from_the_scores(tmp_path):
    pytest.importorskip("optuna")
    (tmp_path / "s.toml").write_text(OPTUNA.replace("trials = 6", "trials = 60"))
    search = read_sweep(tmp_path / "s.toml")

    def distance(trial):
        return abs(math.log10(trial.searched["lr"] / 0.003))

    def score(trial):
        return None if trial.searched["lr"] > 0.2 else -distance(trial)

    # Each round starts from the folder alone, as after a kill.
    while (study := Study(*search.trials, search.asked, search.settings, tmp_path)).ask(score):
        pass
    assert len(study.trials) == 60
    assert statistics.median(map(distance, study.trials[30:])) < 0.3  # by chance: 0.76


def test_an_optuna_sweep_stops_where_nothing_can_run(cli):
    pytest.importorskip("optuna")
    text = OPTUNA.replace("a2c", "ddpg").replace("trials = 6\nask = 2", "trials = 99\nask = 10")
    Path("s.toml").write_text(text)
    status, _, errors = cli("sweep s.toml")
    assert (status, "10 trials all failed" in errors, "can't act" in errors) == (2, True, True)


def test_a_small_optuna_sweep_uses_its_scores(tmp_path):
    pytest.importorskip("optuna")
    (tmp_path / "s.toml").write_text(OPTUNA.replace("trials = 6\nask = 2", ""))
    search, rates = read_sweep(tmp_path / "s.toml"), []
    for sign in (1, -1):
        study = Study(*search.trials, search.asked, search.settings, tmp_path / str(sign))
        while study.ask(lambda trial, sign=sign: sign * trial.searched["lr"]):
            pass
        rates.append(statistics.median(trial.searched["lr"] for trial in study.trials[3:]))
    assert rates[0] > rates[1]


def test_other_steps_get_new_runs_where_a_schedule_was_fitted(tmp_path):
    text = 'agent = "a2c"\nenv = "MountainCar-v0"\nsteps = {}\n{}'
    for fixed, count in (("", 2), ("lr_decay_updates = 9", 1), ("preset = false", 1)):
        assert len({plan(text.format(x, fixed), tmp_path)[0].folder for x in (40, 80)}) == count


def test_a_run_from_before_a_preset_is_kept_until_a_newer_one_would_join_it(tmp_path):
    text = 'agent = "a2c"\nenv = "MountainCar-v0"\nlr_decay_updates = 9'
    (job,) = plan(text, tmp_path)
    earlier = ta.a2c("MountainCar-v0", preset=False)
    ta.train(earlier, "MountainCar-v0", steps=8, backend="eager", out=job.folder)
    assert plan(text, tmp_path)[0].folder == job.folder
    both = text.replace('"MountainCar-v0"', '["MountainCar-v0", "Acrobot-v1"]')
    (empty := tmp_path / "empty").mkdir()
    assert job.folder.name in [x.folder.name for x in plan(both, empty)]
    assert job.folder not in [x.folder for x in plan(both, tmp_path)]


@pytest.mark.parametrize(
    "path", sorted(TESTS.parent.glob("examples/sweeps/*")), ids=lambda x: x.stem
)
def test_the_example_sweeps_are_valid(path, tmp_path):
    search = read_sweep(path)
    assert pack(search.extremes() or search.trials, search.settings, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_every_run_is_saved_and_stopped_with_the_sweep(stop, tmp_path):
    """Here, as on Windows, a process is killed by any signal that the sweep sends it."""
    program = (
        "import os, signal, sys; from trl_agents._cli.main import main; kill = os.kill;"
        "os.kill = lambda pid, number: kill(pid, number and signal.SIGKILL); sys.exit(main())"
    )
    (tmp_path / "s.toml").write_text(SWEEP.replace("120", "1e9").replace("every = 20", "every = 0"))
    command = [sys.executable, "-c", program, "sweep", tmp_path / "s.toml", "--out", tmp_path]
    process = subprocess.Popen([*command, "--jobs", "2"], cwd=TESTS)
    while len(list(tmp_path.glob("*/metrics.csv"))) < 2:
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(stop)
    assert process.wait(60) == (-stop if stop == signal.SIGKILL else 128 + stop)
    for folder in tmp_path.glob("*-*"):
        with FileLock(folder / ".lock", timeout=60):
            assert last_checkpoint(folder).is_file()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('agent = "dqn"', "must give `env`"),
        ("[grid]\ngama = [0.5]", "Did you mean 'gamma'"),
        ("[grid]\ngamma = [0.5, 2]", "at most 1, not 2"),
        ("[grid]\ngamma = 0.5", "needs a list"),
        ("[grid]\nclip = [0.1]", "No agent of this sweep has the setting 'clip'"),
        ("[grid]\nseed = [1, 2]", "`seeds = N`"),
        ("lr = 0.1\n[grid]\nlr = [0.1]", "given twice"),
        ("[random]\nlr = { low = 0, high = 1, log = true }", "low for lr must be above 0"),
        ("[random]\nlr = { min = 0, max = 1 }", "low = A, high = B"),
        ("[optuna]\ngamma = { low = 0.5, high = 1.5 }", "at most 1, not 1.5"),
        ("[optuna]\nlr = [0.1]\n[random]\ngamma = [0.5]", "not both"),
        ("[optuna]\nclip = [0.1]", "No agent of this sweep has the setting 'clip'"),
        ("ask = 2\n[grid]\nlr = [0.1]", "`ask` is for a sweep with [optuna]"),
        ('rank_by = "best"', "median, worst"),
    ],
)
def test_mistakes_are_found_before_anything_runs(cli, text, words):
    head = "" if "agent" in text else 'agent = "dqn"\nenv = "CartPole-v1"\n'
    Path("s.toml").write_text(head + text)
    status, _, errors = cli("sweep s.toml")
    assert (status, words in errors, Path("runs").exists()) == (2, True, False)


@pytest.mark.long
def test_two_ray_nodes_give_the_local_results_though_a_worker_is_killed(cli, tmp_path):
    """Starting Ray contacts outside addresses, so it gets a network with nothing but loopback."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the extra 'ray'")
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.call([*isolated, "true"]):
        pytest.skip("can't make a loopback-only network namespace")
    Path("s.toml").write_text(SWEEP.replace("eager", "compiled"))
    assert cli("sweep s.toml --out local")[0] == 0
    Path("kill").touch()
    Path("ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory() as short:  # a socket's path has a limit
        environment = os.environ | {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "PYTHONPATH": str(TESTS),
            "KILL_ONCE": str(tmp_path / "kill"),
        }
        script = [sys.executable, TESTS / "ray_cluster.py"]
        subprocess.check_call([*isolated, *script], env=environment, timeout=600)
    report = json.loads(Path("report.json").read_text())
    assert (report["nodes"], report["shared"][0], Path("kill").exists()) == (2, 0, False)
    assert_same_sweeps("local", "shared")
    assert report["private"][0] == 2
    assert "can't use the output folder" in report["private"][1]
    assert not list(Path("private").iterdir())
