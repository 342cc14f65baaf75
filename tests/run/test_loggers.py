"""TensorBoard, TorchRL's loggers and callbacks."""

import pytest
from torchrl.record import CSVLogger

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
