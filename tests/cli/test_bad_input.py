"""Each mistake gives status 2 and one message that names its cause, and nothing is lost."""

import errno
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from gymnasium.spaces import MultiDiscrete

import trl_agents as ta
from trl_agents._store import checkpoint
from trl_agents._store.folder import RunFolder

from helpers import assert_same, last_checkpoint, metrics_of
from toy_envs import Counter

OFTEN = "--steps 40 --warmup 4 --backend eager --checkpoint-every 10 --log-every 10 --eval-every 0"
TRAIN = f"train dqn Counter-v0 {OFTEN} --out run"
RUN = Path("run")


@pytest.fixture
def refuses(cli):
    def check(command, *words):
        status, _, errors = cli(command)
        assert (status, "Traceback" in errors) == (2, False)
        for word in words:
            assert word in errors

    return check


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("trian", ["Did you mean 'train'"]),
        ("train dqm CartPole-v1", ["Did you mean 'dqn'"]),
        ("train dqn CartPole-v1 --gama 0.9", ["--gama", "--gamma"]),
        ("train dqn CartPole-v1 --gamma 1.5", ["gamma must be at least 0 and at most 1, not 1.5"]),
        ("train dqn CartPole-v1 --lr nan", ["lr must be a number"]),
        ("train ddpg Pendulum-v1 --lr -1", ["lr must be at least 0"]),
        ("train dqn CartPole-v1 --steps 1.5", ["steps must be a whole number"]),
        ("train dqn CartPole-v1 --steps 0", ["steps must be at least 1"]),
        ("train dqn CartPole-v1 --hidden 64 0", ["hidden must be at least 1"]),
        ("train dqn CartPole-v1 --backend trace", ["Did you mean 'traced'"]),
        ("train dqn CartPole-v1 --device tpu", ["device 'tpu'"]),
        ("train dqn CartPole-v1 --vary hidden=8,16", ["'hidden'", "structural"]),
        ("train dqn CartPole-v1 --vary lr", ["NAME=A,B,C"]),
        ("train dqn CartPole-v1 --env-kwargs weight=1", ["weight"]),
        ("train dqn CartPole-v1 --config absent.toml", ["absent.toml"]),
        ("train dqn CartPole-v1 --no-preset --buffer-size 1e12", ["buffer_size", "47,000.0 GB"]),
        ("train dqn CartPole-v1 --buffer-size 2 --envs 4", ["too small"]),
        ("train dqn CartPol-v1", ["CartPol-v1", "CartPole"]),
        ("train dqn absent:Env-v0", ["absent"]),
        ("train dqn Text-v0", ["Text observations"]),
        ("train dqn Pendulum-v1", ["dqn can't act in Box", "ddpg"]),
        ("train ddpg CartPole-v1", ["ddpg can't act in Discrete", "dqn"]),
        ("train dqn CartPole-v1 --batch-size 1e13", ["batch_size must be", "at most 10,000,000"]),
        ("train ddpg Pendulum-v1 --critic-lr 1 --vary lr=1,2", ["Vary actor_lr instead"]),
        ("eval absent", ["absent is not a run folder"]),
        ("resume absent", ["absent is not a run folder"]),
        ("benchmark dqn", ["Give an environment"]),
    ],
)
def test_mistakes_on_the_command_line(refuses, command, words):
    refuses(command, *words)
    assert not list(Path().rglob("*"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("bach_size = 8", ["'bach_size'", "Did you mean 'batch_size'"]),
        ("batch_size = 8\nbatch-size = 9", ["given twice"]),
        ("double = 3", ["double must be true or false"]),
        ("steps = true", ["steps must be a whole number"]),
        ("lr = 1e-3\nloss = l2", ["mine.toml", "line 2"]),
        ('agent = "a2c"', ["is for a2c"]),
        ("format = 3", ["Upgrade"]),
    ],
)
def test_mistakes_in_a_file(refuses, content, words):
    Path("mine.toml").write_text(content)
    refuses("train dqn CartPole-v1 --config mine.toml", *words)


