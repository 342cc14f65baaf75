"""A run that goes on, by `resume`, `state=`, `--from` or `--config`, trains what it says."""

import csv
import importlib
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.objectives import SoftUpdate

import trl_agents as ta
from trl_agents._store import identity

from helpers import KEY, assert_same, config_of, rolling_agent, small

ENV = "CartPole-v1"
QUICK = {"warmup": 8, "batch_size": 4, "backend": "eager", "eval_every": 0}
FLAGS = "--warmup 8 --batch-size 4 --backend eager --eval-every 0 --hidden 8"


@pytest.fixture
def command(cli):
    def run(line):
        status, _, error = cli(line)
        assert not status, error

    return run


def distance(first, second):
    return max((x - second["params", n]).abs().max() for n, x in first["params"].items())


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "resume first --steps 40 --out second",
        f"train dqn {ENV} --from first --lr 0.01 --steps 20 --out second",
        f"train dqn {ENV} --from first --weights-only --steps 40 --out second",
    ],
)
def test_every_way_of_going_on_from_a_preset_run_learns_to_its_end(line, command):
    command(f"train dqn {ENV} --steps 20 {FLAGS} --out first")
    quiet = "" if "resume" in line else "--backend eager --eval-every 0"
    command(f"{line} --checkpoint-every 2 {quiet}")
    last = ta.load("second")
    assert distance(last, ta.load("second", None, config_of("second")["steps"] - 2)) > 1e-5
    assert config_of("second")["lr_decay_updates"] == "100%"


@pytest.mark.slow
def test_a_runs_file_with_more_steps_is_the_longer_run(command):
    command(f"train dqn {ENV} --steps 20 {FLAGS} --out first")
    command(f"train dqn {ENV} --config first/config.toml --steps 40 --out second")
    command(f"train dqn {ENV} --steps 40 {FLAGS} --out third")
    assert_same(ta.load("second"), ta.load("third"))


@pytest.mark.slow
def test_a_share_stretches_and_starts_anew_and_a_resume_to_its_length_is_exact(tmp_path):
    def rates(run):
        hyper = run.checkpoint.tensors["state"]["hyper"]
        return [hyper[f"loss.lr_{name}"].item() for name in ("from", "steps")]

    agent = small("dqn", lr_decay_updates="100%")
    whole = ta.train(agent, ENV, steps=28, **QUICK)
    ta.train(agent, ENV, steps=28, log_every=14, callback=lambda _: True, out=tmp_path, **QUICK)
    assert_same(ta.resume(tmp_path).state, whole.state)
    assert rates(whole) == [0, 20]
    assert rates(ta.resume(tmp_path, steps=38)) == [0, 30]
    assert rates(ta.train(agent, ENV, steps=18, state=whole.state, **QUICK)) == [20, 10]


def test_your_own_loop_goes_on_from_a_run_at_the_first_rate(tmp_path):
    agent, constant = small("dqn", lr_decay_updates="100%"), small("dqn", lr_decay_updates=0)
    run = ta.train(agent, ENV, steps=18, out=tmp_path / "run", **QUICK)
    batch = run.replay.sample(4)
    for state in (run.state, ta.load(tmp_path / "run")):
        after = agent.update(state, batch, KEY)[0]
        assert distance(after, state) > 1e-4
        assert distance(after, constant.update(state, batch, KEY)[0]) == 0
    run.state["hyper", "loss.lr"].fill_(0.5)
    ta.save(run, tmp_path / "edited")
    assert config_of(tmp_path / "edited")["provenance"]["edited"] == {"loss.lr": [0.5]}


def test_a_rate_that_is_a_function_may_not_run_out_either():
    def agent(rate):
        policy = ta.networks.q_actor(spaces, ta.networks.Trunk(spaces, [8]))
        loss, optimizer = ta.losses.dqn_loss(policy), ta.optim.adam(rate)
        parts = {"updater": SoftUpdate(loss, tau=0.1), "optimizer": optimizer}
        return ta.compose(env=ENV, policy=policy, loss=loss, weights="fresh", **parts)

    spaces = small("dqn").traits.spaces
    falling = agent(lambda n: 1e-3 * (1 - n / 20).clamp(min=0))
    state = ta.train(falling, ENV, steps=28, **QUICK).state
    with pytest.raises(ta.InputError, match=r"loss\.lr is 0 from count 2"):
        ta.train(falling, ENV, steps=28, state=state, **QUICK)
    assert ta.train(agent(lambda n: 1e-3 * (n > 99)), ENV, steps=28, **QUICK).steps == 28


