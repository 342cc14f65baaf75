"""Only the origin of what reached a tensor is named, whatever else wasn't finite."""

import math

import pytest
import torch

from trl_agents._torch.origins import Origins

X = torch.tensor([-1.0, 0.0, 2.0])


def chain_of(function, x=X):
    with Origins({("x",): x}, lambda: "a part") as origins:
        found = origins.first_in({"result": function(x)})
    return found and found[1].chain


def gradient(function):
    def of(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x)[0]

    return of


def in_a_view(x):
    y = x.abs()
    y[1:].sqrt_()
    return y * 2


def overwritten(x):
    y = x.log()
    y[:2] = 1 / x[1]
    return y


CASES = {
    "unused branch": (lambda x: torch.where(x > -5, 1 / x, x.sqrt()), ["reciprocal(0)"]),
    "unused element": (lambda x: torch.cat([x.sqrt(), x.acos()])[1:].sum(), ["acos(2)"]),
    "beside a mask": (lambda x: x.masked_fill(x > 1, math.inf).log()[:1], ["log(-1)"]),
    "mask": (lambda x: x.masked_fill(x > 1, -math.inf).softmax(0), None),
    "zero times a mask": (
        lambda x: x.masked_fill(x > 1, -math.inf).log_softmax(0) * 0,
        ["masked_fill", "mul(-inf, 0)"],
    ),
    "two infinities": (lambda x: (1 / x)[1] - (x * 100).exp()[2], ["exp(200)", "sub(inf, inf)"]),
    "in place": (lambda x: x.clone().log_()[0], ["log(-1)"]),
    "overwritten": (overwritten, ["reciprocal(0)"]),
    "expanded": (lambda x: x.sqrt().expand(2, 3).T @ torch.ones(2), ["sqrt(-1)"]),
    "constant": (lambda x: x + torch.tensor(math.nan), ["torch.tensor"]),
    "empty": (lambda x: [torch.full((99,), math.nan).sum(), torch.empty(99)][1], None),
    "backward": (
        gradient(lambda x: x.abs().sqrt()),
        ["the gradient of sqrt", "the gradient of abs"],
    ),
    "backward of a branch": (gradient(lambda x: x[::2].sqrt().nan_to_num()), ["sqrt(-1)"]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_operations_that_are_named(name):
    function, expected = CASES[name]
    chain = chain_of(function)
    if expected is None:
        assert chain is None
        return
    assert len(chain) == len(expected)
    for origin, operation in zip(chain, expected, strict=True):
        assert origin.operation.startswith(operation)
        assert origin.line.startswith(__file__)
        assert origin.part == "a part"


def test_the_forward_line_of_a_write_into_a_view():
    assert chain_of(gradient(in_a_view))[0].line.endswith("(y[1:].sqrt_())")


def test_a_backward_pass_in_python_has_lines_of_its_own():
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient / 0

    assert chain_of(gradient(Own.apply))[0].line.endswith("(return gradient / 0)")


def test_what_was_there_from_the_start():
    (origin,) = chain_of(lambda x: x[1:] * 2, torch.tensor([math.inf, math.nan]))
    assert (origin.operation, origin.entry, origin.is_nan) == (None, ("x",), True)