def test_mistakes_in_python():
    with pytest.raises(ta.InputError, match="Did you mean 'hidden'"):
        ta.dqn("CartPole-v1", hiden=(8,))
    with pytest.raises(ta.InputError, match="Did you mean 'warmup'"):
        ta.train(ta.dqn("CartPole-v1"), "CartPole-v1", warm_up=5)
    with pytest.raises(ta.InputError, match="'lr' is a setting of the agent"):
        ta.train(ta.dqn("CartPole-v1"), "CartPole-v1", lr=0.1)


def test_a_setting_without_effect(refuses):
    refuses(
        "train a2c Counter-v0 --steps 8 --backend eager --batch-size 8", "batch_size", "no effect"
    )


@pytest.mark.parametrize(
    ("module", "env", "extra"),
    [("ale_py", "ALE/Pong-v5", "atari"), ("Box2D", "LunarLander-v3", "box2d")],
)
def test_a_missing_extra(refuses, monkeypatch, module, env, extra):
    for loaded in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, loaded)
    monkeypatch.setitem(sys.modules, module, None)
    refuses(f"train dqn {env}", f'pip install ".[{extra}]"')


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("reward", ["a NaN reward"]),
        ("observation", ["a NaN observation"]),
        ("shape", ["observation of shape [2]"]),
        ("none", ["None as a reward"]),
        ("raises", ["OverflowError: the pole is on fire", "toy_envs.py"]),
    ],
)
def test_an_environment_that_goes_wrong(refuses, fault, words, workers):
    command = (
        f"train dqn Faulty-v0 {OFTEN} --out run --workers {workers} --env-kwargs fault={fault}"
    )
    refuses(command, *words, "at step 25")
    assert ta.load(RUN)["counters", "steps"] == 20


def test_a_worker_that_dies(refuses):
    refuses(f"train dqn Faulty-v0 {OFTEN} --workers 1 --env-kwargs fault=dies", "died, at step 25")


def test_a_loss_that_is_not_finite(refuses):
    command = f"train dqn Faulty-v0 {OFTEN} --out run --batch-size 500 --env-kwargs fault=huge"
    refuses(
        command, "The loss 'loss' turned NaN or infinite at step 25", "At step 25, in the phase"
    )
    state = ta.load(RUN).exclude(("hyper", "loss.lr_steps"))  # which has no end outside a run
    assert (state["counters", "steps"], bool(state.isfinite().all())) == (20, True)