@pytest.mark.slow
def test_steps_at_a_rate_of_zero_are_refused(tmp_path):
    agent = small("dqn", lr_decay_updates=10)
    state = ta.train(agent, ENV, steps=18, out=tmp_path, **QUICK).state
    for going_on in (
        lambda: ta.train(agent, ENV, steps=19, **QUICK),
        lambda: ta.train(agent, ENV, steps=99, log_every=1, callback=print, **QUICK),
        lambda: ta.train(agent, ENV, steps=9, state=state, **QUICK),
        lambda: ta.resume(tmp_path, steps=19),
    ):
        with pytest.raises(ta.InputError, match=r"loss\.lr is 0 from count 10"):
            going_on()


@pytest.mark.slow
def test_the_agents_numbers_hold_but_for_those_edited_in_the_state(tmp_path):
    def trained(agent, state, **more):
        run = ta.train(agent, ENV, steps=9, state=state, **QUICK, **more)
        return run.state, pytest.approx(run.state["hyper", "loss.lr"].item())

    agent = small("dqn", lr=1e-2)
    other = agent.init(KEY)
    assert trained(small("dqn", lr=1e-5), other)[1] == 1e-5
    other["hyper", "loss.lr"].fill_(0.5)
    after, rate = trained(agent, other, out=tmp_path)
    assert rate == trained(agent, after)[1].expected == 0.5
    assert config_of(tmp_path)["provenance"]["edited"] == {"loss.lr": [0.5]}
    assert trained(small("dqn", lr=1e-5), other)[1] == 1e-5


def test_first_values_that_a_state_would_replace_are_refused(command, cli):
    agent = small("sac")
    with pytest.raises(ta.InputError, match="alpha would have no effect"):
        ta.train(agent, "Pendulum-v1", state=agent.init(KEY), vary={"alpha": [0.01, 0.2]}, **QUICK)
    cooler = small("sac", alpha=0.01)
    with pytest.raises(ta.InputError, match="alpha would have no effect"):
        ta.train(cooler, "Pendulum-v1", state=agent.init(KEY), **QUICK)
    state = ta.train(cooler, "Pendulum-v1", steps=9, seed=3, **QUICK).state
    for fitting in (small("sac", alpha=0.01), small("sac", gamma=0.5)):
        assert ta.train(fitting, "Pendulum-v1", steps=9, state=state, **QUICK).steps == 9
    command(f"train sac Pendulum-v1 --steps 9 {FLAGS} --out first")
    assert "alpha would have no effect" in cli("train sac Pendulum-v1 --from first --alpha 0.2")[2]


@pytest.mark.slow
def test_the_task_is_kept_for_the_same_id(command):
    clip = "gymnasium.wrappers:FlattenObservation"
    start = f"train ddpg Pendulum-v1 --steps 9 {FLAGS}"
    command(f"{start} --env-kwargs g=2.0 --wrappers {clip} --n-step 3 --out first")
    command(f"{start} --from first --out second")
    command(f"{start} --from first --env-kwargs max_episode_steps=5 --out third")
    second, third = config_of("second"), config_of("third")
    assert (second["env_kwargs"], second["wrappers"], second["n_step"]) == ({"g": 2}, [clip], 3)
    assert (third["env_kwargs"], third["wrappers"]) == ({"g": 2, "max_episode_steps": 5}, [clip])


def test_a_flag_wins_over_a_files_list_and_over_an_edited_state(command):
    def rate(folder):
        return pytest.approx(ta.load(folder)["hyper", "loss.lr"].tolist())

    start = f"train dqn {ENV} --steps 9 {FLAGS}"
    Path("list.toml").write_text("[vary]\nlr = [0.01, 0.02]")
    command(f"{start} --config list.toml --lr 0.003 --out one")
    assert rate("one") == 0.003
    state = ta.load("one")
    state["hyper", "loss.lr"].fill_(0.5)
    ta.train(ta.load_agent("one"), ENV, steps=9, state=state, out="edited", **QUICK)
    command(f"{start} --from edited --out kept")
    command(f"{start} --from edited --lr 0.003 --out undone")
    assert (rate("kept"), rate("undone")) == (0.5, 0.003)


