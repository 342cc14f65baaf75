import gc
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from trl_agents._cli.main import run

import toy_envs  # noqa: F401  (registers their ids, so that a test file also passes alone)

torch.set_num_threads(1)
gc.set_threshold(50_000)  # tracing makes many objects, and few of them are garbage
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    """The cases that `slow(but=[...])` names are not slow."""
    case = item.name.partition("[")[2][:-1]
    item.own_markers = [x for x in item.own_markers if case not in x.kwargs.get("but", ())]


@pytest.fixture(autouse=True)
def _same_global_seed():
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in a scratch folder. Gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))

    def call(command, *more):
        try:
            status = run([*command.split(), *map(str, more)])
        except SystemExit as stop:
            status = stop.code
        return (status, *capsys.readouterr())

    return call