@pytest.mark.slow
def test_a_full_disk(cli, refuses, monkeypatch):
    real_save = checkpoint.save_file

    def save_until_full(tensors, path, metadata):
        real_save(tensors, path, metadata)
        if "step-000000030" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_file", save_until_full)
        refuses(TRAIN, "Can't write", "No space left on device")
    assert [path.name[:14] for path in sorted((RUN / "checkpoints").iterdir())] == [
        "step-000000010",
        "step-000000020",
    ]
    assert cli("resume run")[0] == 0
    assert [row["step"] for row in metrics_of(RUN)] == ["10", "20", "30", "40"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_write_that_the_system_refuses(refuses):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        refuses(f"{TRAIN} --hidden 400 400", "Can't write", "too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((RUN / "checkpoints").iterdir())


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: b""],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(cli, refuses, damage):
    cli(TRAIN)
    expected, newest = ta.load(RUN), last_checkpoint(RUN)
    newest.write_bytes(damage(newest.read_bytes()))
    refuses("eval run", "is damaged", "step:30")
    status, _, errors = cli("resume run")
    assert (status, "is damaged" in errors, "Going on from step 30" in errors) == (0, True, True)
    assert_same(ta.load(RUN), expected)
    for path in (RUN / "checkpoints").glob("*.safetensors"):
        path.write_bytes(damage(path.read_bytes()))
    refuses("resume run", "is damaged", "no earlier checkpoint")


def test_a_folder_that_holds_a_run_or_is_in_use(cli, refuses):
    cli(TRAIN)
    before = {path: path.read_bytes() for path in RUN.rglob("*.*")}
    refuses(TRAIN, "already holds a run", "resume")
    refuses("resume run --steps 10", "already taken 40")
    refuses("eval run --checkpoint best", "no best policy")
    refuses("eval run --episodes 0", "episodes must be at least 1")
    refuses("eval run --member 1", "no member 1")
    refuses(TRAIN + "/config.toml", "Can't use")
    with RunFolder(RUN).locked():
        refuses("resume run", "in use by another process")
    assert {path: path.read_bytes() for path in RUN.rglob("*.*")} == before


@pytest.mark.slow(but=["Counter-v0-CartPole-v1-It is now given"])
@pytest.mark.parametrize(
    ("old", "new", "word"),
    [
        ("buffer_size = 100000", "buffer_size = 9", "buffer_size"),
        ("dueling = false", "dueling = true", "trained with dueling"),
        ("Counter-v0", "CartPole-v1", "It is now given"),
    ],
)
def test_a_config_that_no_longer_fits_its_checkpoint(cli, refuses, old, new, word):
    cli(TRAIN)
    config = RUN / "config.toml"
    config.write_text(config.read_text().replace(old, new))
    refuses("resume run --steps 50", word)


@pytest.mark.slow
def test_a_real_process_holds_its_folder_and_saves_on_sigterm(refuses):
    command = (
        "-m trl_agents train dqn CartPole-v1 --steps 1e9 --backend eager --log-every 5 --out run"
    )
    process = subprocess.Popen(
        [sys.executable, *command.split()], stderr=subprocess.PIPE, text=True
    )
    try:
        while not (RUN / "metrics.csv").exists() and process.poll() is None:
            time.sleep(0.05)
        refuses("resume run", "in use by another process")
        process.send_signal(signal.SIGTERM)
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 128 + signal.SIGTERM
    assert errors.startswith(f"Stopped at step {ta.load(RUN)['counters', 'steps']:,}.")


@pytest.mark.slow
def test_a_resume_refuses_changed_settings(cli, refuses):
    cli(TRAIN, "--no-preset")
    with pytest.raises(ta.InputError, match=r"trained with gamma = 0\.99"):
        ta.resume(RUN, ta.dqn("Counter-v0", gamma=0.5), steps=50)
    config = RUN / "config.toml"
    config.write_text(config.read_text().replace("batch_size = 64", "batch_size = 8"))
    refuses("resume run --steps 50", "batch_size = 64")


def test_a_resume_without_checkpoints_keeps_the_metrics(cli, refuses):
    cli(TRAIN)
    rows = metrics_of(RUN)
    (RUN / "checkpoints" / ".ipynb_checkpoints").mkdir()  # is none of our business
    assert cli("resume run")[0] == 0
    shutil.rmtree(RUN / "checkpoints")
    refuses("resume run", "up to step 40, and no checkpoint")
    assert metrics_of(RUN) == rows
    with open(RUN / "metrics.csv", "a") as file:
        file.write("60,0\n")
    refuses("resume run", "Can't read", "metrics.csv")


def test_a_configuration_file_is_not_overwritten(refuses):
    Path("config.toml").write_text("gamma = 0.5")
    refuses("train dqn CartPole-v1 --config config.toml --out .", "would be overwritten")


def test_an_observation_outside_its_choices():
    class Overcounts(Counter):
        def __init__(self):
            super().__init__(length=9, dtype="int64")
            self.observation_space = MultiDiscrete([3])

    with pytest.raises(ta.RunError, match=r"gave 3, not in MultiDiscrete.*at step 3"):
        ta.train(ta.dqn(Overcounts), Overcounts, steps=5, backend="eager")