def test_a_member_goes_on_with_its_own_values(command, cli):
    start = f"train dqn {ENV} --steps 9 {FLAGS}"
    command(f"{start} --vary lr=0.01,0.02 --out both")
    command(f"{start} --from both --from-member 1 --out second")
    assert ta.load("second")["hyper", "loss.lr"] == config_of("second")["lr"] == 0.02
    assert "differ in lr" in cli(f"{start} --from both --seeds 2")[2]
    command(f"{start} --from both --vary lr=0.02,0.01 --out swapped")


def test_a_run_with_data_hands_on_its_batches_and_a_sweep_notices_other_data(command):
    pytest.importorskip("minari")
    command(f"train dqn {ENV} --steps 9 {FLAGS} --out player")
    command("collect player --episodes 1 --out data")
    start = f"train dqn {ENV} --steps 2 --data data --online --backend eager --eval-every 0"
    command(f"{start} --hidden 8 --batch-size 4 --prioritized --out first")
    command(f"{start} --from first --out second")
    assert config_of("second") == config_of("first")
    Path("sweep.toml").write_text(
        SWEEP.replace("edited:mine", "dqn").replace("warmup = 8", 'data = ["data"]')
    )
    first = ranked(command)
    shutil.rmtree("data")
    command("collect player --episodes 2 --out data")
    assert first != ranked(command) == ranked(command)


def lake(*rows):
    return gym.make("FrozenLake-v1", desc=list(rows))


def clipped(most):
    return gym.wrappers.ClipReward(gym.make(ENV), 0, most)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: gym.make(ENV, sutton_barto_reward=True), ENV),
        (lambda: clipped(0.5), lambda: clipped(0.1)),
        (lambda: lake("SF", "HG"), lambda: lake("SH", "FG")),
    ],
)
def test_a_resume_refuses_other_arguments(first, second, tmp_path):
    ta.train(ta.dqn(first, hidden=(8,)), first, steps=9, out=tmp_path, **QUICK)
    with pytest.raises(ta.InputError, match="The run was trained"):
        ta.resume(tmp_path, env=second, steps=10)
    assert ta.resume(tmp_path, env=first, steps=10).steps == 10


RECIPE = """
import trl_agents as ta


def activation():
    return "tanh"  # a comment


@ta.recipe(learns_from="replay")
def mine(env):
    return ta.dqn(env, hidden=(8,), activation=activation())
"""
SWEEP = """
agent = "edited:mine"
env = "CartPole-v1"
steps = 9
warmup = 8
backend = "eager"
eval_every = 0
episodes = 1
"""


def edit(old="", new=""):
    Path("edited.py").write_text(RECIPE.replace(old, new))
    sys.modules.pop("edited", None)
    sys.modules["linecache"].clearcache()


@pytest.mark.slow
def test_edited_code_takes_a_flag_and_is_remembered(command, cli):
    edit()
    command(
        f"train edited:mine {ENV} --steps 9 --warmup 8 --backend eager --eval-every 0 --out run"
    )
    edit("a comment", "another comment")
    command("resume run")
    edit('"tanh"', '"relu"')
    command("resume run --changed-code")  # which takes no step
    for line in (
        "resume run",
        "eval run",
        "export run --out a.pt2",
        f"train edited:mine {ENV} --from run",
    ):
        assert "code of the agent has changed" in cli(line)[2]
    command("resume run --changed-code --steps 10")
    command("eval run --episodes 1")
    assert config_of("run")["provenance"]["earlier_code"][0]["until_step"] == 9


def checksum_with(top, use, value):
    Path("elsewhere.py").write_text(f"A = '{value}'")
    imports = "import dataclasses, functools, types, numpy\n"
    edit(
        'def activation():\n    return "tanh"',
        f"{imports}{top}\ndef activation():\n    {use}".replace("?", value),
    )
    importlib.invalidate_caches()
    module = importlib.import_module("edited")
    before = identity.of_recipe(module.mine)
    module.activation()
    assert identity.of_recipe(module.mine) == before
    return before


