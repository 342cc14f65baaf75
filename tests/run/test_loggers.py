"""TensorBoard, TorchRL's loggers and callbacks."""

import pytest
from torchrl.record import CSVLogger, TensorboardLogger

import trl_agents as ta

from helpers import small

SHORT = "--steps 40 --warmup 100 --backend eager --eval-every 0 --log-every 10"


def test_tensorboard_gets_each_row_once_across_a_resume(cli):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    cli(f"train dqn Counter-v0 {SHORT.replace('40', '25')} --tensorboard --out run")
    cli("resume run --steps 40")
    logged = events.EventAccumulator("run/tensorboard").Reload().Scalars("return")
    assert [(event.step, event.value) for event in logged] == [(n, 3) for n in (10, 20, 30, 40)]


def test_a_torchrl_logger_and_a_callback_that_stops_the_run(tmp_path):
    logger = CSVLogger("run", log_dir=str(tmp_path))
    settings = {"steps": 100, "log_every": 10, "seeds": 2, "backend": "eager", "logger": logger}
    agent = small("dqn", "Counter-v0")
    run = ta.train(
        agent, "Counter-v0", callback=lambda rows: rows[0]["step"] == 20 or 7, **settings
    )
    logger.flush()
    assert run.steps == 20
    assert (tmp_path / "run/scalars/return/member_1.csv").read_text().split() == [
        "10,3.0",
        "20,3.0",
    ]


@pytest.mark.parametrize("kind", ["csv", "tensorboard"])
def test_a_logger_gets_the_settings_and_each_settings_mean_over_seeds(kind, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = {"csv": CSVLogger, "tensorboard": TensorboardLogger}[kind]("run", str(tmp_path))
    settings = {"steps": 60, "log_every": 60, "warmup": 100, "seeds": 3, "backend": "eager"}
    settings |= {"vary": {"lr": [0.1, 0.5]}, "name": "mine", "logger": logger}
    run = ta.train(small("dqn"), "CartPole-v1", **settings)
    returns = [row["return"] for row in run.metrics[3:]]
    assert len(set(returns)) > 1
    if kind == "csv":
        logger.flush()
        found = float((tmp_path / "run/scalars/return/lr_0.5.csv").read_text().split(",")[1])
        (written,) = (file.read_text() for file in (tmp_path / "run/texts").iterdir())
        assert {"name: mine", "hidden: (16, 16)", "steps: 60"} <= {*written.splitlines()}
    else:
        logger.experiment.close()
        found = events.EventAccumulator(str(tmp_path / "run")).Reload().Scalars("return/lr_0.5")
        found = found[0].value
        assert any(b"(16, 16)" in file.read_bytes() for file in tmp_path.rglob("events*"))
    assert found == pytest.approx(sum(returns) / 3)
