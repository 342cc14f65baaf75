"""What a machine without a GPU can show."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trl_agents as ta
from trl_agents._jit.trace import tracing

import stand_in

aten = torch.ops.aten


@pytest.mark.slow
@pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_the_tests_for_a_device_pass_on_the_stand_in(marks):
    tests = Path(__file__).with_name("test_on_a_device.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", marks, tests],
        env=os.environ | {stand_in.SWITCH: "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kernel", [aten.cudnn_batch_norm, aten.miopen_batch_norm])
def test_a_vendors_batch_norm_is_traced_with_its_statistics_and_vmaps(kernel, training):
    def using(norm):
        def step(x, weight, bias, mean, variance):
            x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
            mean, variance = mean.clone(), variance.clone()
            y = norm(x, weight, bias, mean, variance, training, 0.1, 1e-5)[0]
            return y.detach(), mean, variance, *torch.autograd.grad(y.sin().sum(), (x, weight))

        return step

    inputs = [torch.randn(2, 8, 3, 2), *torch.rand(4, 2, 3) + 0.5]
    graph = tracing.trace(using(kernel), [x[0] for x in inputs])
    assert "batch_norm" not in " ".join(str(node.target) for node in graph.module.graph.nodes)
    found = ta.jit(torch.vmap(graph), "traced")(*inputs)
    expected = using(aten.native_batch_norm)(*(x[1] for x in inputs))
    torch.testing.assert_close([x[1] for x in found], list(expected))