@pytest.mark.parametrize(
    ("top", "use", "counts"),
    [
        ("A = {'act': '?'}", "return A['act']", True),
        ("A = {'act': '?'}", "return dict(**A)", True),
        ("A = ['?']", "return A[0]", True),
        ("A = numpy.array([len('?')])", "return A", True),
        ("A = types.SimpleNamespace(act='?')", "return A.act", True),
        ("@dataclasses.dataclass\nclass A:\n    act: str = '?'", "return A().act", True),
        ("A = '?'\ndef f(a=A): return a", "return f()", True),
        ("f = functools.partial(str, '?')", "return f()", True),
        ("@functools.cache\ndef f(): return '?'", "return f()", True),
        ("def f(): return '?'\nA = {'f': f}", "return A['f']()", True),
        ("", "from elsewhere import A", True),
        ("A = {'act': 'tanh', 'name': '?'}", "return A['act']", False),
        ("A = types.SimpleNamespace(act='tanh', name='?')", "return A.act", False),
        ("LOG = ['?']", "LOG.append(1)", False),
        ("CACHE = {}", "CACHE[len(CACHE)] = 1", False),
        ("CALLS = 0", "global CALLS; CALLS += 1", False),
    ],
)
def test_values_are_part_of_the_code_unless_it_ignores_or_changes_them(
    top, use, counts, cli, monkeypatch
):
    monkeypatch.syspath_prepend(Path.cwd())
    assert (checksum_with(top, use, "tanh") != checksum_with(top, use, "elu")) == counts


def ranked(command):
    command("sweep sweep.toml --out out")
    with Path("out/results.csv").open() as file:
        return next(csv.DictReader(file))["folder"]


def test_a_sweep_trains_edited_code_anew(command):
    Path("sweep.toml").write_text(SWEEP)
    edit()
    first = ranked(command)
    edit('"tanh"', '"silu" ')
    assert first != ranked(command) == ranked(command)


@pytest.mark.slow
def test_a_sweep_trains_anew_when_a_line_leaves_its_preset(command):
    Path("sweep.toml").write_text(SWEEP)
    Path("presets").mkdir()
    Path("presets/mine.toml").write_text(f"[{ENV}]\nn_step = 2")
    edit()
    first = ranked(command)
    Path("presets/mine.toml").write_text(f"[{ENV}]")
    assert first != ranked(command) == ranked(command)


def test_weights_are_not_loaded_for_another_network(tmp_path):
    ta.train(small("dqn", activation="tanh"), ENV, steps=9, out=tmp_path, **QUICK)
    for path in (tmp_path, *tmp_path.glob("*/step-*")):
        with pytest.raises(ta.InputError, match="activation = tanh, and this agent has relu"):
            ta.load(path, small("dqn"))
    assert "params" in ta.load(tmp_path, small("dqn", activation="tanh", lr=0.1))


def test_a_composed_agent_resumes_only_with_its_code(tmp_path):
    ta.train(rolling_agent(), ENV, steps=9, out=tmp_path, **QUICK)
    with pytest.raises(ta.InputError, match="code of the agent has changed"):
        ta.resume(tmp_path, rolling_agent(lambda x: x.flip(0)), steps=10)
    assert ta.resume(tmp_path, rolling_agent(), steps=10).steps == 10


def test_a_resume_needs_the_rows_of_the_users_replay(tmp_path):
    full, empty = (TensorDictReplayBuffer(storage=LazyTensorStorage(32)) for _ in range(2))
    ta.train(small("dqn"), ENV, steps=10, replay=full, out=tmp_path, **QUICK)
    with pytest.raises(ta.InputError, match="replay has 0 rows"):
        ta.resume(tmp_path, replay=empty, steps=12)
    assert len(ta.resume(tmp_path, replay=full, steps=12).replay) == 12


@pytest.mark.slow
def test_checkpoints_that_were_asked_for_are_kept(tmp_path):
    def steps(name):
        return [int(x.name.split("-")[1]) for x in sorted((tmp_path / name).glob("*/step-*"))]

    agent, asked = small("dqn"), {"steps": 10, "checkpoint_every": 2, **QUICK}
    ta.train(agent, ENV, out=tmp_path / "all", **asked)
    ta.train(agent, ENV, out=tmp_path / "one", keep=1, **asked)
    ta.train(agent, ENV, out=tmp_path / "ends", steps=9, **QUICK)
    for total in (10, 11, 12):
        ta.resume(tmp_path / "ends", steps=total)
    assert [*map(steps, ("all", "one", "ends"))] == [[2, 4, 6, 8, 10], [10], [9, 10, 11, 12]]


@pytest.mark.slow
def test_checkpoints_that_an_edit_of_a_runs_file_asks_for_are_kept(command):
    command(f"train dqn {ENV} --steps 10 {FLAGS} --out first")
    file = Path("first/config.toml")
    file.write_text(file.read_text().replace("checkpoint_every = 50000", "checkpoint_every = 2"))
    command(f"train dqn {ENV} --config {file} --out second")
    command("resume first --steps 18")
    assert [len([*Path(name).glob("*/step-*")]) for name in ("first", "second")] == [5, 5]
